import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from distsess.cli.app import app
from distsess.deploy.names import Volume, job_name
from distsess.errors import InputError
from tests.deploy.jobs import (
    check_operators_name_rule,
    check_operators_rules,
    config,
    job,
    pod_templates,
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


def test_a_pod_outlives_its_drain_which_outlasts_rays_notice():
    worker = pod_templates(job(config()))[1]["spec"]
    variables = {entry["name"]: entry["value"] for entry in worker["containers"][0]["env"]}
    drain = int(variables["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
    assert worker["terminationGracePeriodSeconds"] > drain > 30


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
