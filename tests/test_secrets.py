"""Secrets in whole runs: where they must not be, and what they must not prevent."""

import json
from dataclasses import replace

import pytest
from typer.testing import CliRunner

import distsess as ds
from distsess.candidate import open_candidate
from distsess.cli.app import app
from distsess.config.text import flattened
from distsess.control.state import State
from distsess.planning.recipe import differences, without_secrets
from distsess.store.folder import Folder
from distsess.store.manifest import Manifest, encode_manifest, list_commits, read_manifest
from tests.support.command import write_config
from tests.support.toy import Toy, contents, settings

LENIENT, NEEDY = f"{__name__}:Lenient", f"{__name__}:Needy"


class Lenient(Toy):
    def __init__(self, **given):
        super().__init__(samples=8, validation=4)
        self.given = given


class Needy(Lenient):
    def __init__(self, wandb_token, credentials):
        super().__init__(token=wandb_token, user=credentials["user"])


def secrets(value):
    return {
        "wandb_token": value,
        "privateKey": value,
        "api_keys": [value] * len(value),
        "headers": {"Authorization": f"Bearer {value}"},
        "credentials": {"user": value, "pass": value},
        "sources": [{"table": "a", "db_password": value}],
        "dsn": f"host=db password={value}",
        "url": f"https://host/a?se={value}&sig={value}",
        "weights": {f"s3://id:{value}@bucket/a": 1},
    }


def train(run_dir, epochs=1, name=LENIENT, **arguments):
    config = settings(run_dir, task={"name": name, **arguments}, stop={"max_updates": 2 * epochs})
    return ds.TrainingSession(config).train()


def changes(old, new):
    stored = Manifest("id", "running", None, {}, flattened({"task": old}), State())
    return differences(flattened({"task": new}), stored)


def invoke(*arguments, refused=False):
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert isinstance(result.exception, ds.InputError if refused else type(None)), result.output
    return f"{result.output}{result.exception}"


@pytest.mark.cluster
def test_no_secret_is_stored_tracked_exported_or_printed(tmp_path, monkeypatch):
    monkeypatch.setattr("distsess.tracking.mirror.LONGEST_WAIT", 120)  # for a busy machine
    task = {"name": LENIENT, "pin": {"password": 914141414}, "eos_token": "KEPT", **secrets("FAKE")}
    (out := tmp_path / "out").mkdir()
    tracking = {"enabled": True, "tags": secrets("FAKE") | {"sources": None, "api_keys": None}}
    config = write_config(out, task=task, stop={"max_epochs": 1}, tracking=tracking)
    config = config.rename(tmp_path / "config.yaml")
    printed = invoke("train", config, "--dry-run") + invoke("train", config)
    printed += invoke("status", out / "run", "--json")
    printed += invoke("export", out / "run", out / "export", "--task", LENIENT)
    printed += (refusal := invoke("manifest", config, "--image", "i", refused=True))

    assert all(f"task.{key}" in refusal for key in secrets(""))
    found = contents(out)
    holders = {path.relative_to(out).parts[0] for path, data in found.items() if b"KEPT" in data}
    assert holders >= {"run", "mlflow.db", "export"}
    for place, data in (found | {"output": printed.encode()}).items():
        assert b"FAKE" not in data and b"914141414" not in data, place


def test_secrets_can_be_rotated_added_and_dropped(tmp_path):
    train(tmp_path, **secrets("FAKE"), token="FAKE")
    assert train(tmp_path, 2, **secrets("ROTATED"), password=5).spent.updates == 4


def test_secrets_that_an_old_run_holds_in_the_clear_are_not_compared_or_shown(tmp_path):
    train(tmp_path, **secrets("FAKE"))
    folder = Folder(str(tmp_path))
    manifest = read_manifest(folder, stamp := list_commits(folder)[0])
    task = {"task": {"name": "Lenient", **secrets("FAKE")}}
    recipe = {k: v for k, v in manifest.recipe.items() if not k.startswith("task.")}
    old = replace(manifest, config=manifest.config | task, recipe=recipe | flattened(task))
    folder.write(stamp.manifest, encode_manifest(old))
    assert b"FAKE" not in encode_manifest(without_secrets(old))

    with pytest.raises(ds.InputError, match=r'recipe:\n  task.dsn: "host=db .*\nPut') as refusal:
        train(tmp_path, 2, **secrets("ROTATED") | {"dsn": "host=other password=ROTATED"})
    assert "FAKE" not in str(refusal.value) and "ROTATED" not in str(refusal.value)
    assert train(tmp_path, 2, **secrets("ROTATED")).spent.updates == 4
    assert "FAKE" not in json.dumps(read_manifest(folder, list_commits(folder)[0]).recipe)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"corpus": "***-docs"}, {"corpus": "postgres-docs"}),
        ({"corpus": ["a/***/b/***"]}, {"corpus": ["a/postgres/b/postgres"]}),
        ({"token": None, "credentials": {}}, {"token": "***", "credentials": {"user": "***"}}),
        ({"sources": [{"table": "a", "api_key": "FAKE"}]}, {"sources": [{"table": "a"}]}),
        ({"bot_token": "***", "auth": "***"}, {"bot_token": "plain", "auth": 0.3}),
        ({"client_keys": ["FAKE01234FAKE"]}, {"client_keys": ["***", "***"]}),
        ({"api_keys": {"FAKE7FAKE": "alice"}}, {"api_keys": "***"}),
    ],
)
def test_what_is_no_difference(old, new):
    assert changes(old, new) == changes(new, old) == {}


@pytest.mark.parametrize(
    ("key", "old", "new"),
    [
        ("corpus", "***-docs", "postgres-mail"),
        ("rule", "***", "---"),
        ("eos_token", "end", "stop"),
        ("think_token", "<a>", "<b>"),
        ("max_tokens", 1, 2),
        ("pooling_token", "last", "first"),
        ("proxy_tokens", 3, 5),
        ("client_key", "client_id", "user_id"),
        ("auth", None, 0.3),
        ("token.dim", 64, 32),
        ("layers", [{"token": {"dim": 64}}], [{"token": {"dim": 32}}]),
        ("sort_key", "a", None),
        ("types.password", "number", "category"),
        ("sources", [{"table": "a", "token": "***"}], [{"table": "b", "token": "***"}]),
    ],
)
def test_what_is_a_difference(key, old, new):
    assert changes({key: old}, {key: new}) == {f"task.{key}": (old, new)}


def test_a_declared_file_under_a_secrets_name_is_still_compared_by_content():
    before, after = (f"sha256 {digit * 64}" for digit in "01")
    stored = Manifest("id", "running", None, {}, {"task.auth": before, "other files": []}, State())
    assert differences({"task.auth": "***", "other files": [before]}, stored) == {}
    assert differences({"task.auth": "***", "other files": [after]}, stored) == {
        "other files": ([before], [after])
    }


@pytest.mark.slow
@pytest.mark.parametrize("value", ["postgres", "validation", "FAKE0123456789FAKE"])
def test_a_variable_may_come_and_go(tmp_path, monkeypatch, value):
    for epochs in (1, 2, 3):
        with monkeypatch.context() as patch:
            if epochs == 2:
                patch.setenv("POSTGRES_PASSWORD", value)
            assert train(tmp_path, epochs, corpus=f"{value}-docs").spent.updates == 2 * epochs


def test_a_variable_neither_hides_a_change_nor_spoils_loading(tmp_path, monkeypatch):
    monkeypatch.setenv("POSTGRES_PASSWORD", "postgres")
    train(tmp_path, corpus="postgres-docs")
    assert open_candidate(str(tmp_path), LENIENT).task.given == {"corpus": "postgres-docs"}
    with pytest.raises(ds.InputError, match=r"task\.corpus"):
        train(tmp_path, 2, corpus="wikipedia-docs")


def test_a_task_that_requires_its_secrets_still_loads(tmp_path, caplog):
    train(tmp_path, name=NEEDY, wandb_token="FAKE", credentials={"user": "FAKE"})
    assert open_candidate(str(tmp_path), NEEDY).task.given == {"token": "***", "user": "***"}
    assert "task.wandb_token is named like a secret" in caplog.text
    assert open_candidate(str(tmp_path), LENIENT).task.given == {}
    whole = Needy("FAKE", {"user": "me"})
    assert open_candidate(str(tmp_path), whole).task.given == {"token": "FAKE", "user": "me"}


def test_a_job_takes_the_remedies_of_its_refusal(tmp_path):
    def manifest(refused=False, **arguments):
        config = write_config(tmp_path, task={"name": LENIENT, **arguments})
        return invoke("manifest", config, "--image", "i", "--secret", "hub", refused=refused)

    assert "task.token: holds a secret" in manifest(refused=True, token="Answer")
    shared = [1, 2]
    assert "Answer" in manifest(answer="Answer", hf_token=None, sizes=[shared, shared])
