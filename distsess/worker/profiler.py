"""`--profile`: a callback that traces rank 0 for twenty updates."""

import logging

import torch

from distsess.control.events import Event, Finished, Trained
from distsess.store.folder import Folder

TRACE = "profile.json"


class Profiler:
    every = "5 updates"  # the first five warm up, and are left out

    def __init__(self, folder: Folder) -> None:
        self._folder, self._summaries = folder, 0
        self._profile: torch.profiler.profile | None = None

    def __call__(self, event: Event) -> None:
        self._summaries += isinstance(event, Trained)
        if self._profile and (self._summaries == 5 or isinstance(event, Finished)):
            profile, self._profile = self._profile, None
            profile.stop()
            self._folder.publish(TRACE, lambda path: profile.export_chrome_trace(str(path)))
            logging.getLogger("distsess").info("Wrote %s", self._folder.display(TRACE))
        elif isinstance(event, Trained) and self._summaries == 1:
            self._profile = torch.profiler.profile(record_shapes=True)
            self._profile.start()
