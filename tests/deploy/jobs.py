"""What the deployment tests share: a small job, and what KubeRay and the kubelet do to one."""

import re

import yaml

from distsess.config.keys import Config
from distsess.deploy.rayjob import as_yaml, ray_job

AWKWARD_TEXT = [
    'it\'s "quoted"; touch made-by-text `id` $(id) $(RAY_AUTH_TOKEN) $$ ${HOME} \\ \\$ !!',
    "two\nlines\n---\nkind: Pod\n",
    *[
        "1e-3",
        "010",
        "no",
        "null",
        "~",
        "",
        " x ",
        "- a",
        "a: b",
        "a:",
        "#c",
        "*d",
        "é日本😀\x85\0",
    ],
]


def config(**changes):
    return Config(run_dir="s3://bucket/runs/one", task={"name": "mine:Line"}).updated(changes)


def printed_job(settings, image="distsess:1", memory="8Gi", secrets=(), volumes=()):
    return as_yaml(ray_job(settings, image, memory, secrets, volumes)[0])


def job(settings, **options):
    return yaml.safe_load(printed_job(settings, **options))


def pod_templates(ray_job):
    cluster = ray_job["spec"]["rayClusterSpec"]
    groups = [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]
    return [*(group["template"] for group in groups), ray_job["spec"]["submitterPodTemplate"]]


def as_the_kubelet_expands(argument, environment):
    """`$(NAME)` becomes a variable's value and `$$` becomes `$`, whatever quotes are around."""
    return re.sub(
        r"\$\$|\$\((\w+)\)",
        lambda match: environment.get(match[1], match[0]) if match[1] else "$",
        argument,
    )


def submitter_script(ray_job, submit, environment):
    """KubeRay pastes the entrypoint, unquoted, after `ray job submit ... --` in a bash script."""
    return as_the_kubelet_expands(
        f"{submit} -- {ray_job['spec']['entrypoint'].strip()} ;", environment
    )


def check_operators_name_rule(name):
    assert len(name) <= 47 and re.fullmatch(r"[a-z]([-a-z0-9]*[a-z0-9])?", name)


def check_operators_rules(ray_job):
    """What KubeRay checks only after the API server has accepted the object."""
    spec = ray_job["spec"]
    cluster = spec["rayClusterSpec"]
    check_operators_name_rule(ray_job["metadata"]["name"])
    assert spec.get("submissionMode", "K8sJobMode") == "K8sJobMode"
    assert spec["shutdownAfterJobFinishes"] or not spec.get("ttlSecondsAfterFinished")
    assert spec["submitterPodTemplate"]["spec"]["restartPolicy"] == "Never"
    assert cluster["authOptions"] == {"mode": "token"}
    assert tuple(map(int, cluster["rayVersion"].split(".")[:2])) >= (2, 53)
    for group in cluster["workerGroupSpecs"]:
        assert 0 <= group["minReplicas"] <= group["replicas"] <= group["maxReplicas"]
