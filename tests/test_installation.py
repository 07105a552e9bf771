import subprocess
import sys

import distsess as ds


def test_it_imports_beside_a_checkout_of_the_same_name(tmp_path):
    (tmp_path / "distsess").mkdir()
    command = [sys.executable, "-E", "-c", "import distsess; print(distsess.__version__)"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.strip() == ds.__version__, done.stderr
