"""Checks the parts of a pod template that `manifest` reads. `kubectl apply` checks the rest."""

import difflib
from collections.abc import Iterator
from typing import Any

from distsess.deploy.merging import MERGE_KEYS, Object
from distsess.deploy.names import quantity
from distsess.errors import InputError, shortened

_NAMES = {
    "PodTemplateSpec": "metadata spec",
    "ObjectMeta": """annotations creationTimestamp deletionGracePeriodSeconds deletionTimestamp
        finalizers generateName generation labels managedFields name namespace ownerReferences
        resourceVersion selfLink uid""",
    "PodSpec": """activeDeadlineSeconds affinity automountServiceAccountToken containers dnsConfig
        dnsPolicy enableServiceLinks ephemeralContainers hostAliases hostIPC hostNetwork hostPID
        hostUsers hostname hostnameOverride imagePullSecrets initContainers nodeName nodeSelector os
        overhead preemptionPolicy priority priorityClassName readinessGates resourceClaims resources
        restartPolicy runtimeClassName schedulerName schedulingGates securityContext serviceAccount
        serviceAccountName setHostnameAsFQDN shareProcessNamespace subdomain
        terminationGracePeriodSeconds tolerations topologySpreadConstraints volumes""",
    "Container": """args command env envFrom image imagePullPolicy lifecycle livenessProbe name
        ports readinessProbe resizePolicy resources restartPolicy restartPolicyRules securityContext
        startupProbe stdin stdinOnce terminationMessagePath terminationMessagePolicy tty
        volumeDevices volumeMounts workingDir""",
    "ResourceRequirements": "claims limits requests",
    "EnvVar": "name value valueFrom",
    "Toleration": "effect key operator tolerationSeconds value",
    "VolumeMount": """mountPath mountPropagation name readOnly recursiveReadOnly subPath
        subPathExpr""",
}
FIELDS = {kind: names.split() for kind, names in _NAMES.items()}
"""Of each kind of object, under its name in Kubernetes' API."""
_KINDS = {
    "metadata": "ObjectMeta",
    "spec": "PodSpec",
    "containers": "Container",
    "initContainers": "Container",
    "resources": "ResourceRequirements",
    "env": "EnvVar",
    "tolerations": "Toleration",
    "volumeMounts": "VolumeMount",
}
_HOMES = {"PodSpec": "spec", "Container": "a container", "ObjectMeta": "metadata"}
_LISTS = {*MERGE_KEYS, "envFrom", "tolerations"}
_TEXTS = {"name", "value", "image", "mountPath"}
_MAPS_OF_TEXTS = {"labels", "annotations", "nodeSelector"}


def unknown_fields(fields: Any, kind: str = "PodTemplateSpec", at: str = "") -> Iterator[str]:
    """Those that a newer Kubernetes may have. What is plainly a mistake raises."""
    for name, value in _mapping(fields, at).items():
        place = f"{at}.{shortened(name)}".removeprefix(".")
        if name.startswith("$") or (value is None and name in FIELDS[kind]):
            continue
        if name not in FIELDS[kind]:
            _refuse_if_mistaken(name, kind, place)
            yield place
            continue
        _check_value(name, value, place)
        if name in _KINDS and name in _LISTS:
            for index, item in enumerate(value):
                yield from unknown_fields(item, _KINDS[name], f"{place}[{index}]")
        elif name in _KINDS:
            yield from unknown_fields(value, _KINDS[name], place)


def _refuse_if_mistaken(name: str, kind: str, place: str) -> None:
    for other, home in _HOMES.items():
        if name in FIELDS[other]:
            raise InputError(f"{place}: this field belongs in {home}")
    known = {field.lower(): field for field in FIELDS[kind]}
    if nearest := difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.8):
        raise InputError(f"{place}: unknown field; did you mean {known[nearest[0]]!r}?")
    if kind == "PodTemplateSpec":
        raise InputError(f"{place}: unknown field; a pod template has metadata and spec")


def _check_value(name: str, value: Any, place: str) -> None:
    if name in _LISTS and not isinstance(value, list):
        raise InputError(f"{place}: expected a list, with a '-' before each item")
    if name in _TEXTS and not isinstance(value, str):
        raise InputError(f"{place}: expected text; put a number, true or false in quotes")
    if name == "terminationGracePeriodSeconds" and (type(value) is not int or value < 0):
        raise InputError(f"{place}: expected a whole number of seconds")
    if name in _MAPS_OF_TEXTS or name in ("limits", "requests"):
        for key, item in _mapping(value, place).items():
            if item is None or key == "$patch":
                continue
            if name in _MAPS_OF_TEXTS:
                _check_value("value", item, f"{place}.{shortened(key)}")
            elif quantity(item) is None:
                raise InputError(
                    f"{place}.{shortened(key)}: expected an amount such as 2, 500m or 8Gi"
                )


def _mapping(value: Any, place: str) -> Object:
    if not isinstance(value, dict) or not all(isinstance(key, str) for key in value):
        raise InputError(f"{place or 'the template'}: expected a mapping of names to values")
    return value
