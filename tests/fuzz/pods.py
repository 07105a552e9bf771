"""`distsess manifest` with a pod template for the head, the workers or both."""

import io
from contextlib import redirect_stderr, redirect_stdout

import yaml

from distsess.cli.manifest import manifest
from distsess.deploy.pod_fields import FIELDS
from distsess.errors import InputError
from tests.deploy.jobs import POD_FILES, pod_templates, rays_container
from tests.fuzz.trial import ROOT

HEAD, BOTH, ON_A_VOLUME = 1, 2, 4
_WORDS = """$patch delete replace head worker kind template items List Pod Deployment status
    nvidia.com/gpu cpu memory 500m 8Gi 1e3 /runs emptyDir containerPort HF_TOKEN $(A) 0o17 .nan
    !!binary !!set !!omap !!float !!timestamp "\\U "\\ud800" &a *a <<: ---"""
_SAVED_POD = b"""{"kind": "List", "items": [{"kind": "Pod", "status": {},
\t"metadata": {"uid": "1", "annotations": {"a": "\\u00e9"}},
\t"spec": {"nodeName": "n", "affinity": {"nodeAffinity": {}},
	"containers": [{"name": "main"}]}}]}"""
_MOUNTS = b"""kind: Job
spec:
  template:
    spec:
      volumes: [&runs {name: runs, nfs: {server: files, path: /}}]
      containers: [{volumeMounts: [{name: runs, mountPath: /runs/}], env: [{name: A, value: b}]}]
"""


class Pods:
    is_tree = True
    words = tuple(
        word.encode()
        for word in [*_WORDS.split(), *(n for names in FIELDS.values() for n in names)]
    )

    def __init__(self, scratch):
        self._config, self._path = scratch / "config.yaml", scratch / "pod.yaml"
        self._config.write_text("run_dir: s3://bucket/run\ntask: mine:Line\n")

    def seeds(self):
        examples = ROOT / "deploy/kubernetes/spot-gpu"
        return [
            *(b"\0" + text.encode() for text in POD_FILES.values()),
            b"\0" + (examples / "worker-pod.yaml").read_bytes(),
            bytes([HEAD]) + (examples / "head-pod.yaml").read_bytes(),
            bytes([BOTH]) + _SAVED_POD,
            bytes([BOTH | ON_A_VOLUME]) + _MOUNTS,
        ]

    def check(self, options, content):
        self._path.write_bytes(content)
        given = {
            "head_pod": self._path if options & (HEAD | BOTH) else None,
            "worker_pod": self._path if options & BOTH or not options & HEAD else None,
            "overrides": ["run_dir=/runs/a"] if options & ON_A_VOLUME else [],
        }
        try:
            with redirect_stdout(io.StringIO()) as printed, redirect_stderr(io.StringIO()):
                manifest(self._config, "distsess:1", secret=["s3"], volume=["data:/data"], **given)
        except InputError as error:
            assert str(error).startswith(("--head-pod", "--worker-pod")), "it names no file"
            raise
        job = yaml.safe_load(printed.getvalue().encode())
        containers = list(map(rays_container, pod_templates(job)))
        assert [each["name"] for each in containers] == ["head", "worker", "submitter"]
        assert all(isinstance(each["image"], str) for each in containers)
