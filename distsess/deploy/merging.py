"""Kubernetes' strategic merge, for pod templates."""

from typing import Any

from distsess.errors import InputError, shortened

Object = dict[str, Any]

MERGE_KEYS = {
    "containers": "name",
    "env": "name",
    "hostAliases": "ip",
    "imagePullSecrets": "name",
    "initContainers": "name",
    "ports": "containerPort",
    "resourceClaims": "name",
    "schedulingGates": "name",
    "topologySpreadConstraints": "topologyKey",
    "volumeDevices": "devicePath",
    "volumeMounts": "mountPath",
    "volumes": "name",
}
"""The field by which the items of each list are matched. Any other list is replaced whole."""


def patched(base: Any, patch: Any, at: str = "") -> Any:
    """`null` removes a field, and `$patch: delete` or `replace` acts on what holds it."""
    if isinstance(patch, dict):
        return _patched_fields(base if isinstance(base, dict) else {}, patch, at)
    if isinstance(patch, list) and (key := MERGE_KEYS.get(at.rpartition(".")[2])):
        return _patched_items(base or [], patch, key, at)
    return patch


def _patched_fields(base: Object, patch: Object, at: str) -> Object:
    result = {} if patch.get("$patch") else dict(base)
    for name, value in patch.items():
        place = f"{at}.{shortened(str(name))}".removeprefix(".")
        if name == "$patch" and value == "delete":
            return {}
        if name == "$patch" and value == "replace":
            continue
        if str(name).startswith("$"):
            raise InputError(f"{place}: only `$patch: delete` and `$patch: replace` are understood")
        if value is None:
            result.pop(name, None)
        else:
            result[name] = patched(result.get(name), value, place)
    return result


def _patched_items(base: list[Object], patch: list[Any], key: str, at: str) -> list[Object]:
    """The patch's items keep their order and come last, since `$(NAME)` looks only backwards."""
    whole = {"$patch": "replace"}
    untouched, items = [] if whole in patch else list(base), []
    for index, item in enumerate(patch):
        if item == whole:
            continue
        if not isinstance(item, dict) or not isinstance(item.get(key), str | int):
            raise InputError(f"{at}[{index}]: expected a mapping with the field {key}")
        same = next((old for old in untouched if old[key] == item[key]), None)
        untouched = [old for old in untouched if old is not same]
        if item.get("$patch") != "delete":
            items.append(patched(same, item, f"{at}[{index}]"))
    return untouched + items
