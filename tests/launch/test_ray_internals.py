"""What distsess needs of Ray beyond its public calls. `make test-ray` tries other versions."""

import ast
import inspect
import re
import subprocess
import tomllib
import types
from concurrent.futures import Future
from pathlib import Path
from pkgutil import resolve_name

import pytest
import ray

import distsess as ds
from distsess.deploy import ray_settings
from distsess.launch.ray import cluster, driver, internals, training
from tests.support.outside import ROOT
from tests.support.toy import train

pytestmark = pytest.mark.each_ray

PUBLIC = {
    "ray",
    "ray.exceptions",
    "ray.job_submission",
    "ray.train",
    "ray.util.scheduling_strategies",
    "ray.util.state",
}
RUN = "ray.train.v2._internal.execution"
HOOKS, POLICY, GROUP = f"{RUN}.callback", f"{RUN}.scaling_policy", f"{RUN}.worker_group"
CONTROLLER = f"{RUN}.controller:TrainController"
TRAINER = "ray.train.v2.api.data_parallel_trainer:DataParallelTrainer"
KEEPER = "ray.data._internal.cluster_autoscaler.default_autoscaling_coordinator"
NODE = "ray._private.node:Node"
DEATH = "ray.train.v2._internal.exceptions:WorkerHealthCheckFailedError"

PARAMETERS = {
    "ray._private.state:state.get_draining_nodes": "",
    "ray._private.state:state.get_cluster_config": "",
    **{f"{NODE}.kill_{it}": "self check_alive" for it in ("monitor", "dashboard", "log_monitor")},
    f"{KEEPER}:_AutoscalingCoordinatorActor._tick": "self",
    f"{TRAINER}._initialize_and_run_controller": "self controller_init_kwargs",
    f"{HOOKS}:WorkerGroupCallback.after_worker_group_start": "self worker_group",
    f"{HOOKS}:WorkerGroupCallback.before_worker_group_shutdown": "self worker_group",
    f"{HOOKS}:WorkerGroupCallback.after_worker_group_poll_status": "self worker_group_status",
    f"{HOOKS}:ReplicaGroupCallback.after_replica_group_start": "self replica_group",
    f"{HOOKS}:ControllerCallback.before_controller_execute_resize_decision": "self resize_decision",
    f"{HOOKS}:ControllerCallback.before_controller_shutdown": "self",
    f"{POLICY}:ElasticScalingPolicy": "scaling_config",
    f"{POLICY}:ElasticScalingPolicy.make_decision_for_running_worker_group": (
        "self worker_group_state worker_group_status"
    ),
    f"{POLICY}:ElasticScalingPolicy.make_decision_for_non_running_worker_group": "self",
    f"{POLICY}:FixedScalingPolicy": "scaling_config",
    f"{POLICY}:FixedScalingPolicy.after_controller_start": "self train_run_context",
    f"{POLICY}:FixedScalingPolicy._maybe_send_resource_request": "self",
    f"{POLICY}:NoopDecision": "",
    f"{GROUP}:WorkerGroup.__len__": "self",
    f"{GROUP}:WorkerGroup.get_workers": "self",
    f"{GROUP}:WorkerGroup.get_replica_groups": "self",
    f"{GROUP}:WorkerGroup.get_worker_group_state": "self",
    f"{GROUP}:WorkerGroup.replace_replica_group": "self replica_group_index",
    f"{GROUP}:WorkerGroup._poll_workers_and_collect_errors": "self timeout",
    f"{GROUP}.execution_group:ReplicaGroup.shutdown": "self",
    f"{GROUP}.execution_group:ReplicaGroup.get_workers": "self",
}
FIELDS = {
    "ray.train.backend:Backend": "has_replica_groups",
    "ray.train.backend:BackendConfig": "backend_cls",
    "ray.core.generated.autoscaler_pb2:ClusterConfig": "node_group_configs",
    "ray.core.generated.autoscaler_pb2:NodeGroupConfig": "resources max_count",
    f"{RUN}.context:DistributedContext": "world_rank",
    f"{POLICY}:ResizeDecision": "num_workers",
    f"{GROUP}:Worker": "actor metadata distributed_context placement_group_bundle_index",
    f"{GROUP}:ActorMetadata": "node_id accelerator_ids",
    f"{GROUP}:WorkerStatus": "running error",
    f"{GROUP}:WorkerGroupPollStatus": "worker_statuses errors",
    f"{GROUP}:WorkerGroupState": "placement_group_handle",
    f"{GROUP}.placement_group_handle:DefaultPlacementGroupHandle": "placement_group",
    "ray.actor:ActorHandle": "_actor_id",
}
# A name may outlive its meaning, so these stand in Ray's source, in this order.
BEHAVIOUR = {
    f"{KEEPER}:get_or_create_autoscaling_coordinator": [
        'name="AutoscalingCoordinator"',
        'namespace="AutoscalingCoordinator"',
    ],
    f"{KEEPER}:_AutoscalingCoordinatorActor._tick": ["_update_cluster_node_resources("],
    "ray._private.worker:init": ["_global_node = ray._private.node.Node(", "head=True"],
    f"{TRAINER}.fit": ["self._initialize_and_run_controller(", "scaling_policy=", "callbacks="],
    f"{TRAINER}._create_default_callbacks": ["DatasetsCallback(", "PlacementGroupCleanerCallback("],
    f"{POLICY}:ScalingPolicy._cancel_resource_request": ["_coordinator_client is None:", "return"],
    f"{DEATH}.__init__": ["self.health_check_failure = failure"],
    f"{POLICY}:ScalingPolicy.__init__": ["self.scaling_config = scaling_config"],
    f"{CONTROLLER}.__init__": ["has_replica_groups"],
    f"{CONTROLLER}._execute_resize_decision": [
        '"before_controller_execute_resize_decision", decision',
        "get_latest_poll_status()",
        "decision.num_workers == current_num_workers",
        "self._replace_bad_workers(",
    ],
    f"{CONTROLLER}._shutdown": ["await self._controller_callback", '"before_controller_shutdown"'],
    f"{CONTROLLER}._replace_bad_workers": ["self._worker_group.replace_replica_group("],
    f"{GROUP}:WorkerGroupPollStatus.errors.fget": ["self.worker_statuses.items()"],
    f"{GROUP}:WorkerGroupPollStatus.failing_replica_group_indices.fget": ["self.errors"],
    f"{GROUP}:WorkerGroup._start_impl": ["after_worker_group_start(self)", "run_train_fn"],
    f"{GROUP}:WorkerGroup.poll_status": [
        "after_worker_group_poll_status(worker_group_poll_status)",
        "return worker_group_poll_status",
    ],
    f"{GROUP}:WorkerGroup._poll_workers_and_collect_errors": [
        "self._world_rank_to_ongoing_poll.pop(",
        "WorkerHealthCheckFailedError(",
    ],
    f"{GROUP}:WorkerGroup.shutdown": ["before_worker_group_shutdown(self)", "state.shutdown()"],
    f"{GROUP}:WorkerGroup._replace_replica_group_impl": ["rg.is_active()", ".start_training("],
    f"{GROUP}.execution_group:ReplicaGroup.start_training": ["after_replica_group_start(self)"],
}


@pytest.mark.parametrize("name", PARAMETERS)
def test_a_private_call_takes_what_it_is_given(name):
    assert list(inspect.signature(resolve_name(name)).parameters) == PARAMETERS[name].split()


@pytest.mark.parametrize("name", FIELDS)
def test_a_private_class_has_what_is_read(name):
    kind = resolve_name(name)
    messages = kind.DESCRIPTOR.fields_by_name if hasattr(kind, "DESCRIPTOR") else ()
    assert set(FIELDS[name].split()) <= {*dir(kind), *inspect.get_annotations(kind), *messages}


@pytest.mark.parametrize("name", BEHAVIOUR)
def test_ray_still_does_what_the_hooks_count_on(name):
    pattern = ".*".join(map(re.escape, BEHAVIOUR[name]))
    assert re.search(pattern, inspect.getsource(resolve_name(name)), re.DOTALL)


def nodes_of(path):
    return list(ast.walk(ast.parse(Path(path).read_text())))


def imported_from_ray(nodes):
    """Each as a module and a name, which is empty for the module itself."""
    found = [(a.name, "") for node in nodes if isinstance(node, ast.Import) for a in node.names]
    found += [(n.module, a.name) for n in nodes if isinstance(n, ast.ImportFrom) for a in n.names]
    return [(module, name) for module, name in found if module.split(".")[0] == "ray"]


def private_words(nodes):
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    words = [node.attr for node in attributes if ast.unparse(node.value) != "self"]
    words += [node.arg or "" for node in nodes if isinstance(node, ast.keyword)]
    words += [name for _, name in imported_from_ray(nodes)]
    return {word for word in words if re.match("_[a-z]|v2$", word)}


def test_only_one_file_uses_what_is_private():
    for path in set(Path(internals.__file__).parent.glob("*.py")) - {Path(internals.__file__)}:
        nodes = nodes_of(path)
        assert {module for module, _ in imported_from_ray(nodes)} <= PUBLIC, path
        assert not private_words(nodes), path


def test_the_tables_above_leave_out_nothing_that_it_imports_or_reaches_for():
    nodes = nodes_of(internals.__file__)
    imported = {name for module, name in imported_from_ray(nodes) if module not in PUBLIC}
    listed = set(re.findall(r"\w+", str([PARAMETERS, FIELDS, BEHAVIOUR])))
    assert imported | private_words(nodes) <= listed


def test_ray_reads_every_variable_that_is_set_for_it():
    ours = [*Path(internals.__file__).parent.glob("*.py"), Path(ray_settings.__file__)]
    names = {name for path in ours for name in re.findall(r"\bRAY_\w+", path.read_text())}
    # Ray's C++ settings are read from variables with that prefix.
    wanted = {re.sub("^RAY_(?=[a-z])", "", name) for name in names}
    search = ["grep", "-rhaoF", "--include=*.py", "--include=_raylet.so"]
    found = subprocess.check_output([*search, *(f"-e{name}" for name in wanted), *ray.__path__])
    assert wanted - set(found.decode().split()) == set()


def test_a_hook_that_ray_no_longer_has_is_an_error():
    renamed = type("Renamed", (internals.ControllerCallback,), {"after_lunch": print})
    with pytest.raises(ds.RunError, match="has no after_lunch"):
        internals._overriding(renamed)


def test_a_range_does_not_grow_into_the_room_of_a_node_that_may_be_dead(monkeypatch):
    config = ray.train.ScalingConfig(num_workers=(1, 3), elastic_resize_monitor_interval_s=0)
    policy, clock = internals._OnlyGrowing(config), types.SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(policy, "_maybe_send_resource_request", lambda: None)
    monkeypatch.setattr(policy, "_get_reserved_resources", lambda: "a shape that varies by version")
    monkeypatch.setattr(policy, "_count_possible_workers", lambda _: 3)  # silent, survivor and new
    monkeypatch.setattr(internals, "time", clock)

    def size_at(seconds, kind):
        clock.monotonic = lambda: seconds
        statuses = {0: internals.WorkerStatus(running=True), 1: kind(running=False)}
        decision = policy.make_decision_for_running_worker_group(
            types.SimpleNamespace(start_time=0, num_workers=2),
            types.SimpleNamespace(worker_statuses=statuses),
        )
        return getattr(decision, "num_workers", None)

    assert size_at(0, internals._OnSilentNode) is None
    assert size_at(50, internals._OnSilentNode) is None
    assert size_at(51, internals.WorkerStatus) is None
    assert size_at(60, internals.WorkerStatus) == 3


def fail(*_):
    raise TypeError("it has changed")


@pytest.mark.parametrize(
    ("fewest", "seconds", "live_nodes", "is_in_doubt"),
    [
        (1, 60, lambda: {"silent"}, True),
        (1, 60, set, False),
        (1, 300, lambda: {"silent"}, False),
        (1, 60, fail, False),
        (None, 60, lambda: {"silent"}, False),
    ],
)
def test_a_node_is_in_doubt_until_ray_finds_it_dead_or_long_has_not(
    monkeypatch, fewest, seconds, live_nodes, is_in_doubt
):
    stub = types.SimpleNamespace
    monkeypatch.setattr(internals, "live_nodes", live_nodes)
    monkeypatch.setattr(internals, "time", stub(monotonic=lambda: seconds))
    monkeypatch.setattr(internals, "ray", stub(wait=lambda probes, timeout: ([], probes)))
    steering, workers = internals.Steering(None, fewest), {1: stub(metadata=stub(node_id="silent"))}
    steering._group = stub(get_workers=lambda: workers, _world_rank_to_ongoing_poll={})
    steering._probes, steering._expected = {1: ("probe", 0)}, 1
    statuses = dict.fromkeys((0, 1), internals.WorkerStatus(running=True))
    steering.after_worker_group_poll_status(stub(worker_statuses=statuses, errors={}))
    assert not statuses[1].running
    assert isinstance(statuses[1], internals._OnSilentNode) == is_in_doubt


@pytest.mark.parametrize("failing", ["refresh_list_of_nodes", "get", "draining_nodes"])
def test_a_private_call_that_fails_gets_one_warning_and_ends_nothing(monkeypatch, failing):
    nodes, notices = set(), []
    calls = types.SimpleNamespace(refresh_list_of_nodes=object, draining_nodes=set, get=len)
    calls.wait = lambda refreshes, timeout: (refreshes, [])
    calls.live_nodes = lambda: set(nodes)
    setattr(calls, failing, fail)
    monkeypatch.setattr(cluster, "NODE_CHECK_SECONDS", 0)
    monkeypatch.setattr(cluster, "ray", calls)
    monkeypatch.setattr(cluster, "internals", calls)
    watch = cluster.NodeWatch(notices.append, elastic=True)
    for name in "ab":
        nodes.add(name)
        assert watch.look(has_workers=True) == set()
    assert [notice.text.endswith("TypeError: it has changed") for notice in notices] == [True]


@pytest.mark.parametrize(
    ("cause", "restarts"),
    [(internals.ReplacementError("late"), 3), (ray.exceptions.RayActorError(), 2), (KeyError(), 0)],
)
def test_a_controller_that_fails_is_restarted_with_a_warning_or_ends_the_run(cause, restarts):
    errors, notices, fitted = [ray.train.ControllerError(cause)] * 3, [], Future()

    def fit():
        if errors:
            raise errors.pop()

    training._fit(lambda: types.SimpleNamespace(fit=fit), fitted, notices.append, 2)
    assert len(notices) == restarts and (fitted.exception() is None) == (restarts == 3)


def test_pip_and_the_driver_accept_the_same_versions():
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (_, oldest), (_, newest) = driver.OLDEST, driver.NEWEST
    assert f"ray[train,default]>=2.{oldest},<2.{newest + 1}" in requirements
    for version in (f"2.{oldest}.0", f"2.{newest}.9"):
        driver.check_version(version)
    for version in (f"2.{oldest - 1}.9", f"2.{newest + 1}.0rc1", "2.6.0", "3.0.0.dev0"):
        with pytest.raises(ds.InputError, match=f"Ray {version} is installed"):
            driver.check_version(version)


def test_a_ray_outside_the_range_is_refused_and_one_worker_still_trains(tmp_path, monkeypatch):
    (tmp_path / "ray.py").write_text("__version__ = '2.40.0'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(ds.InputError, match=r"Ray 2\.40\.0 is installed.*One worker") as refusal:
        train(tmp_path / "run", cluster={"workers": 2})
    driver.check_version(re.search(r"pip install 'ray==(.*?)'", str(refusal.value))[1])
    assert train(tmp_path / "run", cluster={"workers": 1}).state == "finished"
