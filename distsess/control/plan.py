"""The resolved configuration with the sizes of the data: all that decisions depend on."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from distsess.config.batch_sizes import as_schedule
from distsess.config.durations import Duration, Share
from distsess.config.keys import Config, ScheduleConfig
from distsess.control.timeline import UNKNOWN, Progress, Timeline

UNAVERAGED = "unaveraged"
"""Monitored like a split: the validation data, read with the weights that are being trained."""


class RateSchedule:
    """The learning-rate schedule, as a function of progress so that a roll-back rewinds it."""

    def __init__(self, config: ScheduleConfig, timeline: Timeline) -> None:
        self._config, self._timeline = config, timeline
        warmup = config.warmup or Duration(0, "updates")
        if isinstance(warmup, Share):
            assert config.over, "planning fixes it"
            warmup = Duration(warmup.of(timeline.until(Progress(), config.over).updates), "updates")
        self._warmup, self._warm = warmup, timeline.until(Progress(), warmup)

    def factor(self, at: Progress) -> float:
        """The share of the base rate for the update that follows `at`."""
        config = self._config
        # The second test matters only once an amendment has changed the batches.
        if at.updates < self._warm.updates and not self._warmup.reached(self._timeline.clock(at)):
            return (at.updates + 1) / self._warm.updates
        if config.type == "constant":
            return 1.0
        if config.type in ("step", "exponential"):
            periods = self._amount(at, config.every) / config.every.amount
            power = math.floor(periods) if config.type == "step" else periods
            return max(config.floor, math.pow(config.factor, power))
        assert config.over, "planning fixes it"
        start = self._amount(self._warm, config.over)
        span = config.over.amount - start
        done = min(1.0, (self._amount(at, config.over) - start) / span) if span > 0 else 1.0
        left = 1 - done if config.type == "linear" else (1 + math.cos(math.pi * done)) / 2
        return config.floor + (1 - config.floor) * left

    def _amount(self, at: Progress, like: Duration) -> float:
        if like.unit == "epochs":
            at = self._timeline.begun(at)
            return at.epoch - 1 + at.position / self._timeline.samples
        return at.updates if like.unit == "updates" else at.samples


@dataclass(frozen=True)
class Plan:
    config: Config
    samples: Mapping[str, int | None]
    """For each split that the run uses. None is a stream."""

    @property
    def seed(self) -> int:
        assert self.config.seed != "random", "planning draws it"
        return self.config.seed

    @property
    def validates(self) -> bool:
        validation = self.config.validation
        return validation.per_epoch > 0 and validation.split in self.samples

    @cached_property
    def training(self) -> Timeline:
        batch = self.config.batch
        return Timeline(self.samples["train"] or UNKNOWN, batch.schedule, batch.drop_last)

    @cached_property
    def rates(self) -> RateSchedule:
        return RateSchedule(self.config.optimizer.schedule, self.training)

    def data_of(self, split: str) -> str:
        validation = self.config.validation
        return validation.split if validation.average and split == UNAVERAGED else split

    def evaluation(self, split: str) -> Timeline:
        """The batches of one pass over `split`."""
        config, split = self.config, self.data_of(split)
        section = config.test if split == "test" else config.validation
        size = section.batch_size or config.batch.schedule[0][1]
        whole = self.samples[split]
        # A monitored stream is cut short too, since it may be endless.
        is_capped = split in ("test", config.validation.split) or whole is None
        samples = min(whole or UNKNOWN, (is_capped and section.max_samples) or UNKNOWN)
        return Timeline(samples, as_schedule(size, section.epoch_size))
