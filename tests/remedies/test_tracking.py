"""What a warning about MLflow says to do is done, and the run is then tracked."""

import pytest

import distsess as ds
from distsess.tracking.destinations import Subject
from tests.tracking import story

pytestmark = pytest.mark.cluster  # it starts nothing, but MLflow's import and database take seconds


def test_a_deleted_experiment_or_run(tmp_path):
    from mlflow import MlflowClient

    from distsess.tracking.mlflow_run import MlflowRun

    uri = f"sqlite:///{tmp_path}/mlflow.db"

    def opened(experiment):
        config = story.config(tracking={"experiment": experiment})
        return MlflowRun(uri, ["sender"], Subject("id", config, began=1.0)).open()

    run_id, client = opened("old"), MlflowClient(uri)
    client.delete_run(run_id)
    with pytest.raises(ds.RunError, match="is deleted; restore it to track again"):
        opened("old")
    client.restore_run(run_id)
    assert opened("old") == run_id

    client.delete_experiment(experiment_id := client.get_run(run_id).info.experiment_id)
    with pytest.raises(ds.RunError, match="is deleted; restore it or name another in tracking"):
        opened("old")
    assert client.get_run(opened("new")).info.experiment_id != experiment_id
    client.restore_experiment(experiment_id)
    assert opened("old") == run_id
