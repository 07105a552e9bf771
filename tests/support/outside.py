"""Things that a bare clone may lack. A test that needs one skips with the reason."""

import os
import shutil
import socket
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def shared(name):
    """A third-party file that the repository may not hold, from the folder beside it."""
    path = Path(os.environ.get("DISTSESS_SHARED", ROOT.parent / "shared")) / name
    if not path.exists():
        pytest.skip(f"needs {path}, which is third-party material")
    return path


def program(name):
    """A server or tool, from `make tools` or the PATH."""
    path = shutil.which(name, path=f"{ROOT / '.tools/bin'}{os.pathsep}{os.environ['PATH']}")
    if path is None:
        pytest.skip(f"needs the program {name}; run `make tools`")
    return path


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
