"""The pod templates of a RayJob: the head, a worker pod and the submitter."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from distsess.deploy import ray_settings
from distsess.deploy.merging import Object
from distsess.deploy.names import Volume
from distsess.deploy.pod_file import PodFile

UNPRIVILEGED = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
_USER = 1000  # as in deploy/Dockerfile
_STAY = {
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
    "karpenter.sh/do-not-disrupt": "true",
}
"""A node autoscaler would otherwise move a small pod just to free its node."""
_AS_THE_HEAD = (
    *("nodeSelector", "tolerations", "priorityClassName"),
    *("imagePullSecrets", "serviceAccountName", "securityContext"),
)
_HEAD_ANSWERS = {
    "exec": {
        "command": ["bash", "-c", 'at=${RAY_DASHBOARD_ADDRESS#*//}; : <"/dev/tcp/${at/://}"'],
    },
    "periodSeconds": 5,
    "timeoutSeconds": 4,
    "failureThreshold": 4,
}
"""The submitter's failure is what brings a new cluster, and it would wait on a silent head."""


@dataclass(frozen=True)
class Pods:
    image: str
    secrets: Sequence[str]
    volumes: Sequence[Volume]
    labels: Mapping[str, str]

    def worker(self, resources: Object, file: PodFile) -> Object:
        grace = ray_settings.GRACE_SECONDS if file.grace_seconds is None else file.grace_seconds
        return self._node("worker", resources, ray_settings.for_worker(grace), grace, {}, file)

    def head(self, resources: Object, file: PodFile, workers: PodFile) -> Object:
        """Unless told otherwise it outlasts the workers, who can commit only while it lives."""
        grace = file.grace_seconds
        if grace is None:
            grace = max(ray_settings.GRACE_SECONDS, workers.grace_seconds or 0)
        return self._node("head", resources, ray_settings.for_head(grace), grace, _STAY, file)

    def submitter(self, head: Object) -> Object:
        """It runs where the head may, and as the head does."""
        ray, spec = head["spec"]["containers"][0], head["spec"]
        container = {
            "name": "submitter",
            **_only(ray, "image", "imagePullPolicy"),
            "resources": _guaranteed({"cpu": "500m", "memory": "1Gi"}),
            "livenessProbe": _HEAD_ANSWERS,
            "securityContext": UNPRIVILEGED,
        }
        affinity = spec.get("affinity")
        nodes = _only(affinity, "nodeAffinity") if isinstance(affinity, dict) else {}
        own = {
            "containers": [container],
            **_only(spec, *_AS_THE_HEAD),
            "affinity": nodes,
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 1,
        }
        return _without_empty({"metadata": head.get("metadata", {}), "spec": _without_empty(own)})

    def _node(
        self,
        name: str,
        resources: Object,
        environment: Mapping[str, str],
        grace_seconds: int,
        annotations: Mapping[str, str],
        file: PodFile,
    ) -> Object:
        claims = dict.fromkeys(volume.claim for volume in self.volumes)
        label = {claim: f"claim-{index}" for index, claim in enumerate(claims)}
        container = {
            "name": name,
            "image": self.image,
            "resources": _guaranteed(resources),
            "env": [{"name": key, "value": value} for key, value in environment.items()],
            "volumeMounts": [
                {"name": label[volume.claim], "mountPath": str(volume.path)}
                for volume in self.volumes
            ],
            "securityContext": UNPRIVILEGED,
        }
        spec = {
            "containers": [_without_empty(container)],
            "securityContext": {
                "runAsNonRoot": True,
                "runAsUser": _USER,
                "fsGroup": _USER,
                "fsGroupChangePolicy": "OnRootMismatch",
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            "terminationGracePeriodSeconds": grace_seconds,
            "volumes": [
                {"name": label[claim], "persistentVolumeClaim": {"claimName": claim}}
                for claim in claims
            ],
        }
        metadata = _without_empty({"labels": dict(self.labels), "annotations": dict(annotations)})
        pod = file.over({"metadata": metadata, "spec": _without_empty(spec)})
        # After the merge, since a file's own envFrom would take the place of this list.
        ray = pod["spec"]["containers"][0]
        secrets = [{"secretRef": {"name": secret}} for secret in self.secrets]
        if sources := secrets + ray.get("envFrom", []):
            ray["envFrom"] = sources
        pod["spec"].setdefault("terminationGracePeriodSeconds", grace_seconds)
        return _without_empty(pod)


def _guaranteed(resources: Object) -> Object:
    return {"requests": dict(resources), "limits": dict(resources)}


def _only(fields: Object, *names: str) -> Object:
    return {name: fields[name] for name in names if name in fields}


def _without_empty(fields: Mapping[str, Any]) -> Object:
    return {key: value for key, value in fields.items() if value not in ([], {})}
