"""Code that changes the model between updates, on every rank."""

from typing import Any

from distsess.control.timeline import Progress


class Hook:
    """Changes the model between updates, on every worker. Override the methods that you need.

    All workers must do the same, so act on the arguments and the hook's own state alone.
    """

    def before_update(self, model: Any, progress: Progress) -> None:
        """Runs before the forward pass, also of an update that is then skipped.

        Args:
            model: This worker's model, to change in place.
            progress: The place in the data, which a roll-back rewinds. `progress.updates` and
                `progress.samples` are 0 before the first update; `progress.epoch` counts from 1.
        """

    def after_update(self, model: Any, progress: Progress) -> None:
        """Runs after the optimiser's step, unless it was skipped. `progress` includes it."""

    def state_dict(self) -> dict[str, Any]:
        """Returns tensors and JSON-like data, to be stored with the weights and rewound too."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes back what `state_dict` returned, at a resume or a roll-back."""
