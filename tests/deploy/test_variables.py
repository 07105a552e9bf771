"""What `submit --env` sends, as Ray's own code reads it on a node."""

import os
import re
from unittest import mock

import pytest
from ray._private.utils import update_envs

from distsess.deploy.variables import job_variables
from distsess.errors import InputError

pytestmark = pytest.mark.each_ray

TOKEN = "hunter2Qx7Lm9Zp4Rt8Vw3Ys6Bn1Kd5"


def on_a_node(*arguments, **nodes_own):
    variables = job_variables(arguments)
    with mock.patch.dict(os.environ, nodes_own, clear=True):
        update_envs(variables)
        return {name: os.environ[name] for name in variables}


def test_a_value_arrives_as_it_is_but_for_a_reference_that_was_typed(monkeypatch):
    text = "$HOME ${HOME} ${NONE} $$ $ a=b 'é' \\ \n $"
    monkeypatch.setenv("MINE", text)
    typed = "LIBS=${HOME}/lib:$HOME:$1", "EMPTY=", "TWICE=1", "TWICE=a=b"
    assert on_a_node("MINE", *typed, HOME="/home/node") == {
        "MINE": text,
        "LIBS": "/home/node/lib:$HOME:$1",
        "EMPTY": "",
        "TWICE": "a=b",
    }


@pytest.mark.parametrize(
    "setting",
    [
        f"HF_TOKEN={TOKEN}",
        "ACME_TOKEN=hunter2hunter",
        "DB_PASSWORD=hunter2",
        f"AWS_SECRET_ACCESS_KEY=/{TOKEN}/x",
        f"WANDB_API_KEY=${{NONE}}{TOKEN}",
        "MLFLOW_TRACKING_URI=https://me:hunter2@mlflow",
        f"PIP_INDEX_URL=https://{TOKEN}@index/simple",
        f"PIP_EXTRA_INDEX_URL=https://index/{TOKEN}/simple",
        f"NOTE=hf_{TOKEN}",
    ],
)
@pytest.mark.parametrize("typed", [True, False])
def test_a_secret_variable_is_refused_and_a_nodes_own_can_be_named(setting, typed, monkeypatch):
    name, _, value = setting.partition("=")
    if not typed:
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=f"^--env {name}: holds a secret") as refusal:
        job_variables([setting if typed else name])
    assert "hunter2" not in str(refusal.value)
    if not name.startswith("PIP_"):
        advice = re.search("give '(.*)' as its value", str(refusal.value))[1]
        assert on_a_node(f"{name}={advice}", OTHER=TOKEN) == {name: TOKEN}


def test_what_only_sounds_like_a_secret_is_sent():
    settings = {
        "TOKENIZERS_PARALLELISM": "false",
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
        "MAX_TOKENS": "4096",
        "GOOGLE_APPLICATION_CREDENTIALS": "/etc/keys/account.json",
        "AWS_SHARED_CREDENTIALS_FILE": "/etc/aws/credentials",
        "AWS_WEB_IDENTITY_TOKEN_FILE": "/var/run/secrets/token",
        "AWS_ENDPOINT_URL": "http://s3:8333",
        "MLFLOW_TRACKING_URI": "https://me:${PASSWORD}@mlflow",
        "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
    }
    assert job_variables(map("=".join, settings.items())) == settings


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("NOT_SET_HERE", "not set here"),
        ("PIP_INDEX_URL=${URL}", "Give the option itself"),
        ("=1", "expected NAME"),
        ("A B=1", "expected NAME"),
        (os.fsdecode(b"A=\xff"), "not UTF-8"),
    ],
)
def test_a_variable_that_cannot_be_sent_is_explained(argument, message):
    with pytest.raises(InputError, match=message):
        job_variables([argument])
