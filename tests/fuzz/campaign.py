"""One process of libFuzzer, which atheris guides by the lines of distsess that an input reaches."""

import sys
import time
from contextlib import suppress
from hashlib import sha1
from random import Random

import atheris

from tests.fuzz.mutations import LONGEST, edited_tree, stretched
from tests.fuzz.trial import CPU_SECONDS, Trial


def main(name, seconds):
    began = time.monotonic()
    with atheris.instrument_imports(include=["distsess"]):
        trial = Trial(name)
    target, folder = trial.target, trial.folder
    for seed in target.seeds():
        (folder / "corpus" / sha1(seed).hexdigest()).write_bytes(seed)
    escaped = ("".join(f"\\x{byte:02x}" for byte in word) for word in target.words)
    (folder / "words").write_text("".join(f'"{word}"\n' for word in escaped))

    def mutate(data, size, seed):
        if target.is_tree and seed % 3:
            with suppress(ValueError):
                return (data[:1] + edited_tree(data[1:], target.words, Random(seed)))[:size]
        return atheris.Mutate(data, size)

    flags = {
        "max_total_time": max(1, round(began + seconds - time.monotonic())),
        "max_len": LONGEST,
        "len_control": 100,
        "timeout": 20 * CPU_SECONDS,  # of the wall clock, for a hang in native code
        "report_slow_units": 20 * CPU_SECONDS,
        "dict": folder / "words",
        "artifact_prefix": f"{folder}/findings/",
        "print_final_stats": 1,
    }
    arguments = [name, str(folder / "corpus"), *(f"-{key}={value}" for key, value in flags.items())]
    atheris.Setup(arguments, lambda data: trial.run(stretched(data)), custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
