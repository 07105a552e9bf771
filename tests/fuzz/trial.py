"""Tries one input, which must give a sane result or an explained error, within time and memory.

A target has `seeds()`, which are valid inputs, `check(options, content)`, which raises, `words` for
the fuzzer to insert, and `is_tree` if its contents are JSON or YAML.
"""

import logging
import os
import pkgutil
import resource
import signal
import traceback
import warnings
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
TARGETS = {
    "cntk_text": "tables:CntkText",
    "cntk_binary": "tables:CntkBinary",
    "libsvm": "tables:LibSvm",
    "dssm": "tables:DssmRows",
    "durations": "durations:Durations",
    "run_folder": "run_folder:RunFolder",
    "pods": "pods:Pods",
}
CPU_SECONDS = 10
SPARE_MEMORY = 2**28


class Hang(BaseException):
    """No `except Exception` in the product can swallow it."""


def folder_of(name):
    folder = ROOT / "build/fuzz" / name
    for part in ("corpus", "findings", "scratch"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    return folder


def target_of(name, scratch):
    return pkgutil.resolve_name(f"tests.fuzz.{TARGETS[name]}")(scratch)


class Trial:
    """Takes over the process: its logging, warnings, CPU timer and memory limit."""

    def __init__(self, name):
        from distsess.errors import ExplainedError  # here, so that a campaign can instrument it

        self._explained, self.folder = ExplainedError, folder_of(name)
        os.environ["DISTSESS_CACHE"] = str(self.folder / "scratch/cache")
        logging.disable()
        self.target = target_of(name, self.folder / "scratch")
        for seed in self.target.seeds():  # which also loads all that is imported on first use
            self.target.check(seed[0], seed[1:])
        warnings.simplefilter("error", RuntimeWarning)  # NumPy's word for an overflow
        signal.signal(signal.SIGVTALRM, _hang)
        self._process = psutil.Process()

    def run(self, data):
        """Where the finding is kept, if there is one."""
        limits = resource.getrlimit(resource.RLIMIT_AS)
        cap = self._process.memory_info().vms + SPARE_MEMORY
        try:
            try:
                resource.setrlimit(resource.RLIMIT_AS, (cap, limits[1]))
                signal.setitimer(signal.ITIMER_VIRTUAL, CPU_SECONDS)
                with suppress(self._explained):
                    self.target.check(data[0] if data else 0, data[1:])
            finally:
                signal.setitimer(signal.ITIMER_VIRTUAL, 0)
                resource.setrlimit(resource.RLIMIT_AS, limits)
        except (Exception, Hang) as error:
            return self._keep(data, error)
        return None

    def _keep(self, data, error):
        """The shortest input for each kind of exception in each of our functions."""
        frames = traceback.extract_tb(error.__traceback__)
        ours = [at for at in frames if f"{os.sep}site-packages{os.sep}" not in at.filename]
        at = [at for at in ours if at.filename.startswith(str(ROOT)) and at.name != "_hang"][-1]
        name = f"{type(error).__name__}-{Path(at.filename).stem}-{at.name.strip('<>')}"
        path = self.folder / "findings" / name
        if not path.exists() or len(data) < path.stat().st_size:
            path.write_bytes(data)
            report = f"{data[:2000]!r}\n{''.join(traceback.format_exception(error))}"
            path.with_suffix(".txt").write_text(report, errors="backslashreplace")
        return path


def _hang(*_):
    raise Hang(f"over {CPU_SECONDS} s of CPU")
