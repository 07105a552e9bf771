"""`--head-pod` and `--worker-pod`, as people save them. test_kubernetes.py has the merge itself."""

import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from distsess.errors import InputError
from tests.deploy.jobs import config, job, notes, pod_templates, rays_container, variables

SPEC = {
    "nodeSelector": {"pool": "spot"},
    "containers": [{"name": "main", "env": [{"name": "NOTE", "value": "é 😀"}]}],
}
POD = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "mine"}, "spec": SPEC}
TEXT = yaml.dump(POD, allow_unicode=True)
SAVED = {
    "only a spec": yaml.dump(SPEC),
    "a template": yaml.dump({"spec": SPEC}),
    "a Pod": TEXT,
    "a PodTemplate": yaml.dump({"kind": "PodTemplate", "template": {"spec": SPEC}}),
    "a Deployment": yaml.dump({"kind": "Deployment", "spec": {"template": {"spec": SPEC}}}),
    "a List of one": yaml.dump({"kind": "List", "items": [POD]}),
    "a running Pod": yaml.dump(
        POD
        | {
            "metadata": {
                "uid": "1",
                "namespace": "other",
                "creationTimestamp": None,
                "annotations": {"kubectl.kubernetes.io/last-applied-configuration": "{}"},
            },
            "spec": SPEC | {"nodeName": "node-7"},
            "status": {"phase": "Running"},
        }
    ),
    "JSON": json.dumps(POD, ensure_ascii=False),
    "JSON with escapes": json.dumps(POD),
    "JSON with tabs and a BOM": json.dumps(POD, indent="\t").encode("utf-8-sig"),
    "a BOM and CRLF": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": TEXT.encode("utf-16"),
    "empty documents around it": f"---\n# Source: chart\n---\n{TEXT}---\n",
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("pods") / "pod.yaml"

    def save(content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.mark.parametrize("form", SAVED)
def test_each_way_to_save_a_pod_gives_the_same_job(saved, form):
    expected = pod_templates(job(config()))[1]
    expected["spec"]["nodeSelector"] = {"pool": "spot"}
    rays_container(expected)["env"].append({"name": "NOTE", "value": "é 😀"})
    assert pod_templates(job(config(), worker_pod=saved(SAVED[form])))[1] == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds 0 documents"),
        (f"{TEXT}---\nkind: Service", "holds 2 documents"),
        ("kind: ConfigMap\ndata: {}", "holds a ConfigMap"),
        ("- name: worker", "expected a mapping"),
        ("spec:\n\tnodeName: a", "line 2: not valid YAML"),
        ("nodeName: a\nnodeName: b", "given twice"),
        (b"nodeName: \xe9", "not UTF-8"),
        ("a: &a [*a]", "more than the limit"),
        ("spec: {nodeselector: {a: b}}", "spec.nodeselector: .* did you mean 'nodeSelector'"),
        ("spce: {nodeName: a}", "spce: unknown field"),
        ("spec: {}\ntolerations: []", "tolerations: this field belongs in spec"),
        ("spec: {env: []}", "spec.env: this field belongs in a container"),
        ("containers: [{resources: {limit: {}}}]", r"containers\[0\].resources.limit: .*'limits'"),
        ("tolerations: [{key: a, efect: b}]", "did you mean 'effect'"),
        ("tolerations: {key: a}", "expected a list"),
        ("nodeSelector: {spot: true}", "nodeSelector.spot: expected text; put .* in quotes"),
        ("containers: [{env: [{name: A, value: 1}]}]", r"env\[0\].value: expected text"),
        ("containers: [{env: [{value: hunter2}]}]", r"env\[0\]: expected .* the field name"),
        ("containers: [{resources: {limits: {memory: 4GB}}}]", "memory: expected an amount"),
        pytest.param(
            f"resources: {{limits: {{cpu: '{'1' * 200_000}!'}}}}", "expected an amount", id="digits"
        ),
        pytest.param(f"priority: 0{'7' * 5000}", "not valid YAML", id="octal digits"),
        ("containers: [{resources: {limits: {cpu: 1}, requests: {cpu: 2}}}]", "fit its limit"),
        ("containers: [{volumeMounts: [{name: a, mountPath: /a}]}]", "none of spec.volumes"),
        ("volumes: [{name: []}]", r"volumes\[0\]: expected .* the field name"),
        ("terminationGracePeriodSeconds: 30s", "a whole number of seconds"),
        ("containers: [{name: a, image: a}, {name: b, image: b}]", "none .* is Ray's"),
        ("containers: [{name: worker}, {name: worker}]", "two containers"),
        ("containers: [{name: worker}, {name: logs}]", "'logs' has no image"),
        ("containers: [{name: worker, $patch: delete}]", "removes the container"),
        ("containers: null", "removes the container"),
        ("$patch: delete", "removes the container"),
        ("spec: {$retainKeys: [containers]}", "only `\\$patch: delete`"),
    ],
)
def test_a_faulty_file_is_refused_with_its_name_and_the_cause(saved, content, message):
    with pytest.raises(InputError, match=f"^--worker-pod .*pod.yaml.*{message}") as refusal:
        job(config(), worker_pod=saved(content))
    assert "hunter2" not in str(refusal.value)


def test_a_file_that_is_not_there_is_named(tmp_path):
    with pytest.raises(InputError, match=r"--head-pod .*absent: No such file"):
        job(config(), head_pod=tmp_path / "absent")


NAMES = """spec metadata template kind items containers initContainers name image env envFrom
    resources limits requests volumes volumeMounts mountPath affinity labels annotations $patch"""
ANYTHING = st.recursive(
    st.sampled_from([None, 1, True, "head", "delete", "replace", "/runs", "List"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from([*NAMES.split(), 1]), inner, max_size=3)
    ),
    max_leaves=6,
)


@given(ANYTHING, st.sampled_from(["{}", "spec: {}", "containers: [{}]", "volumes: [{}]"]))
def test_any_file_gives_a_job_or_a_message(saved, content, around):
    try:
        made = job(config(run_dir="/runs/a"), head_pod=saved(around.format(yaml_line(content))))
    except InputError as error:
        assert str(error).startswith("--head-pod")
    else:
        assert rays_container(pod_templates(made)[0])["name"] == "head"


def yaml_line(content):
    return yaml.dump([content], default_flow_style=True, width=10_000).strip()[1:-1]


def test_a_lone_container_with_its_own_image_is_rays_or_a_sidecar_as_the_message_says(saved):
    def images(containers):
        worker = pod_templates(job(config(), worker_pod=saved(f"containers: [{containers}]")))[1]
        return [container["image"] for container in worker["spec"]["containers"]]

    with pytest.raises(InputError, match="Name the one for Ray 'worker', or add `- name: worker`"):
        images("{name: logs, image: mine}")
    assert images("{name: worker, image: mine}") == ["mine"]
    assert images("{name: logs, image: mine}, {name: worker}") == ["distsess:1", "mine"]
    assert images("{name: logs, image: 'distsess:1'}") == ["distsess:1"]


@pytest.mark.parametrize(
    ("resources", "asked", "limit"),
    [
        ("limits: {memory: 4Gi}", "4Gi", "4Gi"),
        ("requests: {memory: 9000Mi}", "9000Mi", "9000Mi"),
        ("requests: {memory: 8500M}", "8500M", "8Gi"),
        ("limits: {memory: 1Ti}", "8Gi", "1Ti"),
    ],
)
def test_the_head_is_sized_alone_and_never_asks_for_more_than_its_limit(
    saved, resources, asked, limit
):
    made = job(config(), head_pod=saved(f"containers: [{{resources: {{{resources}}}}}]"))
    head, worker, _ = (rays_container(pod)["resources"] for pod in pod_templates(made))
    assert (head["requests"]["memory"], head["limits"]["memory"]) == (asked, limit)
    assert worker["requests"]["memory"] == worker["limits"]["memory"] == "8Gi"


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_gpus_that_no_worker_would_use_are_refused_until_the_advice_is_followed(saved, device):
    file = saved("containers: [{resources: {limits: {nvidia.com/gpu: '4'}}}]")
    with pytest.raises(InputError, match=r"Give cluster\.device=cuda and --workers-per-pod 4"):
        job(config(cluster={"workers": 8, "device": device}), worker_pod=file)
    made = job(config(cluster={"workers": 8, "device": "cuda"}), worker_pod=file, workers_per_pod=4)
    (workers,) = made["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    assert (workers["replicas"], workers["rayStartParams"]["num-gpus"]) == (2, "4")


def test_a_run_folder_must_be_on_a_lasting_volume_of_both_pods(saved):
    def mounting(source, more=""):
        return saved(f"""
            volumes: [{{name: runs, {source}}}]
            containers: [{{volumeMounts: [{{name: runs, mountPath: /runs/, {more}}}]}}]""")

    settings, nfs = config(run_dir="/runs/a"), "nfs: {server: files, path: /}"
    with pytest.raises(InputError, match=r"^--head-pod: run_dir .* lacks. Mount the same"):
        job(settings, worker_pod=mounting(nfs))
    with pytest.raises(InputError, match="two volumes are mounted at /runs"):
        job(settings, volumes=["all:/runs"], worker_pod=mounting(nfs))
    with pytest.raises(InputError, match="ends with its pod"):
        job(settings, head_pod=mounting("emptyDir: {}"))
    with pytest.raises(InputError, match="readOnly"):
        job(settings, head_pod=mounting(nfs, "readOnly: true"))
    file = mounting(nfs)
    for pod in pod_templates(job(settings, head_pod=file, worker_pod=file))[:2]:
        assert pod["spec"]["volumes"] == [{"name": "runs", "nfs": {"server": "files", "path": "/"}}]


def test_a_files_variables_keep_their_order_and_displace_no_secret(saved):
    file = saved("""containers:
      - envFrom: [{configMapRef: {name: mine}}]
        env:
          - {name: Z, value: "9"}
          - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: $(Z)}""")
    worker = pod_templates(job(config(), worker_pod=file, secrets=["s3"]))[1]
    assert list(variables(worker).values()) == ["9", "$(Z)"]
    sources = [{"secretRef": {"name": "s3"}}, {"configMapRef": {"name": "mine"}}]
    assert rays_container(worker)["envFrom"] == sources


@pytest.mark.parametrize("kind", ["containers", "initContainers"])
@pytest.mark.parametrize(
    ("name", "form"), [("HF_TOKEN", "%s"), ("MLFLOW_TRACKING_URI", "https://me:%s@mlflow")]
)
def test_a_secret_variable_is_refused_and_one_by_reference_is_not(saved, kind, name, form):
    def made(*env):
        content = {kind: [{"name": "mine", "image": "distsess:1", "env": list(env)}]}
        return job(config(), head_pod=saved(json.dumps(content)))

    with pytest.raises(InputError, match=f"{name} holds a secret.*valueFrom") as refusal:
        made({"name": name, "value": form % "hunter2hunter2"})
    assert "hunter2" not in str(refusal.value)
    kept = {"name": "PASSWORD", "valueFrom": {"secretKeyRef": {"name": "keys", "key": "one"}}}
    env = [kept, {"name": name, "value": form % "$(PASSWORD)"}]
    assert pod_templates(made(*env))[0]["spec"][kind][0]["env"][-2:] == env


def test_the_submitter_runs_where_and_as_the_head_does(saved):
    file = saved("""
        metadata: {annotations: {sidecar.istio.io/inject: "false"}}
        spec:
          nodeSelector: {pool: steady}
          tolerations: [{operator: Exists}]
          imagePullSecrets: [{name: registry}]
          securityContext: {runAsUser: null}
          affinity: {nodeAffinity: {a: 1}, podAntiAffinity: {b: 2}}
          containers: [{name: head, image: small}]""")
    head, _, submitter = pod_templates(job(config(), head_pod=file))
    for key in ("nodeSelector", "tolerations", "imagePullSecrets", "securityContext"):
        assert submitter["spec"][key] == head["spec"][key]
    assert submitter["metadata"] == head["metadata"] and len(head["metadata"]["annotations"]) == 3
    assert submitter["spec"]["affinity"] == {"nodeAffinity": {"a": 1}}
    assert rays_container(submitter)["image"] == "small"


@pytest.mark.parametrize(
    ("content", "note"),
    [
        ("spec: {workloadRef: {name: a}}", "spec.workloadRef is not a field that distsess knows"),
        ("containers: [{command: [sleep, infinity]}]", "so it must end"),
        ("imagePullSecrets: [{name: a}]", "only the workers have imagePullSecrets"),
        (SAVED["a running Pod"], "left out nodeName"),
    ],
)
def test_what_may_be_a_mistake_gets_a_note(saved, content, note):
    assert note in notes(config(), worker_pod=saved(content))
