"""Runs one contender in a process of its own: `module:function` and its arguments as JSON."""

import json
import sys
import time
from pkgutil import resolve_name

import torch  # noqa: F401 - the clock for the first update starts after it

if __name__ == "__main__":
    torch_imported = time.perf_counter()
    name, arguments = sys.argv[1], json.loads(sys.argv[2])
    if name.endswith("first_update"):
        arguments["torch_imported"] = torch_imported
    resolve_name(f"benchmarks.{name}")(**arguments)
