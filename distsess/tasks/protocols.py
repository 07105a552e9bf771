"""What a task may do beyond `Task`. Any task that has a protocol's methods gets its use."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from distsess.engine.task import Dataset

Columns = dict[str, list[Any]]


@runtime_checkable
class ReadsForPrediction(Protocol):
    def read_for_prediction(self, path: str) -> Dataset:
        """Opens the file of `distsess predict`, in place of `read`.

        Use it for a file with no targets, or to keep what `read` omits, such as blank lines.
        """


@runtime_checkable
class ExplainsData(Protocol):
    def explain_data(self, datasets: Mapping[str, Any]) -> dict[str, Any]:
        """Returns JSON-like facts about the splits, which `--dry-run` prints under `data`."""


@runtime_checkable
class ContinuesText(Protocol):
    def continue_text(self, model: Any, prefix: str, temperature: float, max_length: int) -> str:
        """For `distsess sample`: returns one text that goes on from `prefix`.

        Draw with torch's generator, and add at most `max_length` tokens.
        """


@runtime_checkable
class AnswersPrompts(Protocol):
    def answer_prompt(self, model: Any, prompt: str, temperature: float, max_length: int) -> str:
        """For `distsess sample --prompt`: returns the answer alone, drawn in the same way."""


@runtime_checkable
class ExportsAdapter(Protocol):
    def export_peft(self, model: Any, folder: Path, weights: Mapping[str, Any]) -> None:
        """For `export --format peft`: writes the adapter into `folder`.

        The model may lack its weights. `weights` reads each entry of the `state_dict` as it is
        looked up.
        """


@runtime_checkable
class ExportsHuggingFace(Protocol):
    def export_huggingface(self, model: Any, folder: Path) -> None:
        """For `export --format huggingface`: writes what `from_pretrained` loads into `folder`.

        If it also takes `weights=None`, as for `save_pretrained(folder, state_dict=weights)`, a
        model above 2 GB is never loaded. It is then called for each part of the `state_dict`, with
        a model that lacks its weights, and the files are joined.
        """


@runtime_checkable
class ServesColumns(Protocol):
    """The MLflow model takes raw columns."""

    def serving_example(self) -> Columns:
        """For an MLflow model that takes raw columns: returns a dict of lists, with a row or more.

        An attribute `serving_types = {"text": "string"}` gives columns an MLflow type, and
        `serving_packages = ["scipy"]` adds to the model's `requirements.txt`.
        """

    def serving_dataset(self, columns: Columns) -> Dataset:
        """For that model too: turns a request's dict of lists into a data set, a sample a row.

        `read` would not do, since it leaves an entry in the cache for every file.
        """
