"""Sends the texts, tables and images that callbacks log, each as an artifact of its step."""

import base64
import io
import json
import posixpath
import re
from contextlib import suppress

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.utils.mlflow_tags import MLFLOW_LOGGED_ARTIFACTS, MLFLOW_LOGGED_IMAGES
from PIL import Image

from distsess.control.events import Logged

_LONGEST_TAG = 5000


class LogSender:
    """MLflow would add a repeat to a table, or beside an image, so this asks what is there."""

    def __init__(self, client: MlflowClient, run_id: str, store: ArtifactRepository) -> None:
        self._client, self._id, self._store = client, run_id, store
        self._folders: dict[str, set[str]] = {}
        self._images: dict[str, list[str]] | None = None
        self._sent: set[tuple[str, str, int]] = set()

    def send(self, event: Logged, timestamp: int) -> None:
        step = event.spent.updates
        if (key := (event.kind, event.name, step)) in self._sent:
            return
        path = f"logs/{event.name}/{step:08}.{'txt' if event.kind == 'text' else 'json'}"
        if event.kind == "image":
            self._send_image(event, timestamp)
        elif path in self._listing(posixpath.dirname(path)):
            pass
        elif event.kind == "text":
            self._client.log_text(self._id, event.value, path)
        else:
            self._announce_table(path)
            self._client.log_table(self._id, event.value, path)
        self._sent.add(key)

    def _listing(self, folder: str) -> set[str]:
        if folder not in self._folders:
            self._folders[folder] = {file.path for file in self._store.list_artifacts(folder)}
        return self._folders[folder]

    def _announce_table(self, path: str) -> None:
        """MLflow lists tables in one tag, and cannot read that again once it has cut it short."""
        tags = self._client.get_run(self._id).data.tags
        tables = json.loads(tags.get(MLFLOW_LOGGED_ARTIFACTS, "[]"))
        if (entry := {"path": path, "type": "table"}) not in tables:
            tables.append(entry)
            while len(text := json.dumps(tables)) > _LONGEST_TAG:
                del tables[0]
            self._client.set_tag(self._id, MLFLOW_LOGGED_ARTIFACTS, text)

    def _send_image(self, event: Logged, timestamp: int) -> None:
        """MLflow writes the image, its thumbnail and a tag, and a kill may come between them."""
        if self._images is None:
            self._client.set_tag(self._id, MLFLOW_LOGGED_IMAGES, True)
            self._images = {}
            for path in self._listing("images"):
                self._images.setdefault(re.sub(r"\+timestamp\+.*", "", path), []).append(path)
        step = event.spent.updates
        found = self._images.get(f"images/{event.name.replace('/', '~')}+step+{step}", [])
        if any(path.endswith(".webp") for path in found):
            return
        image = Image.open(io.BytesIO(base64.b64decode(event.value)))
        for path in found:
            with suppress(MlflowException):  # a server may forbid it, and a spare file does no harm
                self._store.delete_artifacts(path)
        self._client.log_image(self._id, image, key=event.name, step=step, timestamp=timestamp)
