"""Every manifest against a real API server, in a namespace with the restricted security profile."""

import gzip
import json
import secrets
import subprocess
import sys
from contextlib import ExitStack

import pytest
import yaml

from distsess.deploy.merging import MERGE_KEYS
from distsess.deploy.names import parse_labels, quantity
from distsess.deploy.pod_fields import FIELDS
from distsess.errors import InputError
from tests.deploy.jobs import (
    AWKWARD_TEXT,
    POD_FILES,
    as_the_kubelet_expands,
    check_operators_rules,
    config,
    job,
    pod_templates,
    printed_job,
)
from tests.support.outside import ROOT, free_port, program, shared
from tests.support.ray_cluster import Cluster
from tests.support.waiting import wait_until

pytestmark = pytest.mark.cluster
NAMESPACE = {
    "apiVersion": "v1",
    "kind": "Namespace",
    "metadata": {"name": "ml", "labels": {"pod-security.kubernetes.io/enforce": "restricted"}},
}


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    definition = gzip.decompress(shared("kuberay/ray.io_rayjobs.yaml.gz").read_bytes()).decode()
    folder, token, port = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex(16), free_port()
    store, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    subprocess.run([program("openssl"), "genrsa", "-out", folder / "sa.key", "2048"], check=True)
    servers = {
        "etcd": f"--data-dir=etcd --listen-client-urls={store} --advertise-client-urls={store} "
        f"--listen-peer-urls={peer}",
        "kube-apiserver": f"--etcd-servers={store} --cert-dir=certs --secure-port={port} "
        "--bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none "
        "--service-cluster-ip-range=10.96.0.0/24 --service-account-issuer=https://127.0.0.1 "
        "--service-account-key-file=sa.key --service-account-signing-key-file=sa.key "
        "--token-auth-file=tokens.csv --disable-admission-plugins=ServiceAccount",
    }
    client = [program("kubectl"), f"--server=https://127.0.0.1:{port}", f"--token={token}"]
    client += ["--certificate-authority=certs/apiserver.crt", "--kubeconfig=/dev/null"]
    client += ["--cache-dir=cache", "--namespace=ml"]

    def run(*arguments, text=None):
        command = [*client, *map(str, arguments)]
        return subprocess.run(command, input=text, cwd=folder, text=True, capture_output=True)

    with ExitStack() as stack:
        for name, flags in servers.items():
            log = stack.enter_context((folder / f"{name}.log").open("w"))
            server = subprocess.Popen([program(name), *flags.split()], cwd=folder, stderr=log)
            stack.enter_context(server)
            stack.callback(server.kill)
        wait_until(lambda: run("get", "--raw=/readyz").returncode == 0, "the API server")
        for text in (definition, json.dumps(NAMESPACE)):
            run("create", "--filename=-", text=text).check_returncode()
        wait_until(lambda: run("get", "rayjobs").returncode == 0, "the RayJob resource")
        yield run


def dry_run(kubectl, text):
    flags = ["--dry-run=server", "--validate=strict", "--warnings-as-errors", "--output=json"]
    return kubectl("apply", "--server-side", "--force-conflicts", *flags, "--filename=-", text=text)


def accepted(kubectl, text):
    result = dry_run(kubectl, text)
    assert result.returncode == 0, result.stderr
    return result.stdout


def as_pods(templates):
    """The schema checks only the shape of a template; the rules apply when it becomes a pod."""
    pods = [
        {"apiVersion": "v1", "kind": "Pod", "spec": template["spec"]}
        | {"metadata": {"name": f"pod-{index}", **template.get("metadata", {})}}
        for index, template in enumerate(templates)
    ]
    return json.dumps({"apiVersion": "v1", "kind": "List", "items": pods})


def kustomized(name):
    build = [program("kubectl"), "kustomize", ROOT / "deploy/kubernetes" / name]
    return subprocess.check_output(build, text=True)


@pytest.mark.parametrize(
    "text",
    [
        (ROOT / "deploy/kubernetes/examples/cpu-job.yaml").read_text(),
        (ROOT / "deploy/kubernetes/examples/gpu-job.yaml").read_text(),
        (ROOT / "deploy/kubernetes/spot-gpu/job.yaml").read_text(),
        printed_job(
            config(run_dir="/runs/9 Lives_" + "é-x" * 40, task={"texts": AWKWARD_TEXT}),
            secrets=["y", "1e3", "0o17"],
            volumes=["no:/data #", "no:/more"],
            memory="1.5G",
            labels=["y=n", "1=1e3", "a/null=true"],
            namespace="ml",
        ),
    ],
    ids=["cpu", "gpu", "spot", "awkward"],
)
def test_a_job_and_its_pods_are_accepted_unchanged(kubectl, text):
    stored = json.loads(accepted(kubectl, text))
    assert stored["spec"]["entrypoint"] == yaml.safe_load(text)["spec"]["entrypoint"]
    check_operators_rules(stored)
    accepted(kubectl, as_pods(pod_templates(stored)))


def test_the_examples_are_accepted_with_one_image_throughout(kubectl):
    text = kustomized("examples")
    accepted(kubectl, text)
    objects = {item["kind"]: item for item in yaml.safe_load_all(text)}
    templates = [objects["Deployment"]["spec"]["template"], *pod_templates(objects["RayJob"])]
    images = {template["spec"]["containers"][0]["image"] for template in templates}
    assert images == {"registry.example.com/distsess:latest"}


def test_the_spot_example_builds_with_one_image_throughout(kubectl):
    objects = {item["kind"]: item for item in yaml.safe_load_all(kustomized("spot-gpu"))}
    assert objects.keys() == {"ResourceFlavor", "ClusterQueue", "LocalQueue", "RayJob"}
    stored = json.loads(accepted(kubectl, json.dumps(objects["RayJob"])))
    images = {template["spec"]["containers"][0]["image"] for template in pod_templates(stored)}
    assert stored["spec"]["suspend"] and images == {"registry.example.com/distsess:latest"}


def in_order(value, name=""):
    """Kubernetes puts a patch's items first, where Ray's container has to be."""
    if isinstance(value, dict):
        return {key: in_order(item, key) for key, item in value.items()}
    if isinstance(value, list):
        items = [in_order(item) for item in value]
        merges = name in ("containers", "env", "volumes", "volumeMounts")
        return sorted(items, key=lambda item: json.dumps(item, sort_keys=True)) if merges else items
    return value


@pytest.mark.parametrize("name", POD_FILES)
def test_a_pod_file_is_merged_as_the_api_server_merges_it(kubectl, name, tmp_path):
    (file := tmp_path / "pod.yaml").write_text(POD_FILES[name])
    (tmp_path / "patch.yaml").write_text("template:" + POD_FILES[name].replace("\n", "\n  "))
    options = {"volumes": ["data:/data", "old:/old"], "labels": ["team=a", "kind=b"]}
    kind = {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": name}}
    base = kind | {"template": pod_templates(job(config(), **options))[1]}
    kubectl("create", "--filename=-", text=json.dumps(base)).check_returncode()
    patch = ["--type=strategic", f"--patch-file={tmp_path}/patch.yaml", "--output=json"]
    theirs = kubectl("patch", "podtemplate", name, *patch)
    assert theirs.returncode == 0, theirs.stderr

    made = json.loads(accepted(kubectl, printed_job(config(), worker_pod=file, **options)))
    ours = kind | {"metadata": {"name": "ours"}, "template": pod_templates(made)[1]}
    ours = kubectl("create", "--dry-run=server", "-ojson", "--filename=-", text=json.dumps(ours))
    ours, theirs = (json.loads(result.stdout)["template"] for result in (ours, theirs))
    assert in_order(ours) == in_order(theirs)
    assert ours["spec"]["containers"][0]["name"] == "worker"


def test_our_fields_and_merge_keys_are_those_of_the_api(kubectl):
    schemas = json.loads(kubectl("get", "--raw=/openapi/v3/api/v1").stdout)["components"]["schemas"]
    kinds = {name.rpartition(".")[2]: schema.get("properties") for name, schema in schemas.items()}
    for kind, names in FIELDS.items():
        assert set(names) <= kinds[kind].keys()
    keys = {
        name: field["x-kubernetes-patch-merge-key"]
        for name, field in (kinds["PodSpec"] | kinds["Container"]).items()
        if "x-kubernetes-patch-merge-key" in field and name != "ephemeralContainers"
    }
    assert keys == MERGE_KEYS


def refused_among(kubectl, objects):
    """The numbers of those that the server refuses."""
    named = [
        item | {"apiVersion": "v1", "metadata": {"name": f"n{index}", **item.get("metadata", {})}}
        for index, item in enumerate(objects)
    ]
    text = "\n".join(map(json.dumps, named))
    taken = kubectl("create", "--dry-run=server", "--output=name", "--filename=-", text=text).stdout
    return {index for index in range(len(named)) if f"/n{index}\n" not in taken}


def test_we_take_the_labels_and_amounts_that_the_server_takes(kubectl):
    keys = ["a", "A_b.c-1", "a.b/c", "A.b/c", "a/b/c", "/a", "a/", "-a", "é", "a b", "a" * 63]
    keys += ["a" * 64, f"{'a' * 253}/b", f"{'a' * 254}/b"]
    values = ["", "A_1", "a/b", "a-", "a=b", "a\n", "b" * 63, "b" * 64]
    labels = [(key, "v") for key in keys] + [("k", value) for value in values]
    maps = [{"kind": "ConfigMap", "metadata": {"labels": dict([label])}} for label in labels]
    refused = refused_among(kubectl, maps)
    for index, (key, value) in enumerate(labels):
        with pytest.raises(InputError) if index in refused else ExitStack():
            assert parse_labels([f"{key}={value}"]) == {key: value}

    amounts = [2, 0.5, "500m", "8Gi", "1.5G", "1e3", "2E", ".5", "+1", "4k"]
    amounts += ["4K", "4GB", "4gi", "1e3Gi", "8 Gi", "-1", "", True]
    quotas = [{"kind": "ResourceQuota", "spec": {"hard": {"cpu": amount}}} for amount in amounts]
    unread = {index for index, amount in enumerate(amounts) if quantity(amount) is None}
    assert unread == refused_among(kubectl, quotas)


def test_the_documented_commands_create_a_job_and_a_server(kubectl, tmp_path):
    (tmp_path / "s3.env").write_text("AWS_ACCESS_KEY_ID=a\nAWS_SECRET_ACCESS_KEY=b\n")
    for command in (
        ["create", "secret", "generic", "s3", f"--from-env-file={tmp_path}/s3.env"],
        ["apply", "-f", ROOT / "deploy/kubernetes/examples/gpu-job.yaml"],
        ["apply", "-k", ROOT / "deploy/kubernetes/examples"],
    ):
        result = kubectl(*command)
        assert (result.returncode, result.stderr) == (0, "")
    assert "language-model-" in kubectl("get", "rayjobs").stdout


def test_these_checks_would_notice_a_fault(kubectl):
    made = job(config())
    worker = pod_templates(made)[1]
    del worker["spec"]["securityContext"]
    assert "violates PodSecurity" in dry_run(kubectl, as_pods([worker])).stderr
    worker["spec"]["securityContext"] = {"runAsUsr": 1}
    assert "runAsUsr: field not declared" in dry_run(kubectl, json.dumps(made)).stderr
    del worker["spec"]["securityContext"]
    made["spec"]["retries"] = 1
    assert "spec.retries: field not declared" in dry_run(kubectl, json.dumps(made)).stderr


_ASK_AS_EACH_HOST = """
import requests, sys
for host in sys.argv[1:]:
    url = "http://127.0.0.1:5000/api/2.0/mlflow/experiments/create"
    print(requests.post(url, json={"name": host}, headers={"Host": host}).status_code)
url = "http://127.0.0.1:5000/api/2.0/mlflow-artifacts/artifacts/kept.txt"
requests.put(url, data="kept").raise_for_status()
"""


def test_the_mlflow_servers_own_command_answers_to_its_service_names(tmp_path):
    objects = {item["kind"]: item for item in yaml.safe_load_all(kustomized("base"))}
    (container,) = objects["Deployment"]["spec"]["template"]["spec"]["containers"]
    assert container["workingDir"] == container["volumeMounts"][0]["mountPath"]
    variables = {entry["name"]: entry.get("value", "ml") for entry in container["env"]}
    command = [as_the_kubelet_expands(word, variables) for word in container["command"]]
    hosts = ["mlflow:5000", "mlflow.ml:5000", "mlflow.ml.svc.cluster.local:5000", "localhost:8080"]
    with Cluster() as cluster:
        pod = cluster.machine()
        server = pod.start(*command, cwd=tmp_path, env=variables)

        def listens():
            assert server.poll() is None
            return pod.run("bash", "-c", ": </dev/tcp/127.0.0.1/5000").returncode == 0

        wait_until(listens, "MLflow")
        answers = pod.run(sys.executable, "-c", _ASK_AS_EACH_HOST, *hosts, "other.example:5000")
    assert answers.stdout.split() == ["200"] * len(hosts) + ["403"], answers.stderr
    assert (tmp_path / "mlflow.db").exists()
    assert (tmp_path / "artifacts/kept.txt").read_text() == "kept"
