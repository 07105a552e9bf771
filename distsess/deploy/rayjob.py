"""A KubeRay RayJob: a Ray cluster that exists for one run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml

from distsess.config.keys import ClusterConfig, Config
from distsess.deploy import names, storage
from distsess.deploy.entrypoint import entrypoint
from distsess.deploy.merging import Object
from distsess.deploy.pod_file import PodFile
from distsess.deploy.pods import UNPRIVILEGED, Pods
from distsess.errors import InputError
from distsess.launch.ray.relay import threads_of
from distsess.tasks.registry import check_if_built_in

RETRIES = 3
SUBMITTER_RETRIES = 3
"""With the head gone, they must run out within the 300 s after which KubeRay gives up on it and
retries nothing. Kubernetes waits 10, 20 and 40 s before them, and would wait 80 s for a fourth."""
_GPU = "nvidia.com/gpu"
_KUEUE, _QUEUE = "kueue.x-k8s.io/", "kueue.x-k8s.io/queue-name"


@dataclass(frozen=True)
class Pool:
    """Where the job runs: the options of `manifest`, as they were given."""

    image: str
    memory: str = "8Gi"
    secrets: Sequence[str] = ()
    volumes: Sequence[str] = ()
    namespace: str | None = None
    labels: Sequence[str] = ()
    workers_per_pod: int = 1
    head_pod: Path | None = None
    worker_pod: Path | None = None


def ray_job(config: Config, pool: Pool) -> tuple[Object, list[str]]:
    """The RayJob, and notes on what it assumes of the Kubernetes cluster."""
    name = names.job_name(config.run_dir)
    command = entrypoint(config, f"python -P -m distsess.deploy.supervisor {name}")
    _check(config, pool.workers_per_pod)
    metadata: Object = {"name": name}
    if pool.namespace is not None:
        metadata["namespace"] = names.checked_namespace(pool.namespace)
    if labels := names.parse_labels(pool.labels):
        metadata["labels"] = labels
    pods = Pods(
        names.checked_image(pool.image),
        [names.checked_name(secret, "--secret") for secret in pool.secrets],
        _volumes(pool.volumes),
        # Kueue admits the job as a whole, and must not take its pods for workloads of their own.
        {key: value for key, value in labels.items() if not key.startswith(_KUEUE)},
    )
    head, worker, notes = _nodes(config, pool, pods)
    queued = _QUEUE in labels
    spec = {
        **({"suspend": True} if queued else {}),
        "jobId": name,
        "entrypoint": command,
        # Each retry builds a new cluster and runs the same command, which resumes.
        "backoffLimit": RETRIES,
        "shutdownAfterJobFinishes": True,
        "ttlSecondsAfterFinished": 30,
        "rayClusterSpec": _cluster(config.cluster, pool.workers_per_pod, queued, head, worker),
        "submitterConfig": {"backoffLimit": SUBMITTER_RETRIES},
        "submitterPodTemplate": pods.submitter(head),
    }
    job = {"apiVersion": "ray.io/v1", "kind": "RayJob", "metadata": metadata, "spec": spec}
    return job, notes + _notes(config, pool, queued, head, worker)


def _check(config: Config, per_pod: int) -> None:
    if not config.checkpoint.restore:
        raise InputError("checkpoint.restore: false would make each retry of the job start afresh")
    if per_pod < 1 or config.cluster.most % per_pod:
        raise InputError(
            f"--workers-per-pod: expected a number that divides the {config.cluster.most} of "
            f"cluster.workers, so that no pod has idle room (got {per_pod})"
        )
    if config.task:
        check_if_built_in(config.task)


def _volumes(texts: Sequence[str]) -> list[names.Volume]:
    volumes = [names.Volume.parse(text) for text in texts]
    if len({volume.path for volume in volumes}) < len(volumes):
        raise InputError("--volume: two claims are given the same path")
    return volumes


def _nodes(config: Config, pool: Pool, pods: Pods) -> tuple[Object, Object, list[str]]:
    """The templates of the head and of a worker pod, and notes on them."""
    per_pod, notes = pool.workers_per_pod, []
    head_file = PodFile.read(pool.head_pod, "--head-pod")
    worker_file = PodFile.read(pool.worker_pod, "--worker-pod")
    # One core more than training uses, for Ray's own processes and the background save.
    cores = per_pod * (threads_of(config.cluster) + config.batch.loader_workers) + 1
    gpus = {_GPU: per_pod} if config.cluster.device == "cuda" else {}
    for_head = {"cpu": 2, "memory": names.checked_memory(pool.memory)}
    for_workers = {"cpu": cores, **gpus, "memory": names.checked_memory(pool.memory, per_pod)}

    def build(pods: Pods) -> tuple[Object, Object]:
        return pods.head(for_head, head_file, worker_file), pods.worker(for_workers, worker_file)

    head, worker = build(pods)
    if claim := storage.claim_for_run(config.run_dir, head, worker):
        head, worker = build(replace(pods, volumes=[*pods.volumes, claim]))
        notes.append(
            f"the pods mount the ReadWriteMany claim {claim.claim} at {claim.path} to hold "
            "run_dir; name another with --volume CLAIM:/PATH"
        )
    with head_file.named_in_errors():
        storage.check_mounts(head, config.run_dir)
    with worker_file.named_in_errors():
        storage.check_mounts(worker, config.run_dir)
        _refuse_idle_gpus(worker, gpus.get(_GPU, 0))
    return head, worker, list(dict.fromkeys(notes + head_file.notes + worker_file.notes))


def _refuse_idle_gpus(worker: Object, used: int) -> None:
    resources = worker["spec"]["containers"][0].get("resources", {})
    held = names.quantity((resources.get("requests", {}) | resources.get("limits", {})).get(_GPU))
    if held and held != used:
        raise InputError(
            f"the pod has {held} of {_GPU}, and its workers would use {used}. Give "
            f"cluster.device=cuda and --workers-per-pod {held}"
        )


def _cluster(
    cluster: ClusterConfig, per_pod: int, queued: bool, head: Object, worker: Object
) -> Object:
    most = cluster.most // per_pod
    # Kueue reserves a fixed number of pods, and refuses a job that has an autoscaler.
    fewest = most if queued else math.ceil(cluster.fewest / per_pod)
    spec: Object = {"rayVersion": version("ray"), "authOptions": {"mode": "token"}}
    if fewest < most:
        # KubeRay submits once `replicas` pods are ready, so start with the fewest and then grow.
        spec["enableInTreeAutoscaling"] = True
        spec["autoscalerOptions"] = {"securityContext": UNPRIVILEGED}
    spec["headGroupSpec"] = {"rayStartParams": {"num-cpus": "0", "num-gpus": "0"}, "template": head}
    spec["workerGroupSpecs"] = [
        {
            "groupName": "workers",
            "replicas": fewest,
            "minReplicas": fewest,
            "maxReplicas": most,
            "rayStartParams": {
                "num-cpus": str(per_pod * threads_of(cluster)),
                "num-gpus": str(per_pod if cluster.device == "cuda" else 0),
            },
            "template": worker,
        }
    ]
    return spec


def _notes(config: Config, pool: Pool, queued: bool, head: Object, worker: Object) -> list[str]:
    cluster, notes = config.cluster, []
    if config.tracking.enabled and config.tracking.uri is None:
        notes.append("for MLflow, set tracking.uri, or MLFLOW_TRACKING_URI in a --secret")
    for split in ("train", "validation", "test"):
        path = config.task.arguments.get(split) if config.task else None
        if isinstance(path, str) and not storage.is_in_reach(path, [head, worker]):
            notes.append(f"task.{split} is on no --volume or s3://, so it must be in the image")
    if (events := config.tracking.tensorboard) and not storage.is_in_reach(events, [head, worker]):
        notes.append("tracking.tensorboard is on no --volume or s3://, so it ends with the pods")
    if cluster.device == "cuda" and cluster.most > 1 and pool.workers_per_pod == 1:
        notes.append(
            "NCCL joins GPUs of different pods by the network, even on one machine. If your "
            "nodes have several, give --workers-per-pod"
        )
    if queued and cluster.fewest < cluster.most:
        notes.append(
            f"under Kueue the job starts once all {cluster.most} workers fit, and then goes on "
            f"with as few as {cluster.fewest}"
        )
    for key in ("imagePullSecrets", "serviceAccountName"):
        if key in worker["spec"] and key not in head["spec"]:
            notes.append(f"only the workers have {key}; the head takes its own from --head-pod")
    return notes


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _represent_text(dumper: _Dumper, text: str) -> yaml.Node:
    # Kubernetes reads `y`, `n` and `1e3` as a flag or a number, where PyYAML sees text.
    ambiguous = len(text) == 1 or text.lstrip("+-.")[:1].isdigit()
    style = "|" if "\n" in text else '"' if ambiguous else None
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style=style)


_Dumper.add_representer(str, _represent_text)


def as_yaml(job: Object) -> str:
    return yaml.dump(job, Dumper=_Dumper, sort_keys=False)
