"""What `submit` makes of the current folder and of --pip, as Ray's own code and pip read it."""

import hashlib
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from ray._private import ray_constants
from ray._private.runtime_env.packaging import create_package

from distsess.deploy import archive
from distsess.deploy.requirements import Packages
from distsess.errors import InputError, users_traceback
from distsess.launch.remote import pack, unpack
from distsess.tasks.registry import import_object
from tests.deploy.wheels import write_wheel

pytestmark = pytest.mark.each_ray

TOKEN = "hunter2Qx7Lm9Zp4Rt8Vw3Ys6Bn1Kd5"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    (folder := tmp_path / "my project").mkdir()
    monkeypatch.chdir(folder)
    return folder


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def sent(*pip):
    packages = Packages(pip)
    archive.write_archive(target := Path("../job.zip"), packages.files, packages.texts)
    return packages.for_ray, zipfile.ZipFile(target)


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"RAY_RUNTIME_ENV_IGNORE_GITIGNORE": "1"},
        {"RAY_OVERRIDE_RUNTIME_ENV_DEFAULT_EXCLUDES": ""},
    ],
)
def test_the_copy_is_the_one_that_ray_would_make(here, monkeypatch, variables):
    names = "a.py a.log keep.log .git/x venv/x d/__pycache__/x d/top top d/b.tmp b.tmp big/x é"
    write(dict.fromkeys([*names.split(), "data/x", "data/keep", "d/e/f/g.bin", "../far/x"], ""))
    ignored = "# logs\n*.log\n!keep.log\n/top\ndata/*\n!data/keep\nd/**/*.bin\n"
    write({".gitignore": ignored, "d/.gitignore": "*.tmp", ".rayignore": "big/"})
    Path("empty").mkdir()
    Path("link").symlink_to("../far")
    Path("broken").symlink_to("nowhere")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    heeds_git = "RAY_RUNTIME_ENV_IGNORE_GITIGNORE" not in variables
    excludes = ray_constants.get_runtime_env_default_excludes()
    create_package(str(here), rays := here.parent / "rays.zip", heeds_git, excludes=excludes)
    assert sorted(sent()[1].namelist()) == sorted(zipfile.ZipFile(rays).namelist())
    assert archive.MAX_BYTES == ray_constants.DASHBOARD_CLIENT_MAX_SIZE


def test_files_of_keys_stay_at_home():
    names = "mine.py", "environment.py", ".env", ".env.local", "s3.env", "deep/s3.env"
    write(dict.fromkeys(names, "x"))
    assert sorted(sent()[1].namelist()) == ["environment.py", "mine.py"]


def test_a_folder_too_large_to_send_is_refused_until_the_cause_is_ignored():
    write({"corpus/all.txt": ""})
    os.truncate("corpus/all.txt", 50 * 2**30)
    with pytest.raises(InputError, match=r"limit of 100 MiB.*'corpus'"):
        sent()
    write({".rayignore": "corpus/\n"})
    assert sent()[1].namelist() == [".rayignore"]


def test_a_pattern_that_makes_no_sense_is_named():
    write({"deep/.gitignore": "build\\"})
    with pytest.raises(InputError, match=r"deep/\.gitignore: .*build"):
        sent()


def test_a_name_that_a_zip_cannot_hold_is_explained():
    write({os.fsdecode(b"caf\xe9.txt"): ""})
    with pytest.raises(InputError, match=r"caf.*not UTF-8"):
        sent()


def installed(*pip, **nodes_own):
    """By pip, in another folder, with nothing but what was sent."""
    lines, copy = sent(*pip)
    node = Path.cwd().with_name("node")
    node.mkdir()
    copy.extractall(node / "job")
    Path.cwd().rename(node.with_name("out of reach"))
    (node / "lines.txt").write_text("\n".join(lines))
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--no-index", "-r", "lines.txt", "--target=site"],
        cwd=node,
        env={
            "RAY_RUNTIME_ENV_CREATE_WORKING_DIR": str(node / "job"),
            "HOME": str(node),
            **nodes_own,
        },
        check=True,
    )
    return sorted(path.stem for path in node.glob("site/*.dist-info"))


BUILDER = """
import shutil
def build_wheel(folder, *_, **__):
    return shutil.copy("own-1.0-py3-none-any.whl", folder).rpartition("/")[2]
"""


def test_pip_on_a_node_can_follow_requirements_as_people_write_them(here):
    wheels = {name: write_wheel(Path("dist"), name) for name in ("typed", "cwd", "named", "never")}
    frozen = write_wheel(here / "dist", "frozen")
    write_wheel(Path("needs/my wheels"), "beside")
    for version in ("1.0", "2.0"):
        write_wheel(Path("house"), "pinned", version=version)
    for name in ("nested", "wide", "bare"):
        write_wheel(Path("house"), name)
    write_wheel(Path("lib"), "own")
    backend = '[build-system]\nrequires = []\nbuild-backend = "builder"\nbackend-path = ["."]'
    write({"lib/pyproject.toml": backend, "lib/builder.py": BUILDER})
    write({".gitignore": "dist/\nhouse/", "needs/more/pins.txt": "pinned<2  # not yet"})
    Path("needs/more/base.txt").write_bytes(b"# caf\xe9\nnested\n-r ../all.txt\n-cpins.txt")
    Path("needs/wide.txt").write_text("wide==1.0\r\n", "utf-16")
    lines = [
        "--no-index --find-links ../house",
        f"# was https://me:{TOKEN}@index/simple \\",
        "-r more/base.txt   # shared",
        "",
        "--requirement=wide.txt",
        "pinned \\",
        "   >=1.0",
        f"./{wheels['cwd']}[extra] ; python_version >= '3'",
        "my wheels/beside-1.0-py3-none-any.whl",
        f"named @ file:{wheels['named']}",
        f"{wheels['never']}; python_version < '3'",
        f"frozen @ {frozen.as_uri()}#sha256={hashlib.sha256(frozen.read_bytes()).hexdigest()}",
        "-e ./lib",
    ]
    Path("needs/all.txt").write_text("\r\n".join(lines), "utf-8-sig")
    names = "bare beside cwd frozen named nested own pinned typed wide"
    assert installed("needs/all.txt", "bare>=1,<2", str(wheels["typed"])) == [
        f"{name}-1.0" for name in names.split()
    ]


def test_a_rebuilt_wheel_is_not_taken_for_the_old_one_and_is_sent_once():
    def lines(source):
        wheel = write_wheel(Path("dist"), "mine", source)
        return {*Packages([str(wheel)]).for_ray, *Packages(["-f dist"]).for_ray}

    assert lines("a = 1") == lines("a = 1") and not lines("a = 1") & lines("a = 2")
    assert str(sent("dist/mine-1.0-py3-none-any.whl")[1].namelist()).count(".whl") == 1


def test_a_locked_file_is_too_long_for_a_variable_and_ray_gets_only_its_name(here, monkeypatch):
    hashes = f" \\\n    --hash=sha256:{'0a' * 32}" * 60
    write({"lock": "\n".join(f"package{n}==1{hashes}" for n in range(40))})
    monkeypatch.setenv("HOME", str(here))
    packages = Packages(["~/lock"])
    assert len(packages.lines) == 40 and len(str(packages.for_ray)) < 100


def test_a_node_finds_what_is_too_large_or_too_secret_to_send(tmp_path, monkeypatch):
    wheel = write_wheel(tmp_path / "shared", "large")
    monkeypatch.setattr(archive, "MAX_BYTES", 10)
    with pytest.raises(InputError, match="--pip='--find-links /ABSOLUTE/FOLDER'"):
        sent(str(wheel))
    write_wheel(tmp_path / TOKEN, "guarded")
    links = f"--find-links {wheel.parent}", f"--find-links {tmp_path}/${{NAME}}"
    assert installed(*links, "large", "guarded", NAME=TOKEN) == ["guarded-1.0", "large-1.0"]


@pytest.mark.parametrize(
    "line",
    [
        "torch[a,b] >= 2 ; sys_platform == 'linux'",
        "a==1 --hash=sha256:" + "0a" * 32,
        "git+ssh://git@host/org/repo.git@v1#egg=a",
        "a @ git+https://host/org/repo@" + "0a" * 20,
        "a @ https://${TOKEN}@host/a.whl",
        "--extra-index-url https://host/" + "0a" * 20,
        "--find-links https://host/whl/torch_stable.html",
        "/only/on/the/nodes/a-1-py3-none-any.whl",
        "${WHEELS}/a-1-py3-none-any.whl",
        "--requirement https://host/all.txt",
        "tokenizers==0.20",
        "secret==1.0",
    ],
)
def test_what_names_no_file_here_is_left_to_the_nodes(line):
    write({"requirements.txt": line})
    assert Packages([line]).lines == Packages(["requirements.txt"]).lines == [line]


@pytest.mark.parametrize(
    "line",
    [
        "--index-url https://me:%s@index/simple",
        "-ihttps://__token__:%s@index/simple",
        "--extra-index-url=https://index/%s/team/",
        "--extra-index https://index/%s/team/",
        "--index https://index/%s/team/",
        "git+https://%s@host/org/repo",
        "-e git+https://%s:x-oauth-basic@host/org/repo#egg=a",
        "a @ https://host/a.whl?token=%s",
    ],
)
def test_a_secret_among_the_packages_is_refused_and_a_nodes_variable_is_not(line):
    write({"all.txt": "-c pins.txt", "pins.txt": "a\n" + line % TOKEN})
    for argument, where in [("all.txt", "pins.txt, line 2"), (line % TOKEN, "--pip")]:
        with pytest.raises(InputError, match=rf"^{where}: holds a secret.*\$\{{NAME\}}") as refusal:
            Packages([argument])
        assert "hunter2" not in str(refusal.value)
    assert "${NAME}" in Packages([line % "${NAME}"]).lines[0]


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("requirments.txt", "--pip: requirments.txt: No such file"),
        ("dist/gone.whl", "--pip: dist/gone.whl: no such file"),
        ("nested.txt", "nested.txt, line 2: gone.txt: No such file"),
        ("pyproject.toml", r"pyproject.toml, line 1: '\[project\]' is not a requirement"),
        ("torch=2.1", "'torch=2.1' is not a requirement"),
        ("one two", "'one two' is not a requirement"),
        ("one\ntwo", "one requirement, on one line"),
        ("", "'' is not a requirement"),
        ("./empty", "empty has no pyproject.toml"),
        ("-f empty", "no wheel or source archive in empty"),
        ("-r", "expected one argument"),
        ("-r 'open", "No closing quotation"),
    ],
)
def test_what_pip_could_not_follow_is_refused_here(argument, message):
    write({"nested.txt": "a\n-r gone.txt", "pyproject.toml": "[project]", "empty/x": ""})
    with pytest.raises(InputError, match=message):
        Packages([argument])


def test_a_missing_module_names_pip_in_a_job_and_only_there(monkeypatch):
    write({"needy.py": "import absent"})
    monkeypatch.syspath_prepend(Path.cwd())

    def messages():
        with pytest.raises(InputError) as named:
            import_object("absent:Task", "task.name")
        with pytest.raises(ModuleNotFoundError) as imported:
            import_object("needy:Task", "task.name")
        return [str(named.value), users_traceback(imported.value).splitlines()[-1]]

    assert not any("--pip" in message for message in messages())
    monkeypatch.setenv("DISTSESS_JOB", "one")
    assert all(re.search("'absent'.*submit --pip", message) for message in messages())


def test_a_module_that_only_the_driver_has_names_pip(monkeypatch):
    write({"passing.py": "class Task: pass"})
    monkeypatch.syspath_prepend(Path.cwd())
    packed = pack(import_object("passing:Task", "task.name"))
    del sys.modules["passing"]
    Path("passing.py").unlink()
    with pytest.raises(InputError, match=r"cannot import 'passing'.*--pip"):
        unpack(packed)
