"""The copy of the current folder that a job runs in.

Ray could zip the folder itself, but could add nothing to it, and would hash and send a whole data
set before finding it too large.
"""

import os
import re
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from pathspec import GitIgnoreSpec

from distsess.errors import InputError

MAX_BYTES = 100 * 2**20  # what Ray's dashboard takes
PACKAGES = ".distsess-pip"
_RAYS_EXCLUDES = ".git,.venv,venv,__pycache__"
_KEYS = [".env*", "*.env"]  # where people keep them


def contents(folder: Path) -> dict[str, Path]:
    """What is sent of `folder`, by relative name. It heeds the variables that Ray's copy does."""
    excludes = os.environ.get("RAY_OVERRIDE_RUNTIME_ENV_DEFAULT_EXCLUDES", _RAYS_EXCLUDES)
    never = GitIgnoreSpec.from_lines([*map(str.strip, excludes.split(",")), *_KEYS])
    with sending():
        paths = _walk(folder, [(folder, never)])
        return within_limit((path.relative_to(folder).as_posix(), path) for path in paths)


def _walk(folder: Path, rules: list[tuple[Path, GitIgnoreSpec]]) -> Iterator[Path]:
    heeds_git = os.environ.get("RAY_RUNTIME_ENV_IGNORE_GITIGNORE") != "1"
    for name in [".rayignore", *[".gitignore"] * heeds_git]:
        if (folder / name).is_file():
            lines = (folder / name).read_text("utf-8-sig", errors="replace").splitlines()
            try:
                rules = [*rules, (folder, GitIgnoreSpec.from_lines(lines))]
            except (ValueError, re.error) as error:
                raise InputError(f"{folder / name}: {error}") from None
    for path in sorted(folder.iterdir()):
        if any(spec.match_file(path.relative_to(root)) for root, spec in rules):
            continue
        if path.is_dir() and any(path.iterdir()):
            yield from _walk(path, rules)
        elif path.is_dir() or path.is_file():
            yield path


def within_limit(files: Iterable[tuple[str, Path]]) -> dict[str, Path]:
    sizes: Counter[str] = Counter()
    taken, total = {}, 0
    for name, path in files:
        taken[name], size = path, path.stat().st_size
        sizes[name.partition("/")[0]] += size
        if (total := total + size) > MAX_BYTES:
            [(largest, _)] = sizes.most_common(1)
            remedy = (
                f"Name large things such as {largest!r} in a .rayignore file, and read data from "
                "storage that the nodes share"
            )
            if largest == PACKAGES:
                remedy = (
                    "Most of it is for --pip. Put large wheels on storage that the nodes share, "
                    "and name them beside --pip='--find-links /ABSOLUTE/FOLDER'"
                )
            raise InputError(
                "the current folder is sent with the job, and holds more than the limit of "
                f"{MAX_BYTES // 2**20} MiB. {remedy}"
            )
    return taken


def write_archive(target: Path, packages: Mapping[str, Path], texts: Mapping[str, str]) -> None:
    """The current folder and these additions. A wheel among both is sent only once."""
    wheels = {path.resolve() for path in packages.values() if path.suffix == ".whl"}
    own = [(name, at) for name, at in contents(Path.cwd()).items() if at.resolve() not in wheels]
    with sending(), zipfile.ZipFile(target, "w", strict_timestamps=False) as archive:
        for name, path in within_limit([*packages.items(), *own]).items():
            archive.write(path, name)
        for name, text in texts.items():
            archive.writestr(zipfile.ZipInfo(name), text)


@contextmanager
def sending() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        name = error.filename or "the current folder"
        raise InputError(f"{name}: cannot be sent: {error.strerror}") from None
    except UnicodeEncodeError as error:
        raise InputError(f"{error.object!r}: cannot be sent: its name is not UTF-8") from None
