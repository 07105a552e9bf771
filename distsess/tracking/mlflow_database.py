"""The SQLite store that sibling runs share."""

import sqlite3
from pathlib import Path

from filelock import FileLock
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore
from sqlalchemy import URL, Engine, event, make_url

from distsess.cache import sync


def prepare_database(uri: str) -> str:
    """Creates the database if there is none, and returns the URI of the artifacts beside it.

    MLflow's migrations are not one transaction: killed halfway, they leave a file that it never
    opens again. So the file gets its name only when it is whole.
    """
    path = Path(make_url(uri).database or "").absolute()
    artifacts = (path.parent / "mlflow-artifacts").as_uri()
    if path.exists():
        return artifacts
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        if not path.exists():
            partial = path.with_name(f".{path.name}.partial")
            partial.unlink(missing_ok=True)
            partial.with_name(f"{partial.name}-journal").unlink(missing_ok=True)
            _create(partial, artifacts)
            sync(partial)
            partial.rename(path)
    return artifacts


def _create(path: Path, artifacts: str) -> None:
    def skip_syncs(connection: sqlite3.Connection, _: object) -> None:
        connection.execute("PRAGMA synchronous = OFF")  # there would be hundreds

    event.listen(Engine, "connect", skip_syncs)
    try:
        uri = URL.create("sqlite", database=str(path)).render_as_string()
        SqlAlchemyStore(uri, artifacts).engine.dispose()
    finally:
        event.remove(Engine, "connect", skip_syncs)
