"""An actor that carries messages from workers to the driver, and requests back."""

import ray


class Mailbox:
    def __init__(self) -> None:
        self._messages: list[bytes] = []
        self._reason: str | None = None
        self._commit_asked = False

    def post(self, messages: list[bytes], leading: bool) -> tuple[str | None, bool]:
        """From a worker. Returns why to stop, and whether to commit."""
        self._messages += messages
        asked = self._commit_asked and leading
        self._commit_asked &= not leading
        return self._reason, asked

    def collect(self, reason: str | None, commit: bool) -> list[bytes]:
        """From the driver."""
        self._reason = reason
        self._commit_asked |= commit
        messages, self._messages = self._messages, []
        return messages


Relay = ray.remote(num_cpus=0)(Mailbox)
