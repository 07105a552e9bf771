"""What the deployment tests share: a small job, and what KubeRay and the kubelet do to one."""

import re

import yaml

from distsess.config.keys import Config
from distsess.deploy.rayjob import Pool, as_yaml, ray_job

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


POD_FILES = {
    "pool": """
metadata:
  labels: {team: b, pool: spot}
  annotations: {since: 2026-01-01}
spec:
  serviceAccountName: trainer
  imagePullSecrets: [{name: registry}]
  nodeSelector: {pool: spot}
  tolerations: [{key: spot, operator: Exists}]
  securityContext: {runAsUser: 1234}
  containers:
    - name: worker
      env:
        - {name: NCCL_DEBUG, value: INFO}
        - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "45"}
        - {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
      envFrom: [{configMapRef: {name: settings}}]
      ports: [{containerPort: 8080, name: metrics}]
      resources: {limits: {memory: 64Gi, example.com/nic: 1}}
      volumeMounts: [{mountPath: /data, readOnly: true}, {name: keys, mountPath: /keys}]
  volumes:
    - {name: keys, secret: {secretName: keys, defaultMode: 0400}}
    - {name: claim-0, persistentVolumeClaim: {readOnly: true}}
""",
    "sidecars": """
spec:
  initContainers: [{name: fetch, image: tools, command: [fetch, "-1e3", "y"]}]
  containers:
    - {name: logs, image: shipper, args: [--all]}
    - {name: worker, image: other:2, securityContext: {capabilities: {add: [IPC_LOCK]}}}
""",
    "removals": """
metadata: {labels: {kind: null}}
spec:
  securityContext: {runAsUser: null, fsGroup: null}
  containers:
    - name: worker
      env: [{$patch: replace}, {name: ONLY, value: this}]
      resources: {limits: {$patch: replace, memory: 9Gi}}
      volumeMounts: [{mountPath: /old, $patch: delete}]
  volumes: [{name: claim-1, $patch: delete}]
""",
}


def config(**changes):
    return Config(run_dir="s3://bucket/runs/one", task={"name": "mine:Line"}).updated(changes)


def printed_job(settings, image="distsess:1", **options):
    return as_yaml(ray_job(settings, Pool(image, **options))[0])


def notes(settings, **options):
    return "\n".join(ray_job(settings, Pool("distsess:1", **options))[1])


def job(settings, **options):
    return yaml.safe_load(printed_job(settings, **options))


def pod_templates(ray_job):
    cluster = ray_job["spec"]["rayClusterSpec"]
    groups = [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]
    return [*(group["template"] for group in groups), ray_job["spec"]["submitterPodTemplate"]]


def rays_container(template):
    return template["spec"]["containers"][0]


def variables(template):
    return {entry["name"]: entry.get("value") for entry in rays_container(template)["env"]}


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


def operators_script(ray_job, dashboard):
    """The whole of the submitter's command. KubeRay then reads the job's status, not the pod's."""
    at, name = f"--address {dashboard}", ray_job["spec"]["jobId"]
    submit = submitter_script(ray_job, f"ray job submit {at} --no-wait --submission-id {name}", {})
    return f"{submit} ray job logs {at} --follow {name}"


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
    assert spec["shutdownAfterJobFinishes"] or not spec.get("suspend")


def check_kueues_rules(ray_job):
    """What Kueue's webhook checks of a RayJob that has a queue."""
    spec = ray_job["spec"]
    assert spec["suspend"] and spec["shutdownAfterJobFinishes"] and "clusterSelector" not in spec
    assert not spec["rayClusterSpec"].get("enableInTreeAutoscaling")
    groups = [group["groupName"] for group in spec["rayClusterSpec"]["workerGroupSpecs"]]
    assert "head" not in groups and len(groups) <= 7
