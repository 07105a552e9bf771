"""Whether a path in a job's pods is on storage that they share and that outlives them."""

import posixpath
from collections.abc import Sequence
from pathlib import PurePosixPath

from distsess.deploy.merging import Object
from distsess.deploy.names import Volume
from distsess.errors import InputError
from distsess.files import is_remote

DEFAULT_CLAIM = "distsess-runs"
_PODS_OWN = {"emptyDir", "ephemeral", "configMap", "secret", "projected", "downwardAPI", "image"}


def is_in_reach(uri: str, pods: Sequence[Object]) -> bool:
    return is_remote(uri) or all(_mounted_at(uri, pod) for pod in pods)


def claim_for_run(run_dir: str, head: Object, worker: Object) -> Volume | None:
    """A run on a pod's own disk would be lost, so one on no volume is put on a claim."""
    if is_remote(run_dir) or _mounted_at(run_dir, head) or _mounted_at(run_dir, worker):
        return None
    folder = PurePosixPath(posixpath.normpath(run_dir))
    return Volume(DEFAULT_CLAIM, folder.parent if folder.parent.name else folder)


def check_mounts(pod: Object, run_dir: str) -> None:
    volumes = {volume["name"]: volume for volume in pod["spec"].get("volumes", [])}
    paths = set()
    for mount in pod["spec"]["containers"][0].get("volumeMounts", []):
        if (path := PurePosixPath(mount["mountPath"])) in paths:
            raise InputError(f"two volumes are mounted at {path}")
        paths.add(path)
        if mount.get("name") not in volumes:
            raise InputError(f"the mount at {mount['mountPath']} names none of spec.volumes")
    if is_remote(run_dir):
        return
    remedy = "Mount the same lasting volume in --head-pod and --worker-pod, or use --volume"
    if not (mount := _mounted_at(run_dir, pod)):
        raise InputError(f"run_dir is on a volume that this pod lacks. {remedy}")
    sources = volumes[mount["name"]].keys() - {"name"}
    if sources <= _PODS_OWN:  # one with no source is an emptyDir
        raise InputError(f"run_dir is on a volume that ends with its pod. {remedy}")
    if mount.get("readOnly"):
        raise InputError("run_dir is on a volume that is mounted readOnly")


def _mounted_at(uri: str, pod: Object) -> Object | None:
    """The innermost mount that holds this path."""
    path = PurePosixPath(posixpath.normpath(uri))
    mounts: list[Object] = pod["spec"]["containers"][0].get("volumeMounts", [])
    around = [mount for mount in mounts if path.is_relative_to(mount["mountPath"])]
    return max(around, key=lambda mount: len(PurePosixPath(mount["mountPath"]).parts), default=None)
