import os

import pytest

# Set before any test imports Ray, MLflow or an S3 client, and inherited by every subprocess.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_OFFLINE="1",
    MLFLOW_DISABLE_TELEMETRY="true",
)
for name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI"):
    os.environ.pop(name, None)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["DISTSESS_CACHE"] = str(tmp_path_factory.mktemp("cache"))
