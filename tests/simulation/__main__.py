"""Plays more seeds than the tests have time for: `python -m tests.simulation 0 100000`.

Each seed is one mix of faults, or with `--each-step`, that fault at every step of every run.
"""

import argparse
import time
import traceback
from collections import Counter

from tests.simulation.faults import mixed, paced
from tests.simulation.playing import Simulation
from tests.simulation.runs import RUNS


def cases_of(simulation, seed, each_step):
    if each_step:
        for name in RUNS:
            yield from simulation.at_each_step(paced(name, seed), each_step)
    else:
        yield mixed(seed, RUNS)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("last", type=int)
    parser.add_argument("--each-step", choices=["kill", "vanish", "preempt", "freeze"])
    options, problems, played = parser.parse_args(), Counter(), 0
    began = time.process_time()
    with Simulation().installed() as simulation:
        for seed in range(options.first, options.last + 1):
            for case in cases_of(simulation, seed, options.each_step):
                played += 1
                try:
                    simulation.play(case)
                except AssertionError as error:
                    problems[problem := str(error).partition("\n")[0][:150]] += 1
                    if problems[problem] == 1:
                        traceback.print_exception(error, limit=-6)
    print(f"{played} cases in {time.process_time() - began:.1f} s, {problems.total()} broken")
    for problem, count in problems.most_common():
        print(f"{count:6d} {problem}")
    return bool(problems)


if __name__ == "__main__":
    raise SystemExit(main())
