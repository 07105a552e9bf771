import gc
import os
import signal
from contextlib import chdir
from multiprocessing import forkserver

import pytest
from hypothesis import HealthCheck, settings

from tests.support.outside import ROOT
from tests.support.s3 import Proxy, Server

# Set before any test imports Ray, MLflow or an S3 client, and inherited by every subprocess.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_OFFLINE="1",
    OMP_NUM_THREADS="1",
    MLFLOW_DISABLE_TELEMETRY="true",
)
OF_THE_MACHINE = (
    "RAY_ADDRESS",
    "MLFLOW_TRACKING_URI",
    "MLFLOW_EXPERIMENT",
    "SLURM_",
    "TORCHELASTIC_",
)
for name in [name for name in os.environ if name.startswith(OF_THE_MACHINE)]:
    del os.environ[name]

# A shell starts background jobs with Ctrl-C ignored, and commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

gc.set_threshold(50_000)  # the default looks through all that is imported again and again

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

# Importing these, or building their fixtures, already takes more than the quick lane can spare.
SLOW_THROUGHOUT = [
    ROOT / "tests" / name
    for name in (
        "cli/test_predict.py",
        "deploy",
        "export",
        "launch",
        "remedies",
        "store/test_stored_tasks.py",
        "tasks/language_model/test_runs.py",
        "tasks/causal_lm",
        "test_docs.py",
        "tracking",
    )
]


def pytest_ignore_collect(collection_path, config):
    return ("not slow" in config.option.markexpr and collection_path in SLOW_THROUGHOUT) or None


def pytest_itemcollected(item):
    if any(map(item.path.is_relative_to, SLOW_THROUGHOUT)):
        item.add_marker("slow")


def pytest_collection_finish():
    gc.freeze()  # or a full collection, here or in a fork, would go through every library


@pytest.fixture(autouse=True)
def _quick_starts(request, monkeypatch):
    """A rehearsal's fork would double a short run.

    Quick tests do without it, and slow ones where the task is the toy, which it has seen often.
    """
    if request.path.name == "test_rehearsal.py" or "cluster" in request.keywords:
        return
    from distsess.engine.rehearsal import Findings, rehearse_task  # after the environment is set
    from tests.support.toy import Toy

    def rehearse(plan, task, *more):
        is_worth_it = "slow" in request.keywords and type(task) is not Toy
        return rehearse_task(plan, task, *more) if is_worth_it else Findings()

    monkeypatch.setattr("distsess.worker.assembly.rehearse_task", rehearse)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["DISTSESS_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def _fork_server(request):
    """A process has one, so the product's workers come from this too."""
    fine_tunes = any("causal_lm" in item.path.parts for item in request.session.items)
    libraries = ["peft", "transformers.models.llama.modeling_llama"] if fine_tunes else []
    forkserver.set_forkserver_preload([*libraries, "tests.support.preloaded"])
    with chdir(ROOT):
        forkserver.ensure_running()


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """A real S3 server."""
    server = Server(tmp_path_factory.mktemp("s3"))
    server.start()
    yield server
    server.kill()


@pytest.fixture
def proxy(server):
    yield (proxy := Proxy(server))
    proxy.close()
