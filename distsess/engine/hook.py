"""Code that changes the model between updates, on every rank."""

from typing import Any

from distsess.control.timeline import Progress


class Hook:
    """Override what you need. Each rank must do the same, so act on the arguments alone.

    `progress.updates` counts the updates before this moment, and a roll-back rewinds it. A skipped
    update gets `before_update` only.
    """

    def before_update(self, model: Any, progress: Progress) -> None:
        """Runs before the forward pass."""

    def after_update(self, model: Any, progress: Progress) -> None:
        """Runs after the optimiser's step."""

    def state_dict(self) -> dict[str, Any]:
        """Tensors and JSON-like data. It is stored with the weights, and rewinds with them."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes back what `state_dict` gave."""
