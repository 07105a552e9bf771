"""What a finished run adds to its MLflow artifacts."""

from pathlib import Path

from distsess.candidate import open_candidate
from distsess.engine.task import Task
from distsess.export.mlflow_model import write_mlflow_model


def write_attachments(run_dir: str, task: Task, folder: Path) -> None:
    (folder / "model").mkdir()
    write_mlflow_model(open_candidate(run_dir, task, device="cpu"), folder / "model")
