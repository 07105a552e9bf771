"""The resolved configuration with the sizes of the data: all that decisions depend on."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from distsess.config.batch_sizes import as_schedule
from distsess.config.keys import Config
from distsess.control.rates import RateSchedule
from distsess.control.timeline import Timeline


@dataclass(frozen=True)
class Plan:
    config: Config
    samples: Mapping[str, int]
    """For each split that the run uses."""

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
        return Timeline(self.samples["train"], batch.schedule, batch.drop_last)

    @cached_property
    def rates(self) -> RateSchedule:
        return RateSchedule(self.config.optimizer.schedule, self.training)

    def evaluation(self, split: str) -> Timeline:
        """The batches of one pass over `split`."""
        config = self.config
        section = config.test if split == "test" else config.validation
        size = section.batch_size or config.batch.schedule[0][1]
        cap = section.max_samples if split in ("test", config.validation.split) else None
        samples = min(self.samples[split], cap or self.samples[split])
        return Timeline(samples, as_schedule(size, section.epoch_size))
