"""The packages of `submit --pip`, as the lines of one requirements file that any node can follow.

Ray keeps what it installed under that file's name. So it, and each file that it names, is sent
under a hash of its content, or a rebuilt wheel would be taken for the old one.
"""

import argparse
import codecs
import hashlib
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from urllib.parse import unquote

from packaging.requirements import InvalidRequirement, Requirement

from distsess.deploy.archive import PACKAGES, contents, sending
from distsess.deploy.variables import holds_secret
from distsess.errors import InputError, shortened

_JOBS_FOLDER = "${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}"
_ARCHIVES = (".whl", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".zip")
_LISTS = (".txt", ".in", ".lock", ".pip", ".toml", ".yml", ".yaml")
_URL = re.compile(r"(?!file:)[\w+]+://")
_INDEX = re.compile(r"(?:^|\s)(?:--?[if]|--ex|--pypi)")  # pip takes any clear start of an option
_PARTS = re.compile(
    r"""(?P<name>[\w.-]+\s*(?:\[[^]]*\])?\s*@\s*)? (?P<file>file:(?://(?:localhost)?)?)?
      (?P<place>.*?) (?P<rest>(?:\[[^]/]*\])? (?:\#\w+=\S*)? (?:\s*;.*|\s+(?:--|-C).*)?)""",
    re.VERBOSE,
)
_NAMING_PLACES = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
for _option in ("--requirement", "--constraint", "--editable", "--find-links"):
    _NAMING_PLACES.add_argument(_option, _option[1:3], action="append", default=[])


class Packages:
    def __init__(self, arguments: Iterable[str]) -> None:
        self.lines: list[str] = []
        self.files: dict[str, Path] = {}
        self.texts: dict[str, str] = {}
        """These two are to be sent, under these names."""
        self._seen: set[tuple[Path, bool]] = set()
        for argument in map(str.strip, arguments):
            with sending():
                line = f"-r {shlex.quote(argument)}" if _is_a_list(argument) else argument
                self._add(line, "--pip", Path(), self.lines)
        self.for_ray = [f"-r {self._send_lines(self.lines)}"] if self.lines else []
        """Ray puts this in a variable, which could not hold a locked file's hashes."""

    def _read(self, file: Path, named_at: str, lines: list[str]) -> None:
        reading = file.resolve(), lines is self.lines
        if reading not in self._seen:
            self._seen.add(reading)
            for number, line in _logical_lines(_text_of(file, named_at)):
                self._add(line, f"{file}, line {number}", file.parent, lines)

    def _add(self, line: str, where: str, beside: Path, lines: list[str]) -> None:
        if holds_secret(line, names_an_index=bool(_INDEX.search(line))):
            raise InputError(
                f"{where}: holds a secret, and a job's packages are open to everyone who can "
                "list jobs. Write ${NAME} in its place, and set NAME in the environment of "
                "`ray start` on every node"
            )
        if line.startswith("-"):
            self._add_options(line, where, beside, lines)
        else:
            lines.append(self._requirement(line, where, beside))

    def _add_options(self, line: str, where: str, beside: Path, lines: list[str]) -> None:
        try:
            places, others = _NAMING_PLACES.parse_known_args(shlex.split(line))
        except (argparse.ArgumentError, ValueError) as error:
            raise InputError(f"{where}: {error}") from None
        if others:
            lines.append(shlex.join(others))
        for place in places.find_links:
            lines.append(f"--find-links {shlex.quote(self._links(place, where, beside))}")
        for place in places.editable:  # nobody edits a job's copy
            lines.append(self._requirement(place, where, beside))
        for place in places.requirement:
            if _URL.match(place):
                self.lines.append(f"--requirement {shlex.quote(place)}")
            else:
                self._read(beside / _at_home(place), where, self.lines)
        for place in places.constraint:
            sent = place if _URL.match(place) else self._constraints(beside / place, where)
            lines.append(f"--constraint {shlex.quote(sent)}")

    def _constraints(self, file: Path, where: str) -> str:
        self._read(file, where, lines := list[str]())
        return self._send_lines(lines)

    def _send_lines(self, lines: list[str]) -> str:
        text = "".join(f"{line}\n" for line in lines)
        name = f"{PACKAGES}/{hashlib.sha256(text.encode()).hexdigest()[:16]}.txt"
        self.texts[name] = text
        return f"{_JOBS_FOLDER}/{name}"

    def _links(self, place: str, where: str, beside: Path) -> str:
        if place.startswith(("/", "file:/", "${")) or _URL.match(place):
            return place
        folder = _find(place, where, beside, Path())
        files = [path for path in sorted(folder.iterdir()) if path.name.endswith(_ARCHIVES)]
        if not files:
            raise InputError(f"{where}: there is no wheel or source archive in {folder}")
        return self._send({path.name: path for path in files})

    def _requirement(self, line: str, where: str, beside: Path) -> str:
        if not (parts := _PARTS.fullmatch(line)):
            raise InputError(f"{where}: expected one requirement, on one line")
        place = unquote(parts["place"]) if parts["file"] else parts["place"]
        if _URL.match(place) or "${" in place:
            return line
        if not (parts["file"] or _looks_like_a_path(place)):
            try:
                Requirement(re.split(r"\s+(?:--|-C)", line)[0])
            except InvalidRequirement:
                raise InputError(f"{where}: {shortened(line)!r} is not a requirement") from None
            return line
        if place.startswith("/") and not Path(place).exists():
            return line  # the nodes may have it
        path = _find(place, where, Path(), beside)
        sent = self._project(path, where) if path.is_dir() else self._archive(path)
        scheme = "file://" if parts["name"] or parts["file"] else ""
        return f"{parts['name'] or ''}{scheme}{sent}{parts['rest']}"

    def _archive(self, file: Path) -> str:
        return f"{self._send({file.name: file})}/{file.name}"

    def _project(self, folder: Path, where: str) -> str:
        if not any((folder / name).exists() for name in ("pyproject.toml", "setup.py")):
            raise InputError(f"{where}: {folder} has no pyproject.toml or setup.py to install by")
        return self._send(contents(folder))

    def _send(self, files: Mapping[str, Path]) -> str:
        """Returns the folder in which a node will find them."""
        digest = hashlib.sha256()
        for name, path in files.items():
            if path.is_file():
                with path.open("rb") as file:
                    digest.update(name.encode() + hashlib.file_digest(file, "sha256").digest())
        folder = f"{PACKAGES}/{digest.hexdigest()[:16]}"
        self.files |= {f"{folder}/{name}": path for name, path in files.items()}
        return f"{_JOBS_FOLDER}/{folder}"


def _is_a_list(argument: str) -> bool:
    """A mistyped `requirements.txt` must not become the name of a package to fetch."""
    if argument.startswith("-") or argument.endswith(_ARCHIVES):
        return False
    path = _at_home(argument)
    is_file = len(argument) < 256 and path.exists() and not path.is_dir()
    return is_file or argument.endswith(_LISTS)


def _at_home(place: str) -> Path:
    """A shell leaves the ~ of `--pip=~/file` alone."""
    return Path.home() / place[2:] if place.startswith("~/") else Path(place)


def _looks_like_a_path(place: str) -> bool:
    return "/" in place or place.startswith(".") or place.endswith(_ARCHIVES)


def _find(place: str, where: str, *folders: Path) -> Path:
    """pip looks in the first folder. People expect the second as often."""
    for folder in folders:
        if (path := folder / _at_home(place)).exists():
            return path
    raise InputError(f"{where}: {shortened(place)}: no such file or folder")


def _text_of(file: Path, where: str) -> str:
    try:
        data = file.read_bytes()
    except OSError as error:
        raise InputError(f"{where}: {file}: {error.strerror}") from None
    # PowerShell's `pip freeze >` writes UTF-16. Other encodings differ only in comments.
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_wide else "utf-8-sig", errors="replace")


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """With no comments, each joined to those that continue it, and the number of its first."""
    whole, first = "", 1
    for number, line in enumerate([*text.splitlines(), ""], start=1):
        line = re.sub(r"(^|\s)#.*", "", line)
        whole += line.removesuffix("\\")
        if not line.endswith("\\"):
            if whole.strip():
                yield first, whole.strip()
            whole, first = "", number + 1
