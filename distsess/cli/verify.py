"""`distsess verify`."""

import sys
from dataclasses import asdict
from functools import partial

import typer

from distsess.children import importing
from distsess.cli.options import AsJson, ConfigFile, Overrides
from distsess.cli.output import print_json, results_only

_ADVICE = (
    "Look for a generator that distsess cannot seed, such as numpy.random.default_rng() or a "
    "torch.Generator, and for state that lives outside the model's state_dict. The global "
    "generators of torch, NumPy and Python are seeded for you."
)


def verify(config: ConfigFile, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Prove on your own task that kills and resizes change nothing. Your run is not touched."""
    with importing():
        from distsess import verify as proof
        from distsess.config.keys import Config

    settings = Config.from_yaml(config, overrides or ())
    with results_only():
        found = proof.verify(settings, announce=partial(print, file=sys.stderr))
    if as_json:
        print_json(asdict(found))
    else:
        for check in found.checks:
            where = f" from update {check.first_difference}" if check.first_difference else ""
            verdict = "matched" if check.matched else f"DIFFERS{where}"
            print(f"{check.name} ({check.compares}): {verdict}: {check.detail}")
    if not all(check.matched for check in found.checks if check.name in ("resume", "resize")):
        print(_ADVICE, file=sys.stderr)
    if not found.matched:
        raise typer.Exit(1)
