import socket
import subprocess
import sys

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from distsess.cli.app import app
from distsess.deploy.names import Volume, job_name
from distsess.errors import InputError
from tests.deploy.jobs import (
    check_kueues_rules,
    check_operators_name_rule,
    check_operators_rules,
    config,
    job,
    notes,
    pod_templates,
    rays_container,
    variables,
)


def mounts(template):
    claims = {v["name"]: v["persistentVolumeClaim"] for v in template["spec"].get("volumes", [])}
    return {
        mount["mountPath"]: claims[mount["name"]]["claimName"]
        for mount in template["spec"]["containers"][0].get("volumeMounts", [])
    }


def test_a_fixed_cpu_job_trains_off_the_head_retries_and_cleans_up():
    made = job(config(cluster={"workers": 3, "threads": 4}, batch={"loader_workers": 2}))
    check_operators_rules(made)
    cluster = made["spec"]["rayClusterSpec"]
    (workers,) = cluster["workerGroupSpecs"]
    assert made["spec"]["backoffLimit"] > 0 and made["spec"]["shutdownAfterJobFinishes"]
    assert cluster["headGroupSpec"]["rayStartParams"] == {"num-cpus": "0", "num-gpus": "0"}
    assert "enableInTreeAutoscaling" not in cluster
    assert [workers[key] for key in ("minReplicas", "replicas", "maxReplicas")] == [3, 3, 3]
    assert workers["rayStartParams"] == {"num-cpus": "4", "num-gpus": "0"}
    limits = workers["template"]["spec"]["containers"][0]["resources"]["limits"]
    assert limits == {"cpu": 7, "memory": "8Gi"}


def test_an_elastic_gpu_job_starts_with_the_fewest_workers_and_may_grow():
    made = job(config(cluster={"workers": [2, 8], "device": "cuda"}))
    check_operators_rules(made)
    cluster = made["spec"]["rayClusterSpec"]
    (workers,) = cluster["workerGroupSpecs"]
    assert cluster["enableInTreeAutoscaling"]
    assert [workers[key] for key in ("minReplicas", "replicas", "maxReplicas")] == [2, 2, 8]
    limits = [t["spec"]["containers"][0]["resources"]["limits"] for t in pod_templates(made)]
    assert [limit.get("nvidia.com/gpu") for limit in limits] == [None, 1, None]


def test_several_workers_share_a_pod_and_the_head_keeps_its_own_size():
    settings = config(cluster={"workers": [3, 12], "device": "cuda", "threads": 2})
    made = job(settings, workers_per_pod=4, memory="1.5Gi")
    check_operators_rules(made)
    (workers,) = made["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    assert [workers[key] for key in ("minReplicas", "replicas", "maxReplicas")] == [1, 1, 3]
    assert workers["rayStartParams"] == {"num-cpus": "8", "num-gpus": "4"}
    head, worker, _ = (rays_container(pod)["resources"]["limits"] for pod in pod_templates(made))
    assert head == {"cpu": 2, "memory": "1.5Gi"}
    assert worker == {"cpu": 9, "nvidia.com/gpu": 4, "memory": "6.0Gi"}
    assert "give --workers-per-pod" in notes(settings)
    assert "--workers-per-pod" not in notes(settings, workers_per_pod=4)


def test_a_queued_job_waits_for_kueue_with_all_its_pods_and_no_autoscaler():
    labels = ["kueue.x-k8s.io/queue-name=gpus", "example.com/team=7", "empty="]
    made = job(config(cluster={"workers": [2, 8]}), labels=labels, namespace="ml")
    check_kueues_rules(made)
    (workers,) = made["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    assert [workers[key] for key in ("minReplicas", "replicas", "maxReplicas")] == [8, 8, 8]
    assert made["metadata"]["namespace"] == "ml" and len(made["metadata"]["labels"]) == 3
    for pod in pod_templates(made):
        assert pod["metadata"]["labels"] == {"example.com/team": "7", "empty": ""}
    assert "suspend" not in job(config(), labels=labels[1:])["spec"]


@pytest.mark.parametrize(
    ("grace", "drain", "heads_grace", "heads_drain"),
    [(None, "90", 120, "90"), (30, "22", 120, "90"), (0, "0", 120, "90"), (600, "570", 600, "570")],
)
def test_the_drain_follows_the_grace_period_and_the_head_waits_for_the_save(
    grace, drain, heads_grace, heads_drain, tmp_path
):
    (file := tmp_path / "pod.yaml").write_text(yaml.dump({"terminationGracePeriodSeconds": grace}))
    head, worker, _ = pod_templates(job(config(), worker_pod=file))
    assert worker["spec"]["terminationGracePeriodSeconds"] == (120 if grace is None else grace)
    assert variables(worker) == {"RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": drain}
    assert head["spec"]["terminationGracePeriodSeconds"] == heads_grace
    assert variables(head)["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"] == heads_drain
    assert variables(head)["RAY_JOB_STOP_WAIT_TIME_S"] == heads_drain
    assert variables(pod_templates(job(config(), head_pod=file))[0]).items() >= {
        ("RAY_JOB_STOP_WAIT_TIME_S", drain)
    }


def test_the_submitter_fails_on_a_lost_head_before_kuberay_gives_up_on_retrying():
    spec = job(config())["spec"]
    probe = rays_container(spec["submitterPodTemplate"])["livenessProbe"]

    def probed(address):
        environment = {"RAY_DASHBOARD_ADDRESS": address, "PATH": "/usr/bin:/bin"}
        return subprocess.run(probe["exec"]["command"], env=environment, capture_output=True)

    with socket.create_server(("127.0.0.1", 0)) as head:
        address = f"127.0.0.1:{head.getsockname()[1]}"
        assert probed(address).returncode == probed(f"http://{address}").returncode == 0
    assert b"refused" in probed(address).stderr
    retries, to_start_a_pod = spec["submitterConfig"]["backoffLimit"], 20
    each = to_start_a_pod + probe["periodSeconds"] * probe["failureThreshold"]
    each += probe["timeoutSeconds"]
    each += spec["submitterPodTemplate"]["spec"]["terminationGracePeriodSeconds"]
    assert (retries + 1) * each + sum(10 * 2**n for n in range(retries)) < 300


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"name": "causal-lm"}, "task.name: .* did you mean 'causal_lm'"),
        ({"name": "causal_lm", "train": "/data/a"}, "task.model: this key is required"),
        ({"name": "language_model", "train": "a", "modle": {}}, "task.modle: .* 'model'"),
        ({"name": "tabular", "train": "a", "target": "y", "holdout": 3}, "task.holdout"),
        ({"name": "dssm", "train": "a", "negatives": 0}, "task.negatives"),
    ],
)
def test_a_built_in_tasks_arguments_are_checked(task, message):
    with pytest.raises(InputError, match=message):
        job(config(task=task))


def test_that_check_needs_neither_the_data_nor_the_model_nor_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    task = {"name": "causal_lm", "model": "/models/absent", "train": "/data/absent", "lora": True}
    assert "task.train is on no --volume" in notes(config(task=task))
    assert "task.train" not in notes(config(task=task), volumes=["data:/data"])


@pytest.mark.parametrize(
    ("run_dir", "volumes", "expected"),
    [
        ("s3://bucket/run", [], {}),
        ("/shared/runs/a", [], {"/shared/runs": "distsess-runs"}),
        ("/run-a", [], {"/run-a": "distsess-runs"}),
        ("/shared/runs/a", ["nfs:/shared/"], {"/shared": "nfs"}),
        ("/shared/../runs/a", ["nfs:/shared"], {"/shared": "nfs", "/runs": "distsess-runs"}),
        ("/b/run", ["nfs:/a", "nfs:/b"], {"/a": "nfs", "/b": "nfs"}),
    ],
)
def test_a_local_run_folder_is_always_on_a_claim(run_dir, volumes, expected):
    head, worker, _ = pod_templates(job(config(run_dir=run_dir), volumes=volumes))
    assert mounts(head) == mounts(worker) == expected


def test_tensorboards_folder_on_a_pods_own_disk_gets_a_note():
    settings = config(tracking={"tensorboard": "/events"})
    assert "tracking.tensorboard is on no --volume" in notes(settings)
    assert "tensorboard" not in notes(settings, volumes=["events:/events"])


@given(st.text(max_size=200) | st.text("aZ9-_. ", min_size=35, max_size=60))
def test_any_folder_gives_a_name_that_kuberay_takes(folder):
    check_operators_name_rule(job_name(f"/runs/{folder}"))


CLAIMS = dict.fromkeys(["a", "1", "a-1", "a.b", "runs", "a--b.1"], True)
CLAIMS |= dict.fromkeys(["", "A", "a-", "a..b"], False)


@given(
    st.sampled_from(list(CLAIMS)),
    st.sampled_from([":/", ":/a/", ":/b/./", ":"]),
    st.lists(st.sampled_from(["a", "b c", "d.e", ".", "..", "f:g"]), max_size=3),
)
def test_any_volume_is_refused_or_is_a_claim_and_a_folder(claim, mark, steps):
    text, folders = claim + mark + "/".join(steps), []
    for step in [*mark.split("/")[1:-1], *steps]:
        folders = {".": folders, "..": folders[:-1]}.get(step, [*folders, step])
    if CLAIMS[claim] and mark != ":" and folders and "f:g" not in steps:
        volume = Volume.parse(text)
        assert (volume.claim, volume.path.parts) == (claim, ("/", *folders))
    else:
        with pytest.raises(InputError, match=r"^--volume: expected"):
            Volume.parse(text)


def test_each_run_has_one_name_of_its_own():
    assert job_name("s3://b/My_Run").startswith("my-run-")
    assert job_name("s3://b/My_Run") == job_name("s3://b/My_Run/?region=eu-west-1")
    assert len({job_name(place) for place in ("/a/x", "/b/x", "/a/X", "/a/x_")}) == 4


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"image": "a b"}, "--image"),
        ({}, {"image": "me:hunter2@registry/image"}, "--image"),
        ({}, {"memory": "4GB"}, "--memory"),
        ({}, {"memory": "8"}, "--memory"),
        ({}, {"secrets": ["KEY=hunter2"]}, "--secret"),
        ({}, {"volumes": ["nfs"]}, "--volume"),
        ({}, {"volumes": ["nfs:/"]}, "--volume"),
        ({}, {"volumes": ["nfs:/runs/.."]}, "--volume"),
        ({}, {"volumes": ["a:/x", "b:/x/"]}, "same path"),
        ({}, {"namespace": "a.b"}, "--namespace"),
        ({}, {"namespace": ""}, "--namespace"),
        ({}, {"labels": ["team"]}, "--label: expected KEY=VALUE"),
        ({}, {"labels": ["a=1", "a=2"]}, "two values"),
        ({}, {"workers_per_pod": 0}, "--workers-per-pod"),
        ({"cluster": {"workers": 6}}, {"workers_per_pod": 4}, "divides the 6"),
        ({"checkpoint": {"restore": False}}, {}, "each retry"),
    ],
)
def test_bad_options_are_refused(changes, options, message):
    with pytest.raises(InputError, match=message) as refusal:
        job(config(**changes), **options)
    assert "hunter2" not in str(refusal.value)


def test_the_command_prints_only_yaml_opens_nothing_and_copies_no_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2hunter2")
    path = tmp_path / "config.yaml"
    path.write_text(f"# hunter2\nrun_dir: {tmp_path}/run\ntask: {{name: absent:Task, train: no}}")
    arguments = ["manifest", str(path), "cluster.workers=5", "--image", "i", "--secret", "s3"]
    result = CliRunner().invoke(app, arguments)
    made = yaml.safe_load(result.stdout)
    assert made["spec"]["rayClusterSpec"]["workerGroupSpecs"][0]["replicas"] == 5
    for template in pod_templates(made)[:2]:
        assert template["spec"]["containers"][0]["envFrom"] == [{"secretRef": {"name": "s3"}}]
    assert "claim distsess-runs" in result.stderr and "hunter2" not in result.output
    assert list(tmp_path.iterdir()) == [path]
