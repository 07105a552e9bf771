"""A user's `--head-pod` or `--worker-pod`: from the file as it was saved to a merged template."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from distsess.config.text import MAX_BYTES, parse_kubernetes_yaml
from distsess.deploy.merging import Object, patched
from distsess.deploy.names import quantity
from distsess.deploy.pod_fields import FIELDS, unknown_fields
from distsess.deploy.variables import is_secret_setting
from distsess.errors import InputError, shortened

_WORKLOADS = ("DaemonSet", "Deployment", "Job", "ReplicaSet", "StatefulSet")
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


@dataclass
class PodFile:
    source: str
    template: Object = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, path: Path | None, option: str) -> Self:
        """With no path, one that changes nothing."""
        if path is None:
            return cls(option)
        file = cls(f"{option} {path}")
        documents = _documents(path, file.source)
        with file.named_in_errors():
            file._take(_template_in(documents))
        return file

    @property
    def grace_seconds(self) -> int | None:
        seconds: int | None = self.template.get("spec", {}).get("terminationGracePeriodSeconds")
        return seconds

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.source}: {error}") from None

    def over(self, base: Object) -> Object:
        """`base` has one container, Ray's, which KubeRay needs to stay the first."""
        (ours,) = base["spec"]["containers"]
        with self.named_in_errors():
            theirs = self._rays_container(ours)
            pod: Object = patched(base, self.template)
            containers = pod.get("spec", {}).get("containers", [])
            containers.sort(key=lambda container: container["name"] != ours["name"])
            if not containers or containers[0]["name"] != ours["name"]:
                raise InputError(f"removes the container {ours['name']!r}, which runs Ray")
            for container in containers + pod["spec"].get("initContainers", []):
                if "image" not in container:
                    raise InputError(f"the container {shortened(container['name'])!r} has no image")
                _refuse_secrets(container.get("env", []))
            _follow_resources(containers[0].get("resources", {}), theirs.get("resources") or {})
        if theirs.get("command") or theirs.get("args"):
            self._note("KubeRay runs the container's command before `ray start`, so it must end")
        return pod

    def _take(self, template: Any) -> None:
        for place in unknown_fields(template):
            self._note(f"{place} is not a field that distsess knows, and is passed on as it is")
        metadata, spec = template.get("metadata") or {}, template.get("spec") or {}
        if metadata.get("uid") and spec.pop("nodeName", None):
            self._note("left out nodeName, which only says where the saved pod ran")
        (metadata.get("annotations") or {}).pop(_LAST_APPLIED, None)
        kept = {name: metadata[name] for name in ("labels", "annotations") if metadata.get(name)}
        self.template = template | {"metadata": kept, "spec": spec}

    def _rays_container(self, ours: Object) -> Object:
        """The file's part for it, which is given its name."""
        name = ours["name"]
        containers: list[Object] = self.template.get("spec", {}).get("containers") or []
        named = [container for container in containers if container.get("name") == name]
        if len(named) > 1:
            raise InputError(f"two containers are named {name!r}")
        if named or not containers:
            return named[0] if named else {}
        remedy = f"Name the one for Ray {name!r}, or add `- name: {name}` to keep a sidecar apart"
        if len(containers) > 1:
            raise InputError(f"none of the containers is Ray's. {remedy}")
        if containers[0].get("image") not in (None, ours["image"]):
            raise InputError(f"the only container has another image than --image. {remedy}")
        containers[0]["name"] = name
        return containers[0]

    def _note(self, text: str) -> None:
        self.notes.append(f"{self.source}: {text}")


def _documents(path: Path, source: str) -> list[Any]:
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{source}: {error.strerror}") from None
    if b"\t" in text or b"\\" in text:  # PyYAML reads JSON, but for tabs and escaped surrogates
        with suppress(ValueError, RecursionError):
            text = json.dumps(json.loads(text), ensure_ascii=False).encode()
    return parse_kubernetes_yaml(text, source)


def _template_in(documents: list[Any]) -> Any:
    if len(documents) != 1:
        raise InputError(f"holds {len(documents)} documents; expected one pod template")
    (document,) = documents
    if not isinstance(document, dict):
        return document
    kind, spec = document.get("kind"), document.get("spec")
    if kind == "List" and isinstance(document.get("items"), list):
        return _template_in(document["items"])
    if kind not in (None, "Pod", "PodTemplate", *_WORKLOADS):
        raise InputError(f"holds a {shortened(str(kind))}; expected a Pod or a pod template")
    if kind != "Pod" and isinstance(spec, dict) and "template" in spec:
        return spec["template"]
    if "template" in document:
        return document["template"]
    if "spec" not in document and document.keys() & set(FIELDS["PodSpec"]):
        return {"spec": document}
    return {k: v for k, v in document.items() if k not in ("apiVersion", "kind", "status")}


def _refuse_secrets(variables: list[Object]) -> None:
    for variable in variables:
        # `$(NAME)` is Kubernetes' spelling of a reference.
        value = re.sub(r"\$\([\w.-]+\)", "${NAME}", variable.get("value", ""))
        if is_secret_setting(variable["name"], value):
            raise InputError(
                f"the variable {shortened(variable['name'])} holds a secret, and a RayJob is shown "
                "to everyone who can list them. Put it in a --secret, or give it by valueFrom"
            )


def _follow_resources(resources: Object, given: Object) -> None:
    """Ours set both request and limit. Where the file sets one and so crosses the other, it wins.

    Kubernetes would refuse the pod, and only the operator's log would say so.
    """
    requests, limits = resources.get("requests", {}), resources.get("limits", {})
    for name in sorted(requests.keys() & limits.keys()):
        request, limit = quantity(requests[name]) or 0, quantity(limits[name]) or 0
        if request > limit or ("/" in name and request != limit):  # devices are never shared
            if name not in (given.get("limits") or {}):
                limits[name] = requests[name]
            elif name not in (given.get("requests") or {}):
                requests[name] = limits[name]
            else:
                raise InputError(f"the request for {name} does not fit its limit")
