"""A KubeRay RayJob: a cluster that exists for one run, with one pod for each worker."""

import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import PurePosixPath
from typing import Any

import yaml

from distsess.config.keys import Config
from distsess.deploy import ray_settings
from distsess.deploy.entrypoint import entrypoint
from distsess.deploy.names import Volume, checked_image, checked_memory, checked_name, job_name
from distsess.errors import InputError
from distsess.files import is_remote

DEFAULT_CLAIM = "distsess-runs"
RETRIES = 3
_USER = 1000  # as in deploy/Dockerfile
_UNPRIVILEGED = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}

Object = dict[str, Any]


def ray_job(
    config: Config, image: str, memory: str, secrets: Sequence[str], volumes: Sequence[str]
) -> tuple[Object, list[str]]:
    """The RayJob, and notes on what it assumes of the Kubernetes cluster."""
    command = entrypoint(config)
    if not config.checkpoint.restore:
        raise InputError("checkpoint.restore: false would make each retry of the job start afresh")
    mounts, notes = [Volume.parse(text) for text in volumes], []
    if len({volume.path for volume in mounts}) < len(mounts):
        raise InputError("--volume: two claims are given the same path")
    if missing := _volume_for_run(config.run_dir, mounts):
        mounts.append(missing)
        notes.append(
            f"the pods mount the ReadWriteMany claim {missing.claim} at {missing.path} to hold "
            "run_dir; name another with --volume CLAIM:/PATH"
        )
    if config.tracking.enabled and config.tracking.uri is None:
        notes.append("for MLflow, set tracking.uri, or MLFLOW_TRACKING_URI in a --secret")
    for split in ("train", "validation", "test"):
        path = config.task.arguments.get(split) if config.task else None
        if isinstance(path, str) and not _is_shared(path, mounts):
            notes.append(f"task.{split} is on no --volume or s3://, so it must be in the image")
    names = [checked_name(name, "--secret") for name in secrets]
    pods = _Pods(checked_image(image), checked_memory(memory), names, mounts)
    job = {
        "apiVersion": "ray.io/v1",
        "kind": "RayJob",
        "metadata": {"name": job_name(config.run_dir)},
        "spec": {
            "entrypoint": command,
            # Each retry builds a new cluster and runs the same command, which resumes.
            "backoffLimit": RETRIES,
            "shutdownAfterJobFinishes": True,
            "ttlSecondsAfterFinished": 30,
            "rayClusterSpec": _cluster(config, pods),
            "submitterPodTemplate": pods.submitter(),
        },
    }
    return job, notes


def _is_shared(uri: str, mounts: Sequence[Volume]) -> bool:
    path = PurePosixPath(posixpath.normpath(uri))
    return is_remote(uri) or any(path.is_relative_to(volume.path) for volume in mounts)


def _volume_for_run(run_dir: str, mounts: Sequence[Volume]) -> Volume | None:
    """A run on a pod's own disk would be lost, so a local one is always put on a claim."""
    folder = PurePosixPath(posixpath.normpath(run_dir))
    if _is_shared(run_dir, mounts):
        return None
    return Volume(DEFAULT_CLAIM, folder.parent if folder.parent.name else folder)


@dataclass(frozen=True)
class _Pods:
    image: str
    memory: str
    secrets: Sequence[str]
    volumes: Sequence[Volume]

    def node(self, name: str, resources: Object, environment: Mapping[str, str]) -> Object:
        claims = {volume.claim: None for volume in self.volumes}
        label = {claim: f"claim-{index}" for index, claim in enumerate(claims)}
        return self._template(
            {
                "name": name,
                "resources": _guaranteed({**resources, "memory": self.memory}),
                "env": [{"name": key, "value": value} for key, value in environment.items()],
                "envFrom": [{"secretRef": {"name": secret}} for secret in self.secrets],
                "volumeMounts": [
                    {"name": label[volume.claim], "mountPath": str(volume.path)}
                    for volume in self.volumes
                ],
            },
            terminationGracePeriodSeconds=ray_settings.DRAIN_SECONDS + 30,
            volumes=[
                {"name": label[claim], "persistentVolumeClaim": {"claimName": claim}}
                for claim in claims
            ],
        )

    def submitter(self) -> Object:
        """KubeRay's default one is refused in a namespace with the restricted security profile."""
        resources = _guaranteed({"cpu": "500m", "memory": "1Gi"})
        return self._template({"name": "submitter", "resources": resources}, restartPolicy="Never")

    def _template(self, container: Object, **settings: Any) -> Object:
        container = {"name": container["name"], "image": self.image, **container}
        spec = {
            "containers": [_without_empty({**container, "securityContext": _UNPRIVILEGED})],
            "securityContext": {
                "runAsNonRoot": True,
                "runAsUser": _USER,
                "fsGroup": _USER,
                "fsGroupChangePolicy": "OnRootMismatch",
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            **settings,
        }
        return {"spec": _without_empty(spec)}


def _cluster(config: Config, pods: _Pods) -> Object:
    cluster = config.cluster
    threads = 1 if cluster.threads == "auto" else cluster.threads
    # One core more than training uses, for Ray's own processes and the background save.
    resources: Object = {"cpu": threads + config.batch.loader_workers + 1}
    if cluster.device == "cuda":
        resources["nvidia.com/gpu"] = 1
    spec: Object = {"rayVersion": version("ray"), "authOptions": {"mode": "token"}}
    if cluster.fewest < cluster.most:
        # KubeRay submits once `replicas` pods are ready, so start with the fewest and then grow.
        spec["enableInTreeAutoscaling"] = True
        spec["autoscalerOptions"] = {"securityContext": _UNPRIVILEGED}
    spec["headGroupSpec"] = {
        "rayStartParams": {"num-cpus": "0", "num-gpus": "0"},
        "template": pods.node("head", {"cpu": 2}, ray_settings.HEAD),
    }
    spec["workerGroupSpecs"] = [
        {
            "groupName": "workers",
            "replicas": cluster.fewest,
            "minReplicas": cluster.fewest,
            "maxReplicas": cluster.most,
            "rayStartParams": {
                "num-cpus": str(threads),
                "num-gpus": str(resources.get("nvidia.com/gpu", 0)),
            },
            "template": pods.node("worker", resources, ray_settings.WORKER),
        }
    ]
    return spec


def _guaranteed(resources: Object) -> Object:
    return {"requests": resources, "limits": resources}


def _without_empty(fields: Object) -> Object:
    return {key: value for key, value in fields.items() if value != []}


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _represent_text(dumper: _Dumper, text: str) -> yaml.Node:
    # Kubernetes reads `y`, `n` and `1e3` as a flag or a number, where PyYAML sees text.
    ambiguous = len(text) == 1 or text[:1].isdigit()
    style = "|" if "\n" in text else '"' if ambiguous else None
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style=style)


_Dumper.add_representer(str, _represent_text)


def as_yaml(job: Object) -> str:
    return yaml.dump(job, Dumper=_Dumper, sort_keys=False)
