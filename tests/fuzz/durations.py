"""Amounts with units, under each key that takes one: in a file, an override or a Python call."""

import math
import os
import re
from fractions import Fraction
from functools import reduce

from distsess.config.durations import Clock, Duration, Share
from distsess.config.keys import Config
from distsess.control.plan import Plan
from distsess.control.timeline import Progress
from distsess.errors import InputError

KEYS = {
    "checkpoint.every": "10 minutes",
    "tracking.every": "1_000 updates",
    "validation.every": "2e4 Samples",
    "stop.max_time": "1.5 hours",
    "cluster.timeout": "90seconds",
    "optimizer.schedule.warmup": "3.5%",
    "optimizer.schedule.over": "20 epochs",
    "optimizer.schedule.every": "1 epoch",
    "batch.size": "{0 samples: 32, 1000 samples: 64}",
}
IN_A_FILE, AS_AN_OVERRIDE, IN_PYTHON = range(3)
_SECONDS = {"second": 1, "minute": 60, "hour": 3600, "day": 86400}
_WORDS = """update sample epoch second minute hour day % e-15 e14 e308 e-400 999999999999999 100 _
    \u0663 \u00a0 null .inf .nan !!float !!int !!timestamp !!binary "\\U "\\u &a *a <<: [2,8] :59"""


class Durations:
    is_tree = False
    words = tuple(word.encode() for word in _WORDS.replace("\n", "").split(" ") if word)

    def __init__(self, scratch):
        self._path = scratch / "config.yaml"

    def seeds(self):
        return [
            bytes([way * len(KEYS) + at]) + text.encode()
            for at, text in enumerate(KEYS.values())
            for way in (IN_A_FILE, AS_AN_OVERRIDE, IN_PYTHON)
            if way != IN_PYTHON or "{" not in text
        ]

    def check(self, options, content):
        key, way = list(KEYS)[options % len(KEYS)], options // len(KEYS) % 3
        config = self._read(key, way, content)
        assert Config(**config.given()).given() == config.given(), "it is recorded as another"
        value = reduce(getattr, key.split("."), config)
        if way == IN_PYTHON:
            _compare(value, os.fsdecode(content))
        if isinstance(value, Duration):
            clock = Clock(1000, 32_000, 3, 1e6)
            assert value.next_after(clock).amount >= getattr(clock, value.unit) * (1 - 1e-12)
        if config.optimizer.schedule.over or not config.optimizer.schedule.needs_over:
            plan = Plan(config, {"train": 1003})
            for at in (Progress(), plan.training.until(Progress(), Duration(3, "epochs"))):
                assert 0 <= plan.rates.factor(at) <= 1 and plan.training.size(at) >= 1

    def _read(self, key, way, content):
        path, text = key.split("."), os.fsdecode(content)
        kind = "step" if key == "optimizer.schedule.every" else "cosine"
        others = [f"optimizer.schedule.type={kind}", "batch.epoch_size=100", "run_dir=run"]
        if kind == "cosine" and key != "optimizer.schedule.over":
            others.append("optimizer.schedule.over=9 epochs")
        if way == IN_A_FILE:
            headings = "".join(f"\n{' ' * depth}{part}: " for depth, part in enumerate(path))
            self._path.write_bytes(headings.encode() + content)
            return Config.from_yaml(self._path, others)
        self._path.write_text("{}")
        if way == AS_AN_OVERRIDE:
            return Config.from_yaml(self._path, [*others, f"{key}={text}"])
        nested = reduce(lambda inner, name: {name: inner}, reversed(path), text)
        try:
            return Config.from_yaml(self._path, others).updated(nested)
        except InputError as error:
            assert str(error).startswith(path[0]), "the message does not name the key"
            raise


def _compare(value, text):
    if isinstance(value, Share):
        assert Fraction(value.per_cent) == Fraction(text.replace("%", "").strip()) <= 100
        return
    number, unit = re.fullmatch(r"(.*\d)\s*([a-z]+?)s?", text.strip().lower()).groups()
    assert value.unit == ("seconds" if unit in _SECONDS else f"{unit}s")
    assert math.isclose(value.amount, float(number) * _SECONDS.get(unit, 1)) and value.amount > 0
