import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import distsess as ds
from tests.support.outside import ROOT


def test_it_imports_beside_a_checkout_of_the_same_name(tmp_path):
    (tmp_path / "distsess").mkdir()
    command = [sys.executable, "-E", "-c", "import distsess; print(distsess.__version__)"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.strip() == ds.__version__, done.stderr


@pytest.mark.slow
def test_whatever_the_package_imports_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = project["dependencies"] + project["optional-dependencies"]["causal-lm"]
    declared = {canonicalize_name(Requirement(each).name) for each in wanted}
    source = "".join(path.read_text() for path in (ROOT / "distsess").rglob("*.py"))
    imported = set(re.findall(r"^ *(?:import|from(?= \S+ import )) (\w+)", source, re.M))
    # These come in one version with boto3 or pydantic, or are for mypy alone.
    exempt = {"botocore", "s3transfer", "pydantic_core", "types_boto3_s3", "distsess"}
    providers = packages_distributions()
    for module in imported - exempt - sys.stdlib_module_names:
        assert declared & set(map(canonicalize_name, providers[module])), module
