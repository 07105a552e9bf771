import json
import time

import pytest

import distsess as ds
from distsess.config.text import flattened
from distsess.redaction import hidden_keys, redact, redact_dotted, redact_tree


@pytest.mark.parametrize("password", ["pa#ss", "pa/ss", "pa?ss", "pa@ss", "pa:ss", "1234"])
def test_a_password_goes_however_it_is_spelt(password):
    assert redact(f"at postgresql://me:{password}@db:5432/x") == "at postgresql://db:5432/x"


@pytest.mark.parametrize("uri", ["http://host:5000/a@b", "s3://bucket/a@b", "http://[::1]:80/@a"])
def test_an_at_sign_in_a_path_is_no_secret(uri):
    assert redact(uri) == uri


def test_a_column_may_have_a_secrets_name():
    task = {"token": "abc", "types": {"token": "category"}, "reader": {"rename": {"secret": "s"}}}
    assert redact_tree(task) == task | {"token": "***"}


SECRET_NAMES = """
    password PASSWORD passwd pwd pass passphrase db_password dbPassword DB-PASSWORD db.password
    PGPASSWORD db_pass password2 password_for_db secret client_secret clientSecret secrets
    secret_key SECRET_KEY_B64 api_key apiKey APIKey apikey X-Api-Key api_keys APIKeys api_key_openai
    OPENAI_API_KEY openai_key wandb_key private_key privateKey ssh_key license_key
    aws_secret_access_key aws_access_key_id token wandb_token github_token hfToken HUGGINGFACE_TOKEN
    accesstoken refresh_token sas_token api_tokens token_hf github_pat auth Authorization Cookie
    credentials creds credentials_json slack_webhook_url
"""
ORDINARY_NAMES = """
    eos_token bos_token pad_token unk_token mask_token cls_token eosToken EOS_TOKEN image_token
    start_of_turn_token max_tokens max_new_tokens tokens special_tokens tokenizer tokenizer_name
    pad_token_id token_dropout token_type sort_key key keys text_key label_key primary_key
    session_key key_dim num_key_value_heads keywords monkey forward_pass low_pass passes bypass
    passage author secretary secret_name password_file api_key_env credentials_path auth_type
    private access api_base
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", SECRET_NAMES.split())
def test_a_secrets_name_hides_any_value_at_any_depth(name):
    for value, hidden in [
        ("FAKE", "***"),
        (914141414, "***"),
        (["FAKE", "FAKE"], ["***", "***"]),
        ({"user": "FAKE", "more": [914141414]}, {"user": "***", "more": ["***"]}),
        ({"FAKE7FAKE": "alice"}, "***"),
    ]:
        assert redact_tree({"a": [{"b": {name: value}}]}) == {"a": [{"b": {name: hidden}}]}
        assert redact_dotted(flattened({"a": {name: value}})) == flattened({"a": {name: hidden}})
    assert redact(f"a=1 {name}=FAKE b=2") == f"a=1 {name}=*** b=2"


AMBIGUOUS_NAMES = """
    pooling_token lang_token acme_token bot_token proxy_tokens shared_keys client_key root_key
    storage_key db_key master_key AccountKey hub_token
"""


@pytest.mark.parametrize("name", AMBIGUOUS_NAMES.split())
def test_under_an_ambiguous_name_the_value_decides(name):
    for value in ("last", "eng_Latn", "Assistant:", "<bot>", "client_id", "embedding1024", 3, 0.3):
        for kept in ({name: value}, {name: [value]}, {name: {"a": value}}, f"{name}={value}"):
            assert redact_tree(kept) == kept
    for value in (
        "FAKE01234FAKE",
        "123456:FAK-EFA1234keFak-efa57K2e",
        "fa4efa4e-0000-4000-8000-fa4efa4efa4e",
        "FAKE/fake+FAKEfakeFAKEfakeFAKE==",
    ):
        assert redact_tree({name: value}) == {name: "***"}
        assert redact(f"a=1;{name}={value};b=2") == f"a=1;{name}=***;b=2"


def test_a_password_may_be_anything_and_so_may_the_text_of_a_plain_token(monkeypatch):
    given = {"password": 7, "db_pass": 0.5, "token": "<a>", "hf_token": "[a]", "api_key": "a"}
    assert redact_tree(given) == dict.fromkeys(given, "***")
    monkeypatch.setenv("ACME_TOKEN", "fakeword")
    assert redact("wrong: fakeword") == "wrong: ***"


def test_the_keys_that_are_hidden_whole_are_listed():
    task = {
        "token": "FAKE",
        "api_keys": ["FAKE", "FAKE"],
        "credentials": {"user": "FAKE"},
        "s3://id:FAKE@bucket": [{"table": "a", "password": 5}],
        "dsn": "host=db password=FAKE",
        "rule": "***",
        "hf_token": None,
    }
    keys = ["token", "api_keys", "credentials.user", "s3://bucket.0.password"]
    assert hidden_keys({"task": task}) == [f"task.{key}" for key in keys]


@pytest.mark.parametrize("name", ORDINARY_NAMES.split())
def test_an_ordinary_argument_stays(name):
    for value in ("answer", 7, ["first", "second"], {"size": 3}, f"{name}=answer"):
        assert redact_tree({"task": {name: value}}) == {"task": {name: value}}


@pytest.mark.parametrize(
    "kept",
    [
        {"use_auth_token": True, "token": None, "password": "", "api_keys": []},
        {"think_token": "<think>", "turn_token": "[TURN]", "join_token": "@@", "null_token": 3},
        {"token": {"dim": 64, "pad": "<pad>", "<unk>": 1}, "auth": 0.3, "pass_2": 0.3},
        {"api_tokens": ["<api>", "</api>"], "private_tokens": 16, "token": 128009},
        {"max_api_tokens": 100, "loss_per_token": 0.5, "acme_key": "input_ids_of_the_2nd_turn"},
        {"reader": {"dimensions": {"password": 9}}, "inputs": {"auth": ["secret", "token"]}},
        {"train": {"data/secret": 0.5, "password.txt": 0.5}},
        {"prompt": "Bearer of news: what is the password? The secret: none."},
        {"url": "https://host/a?versionId=3&expires=9", "filter": "token == 3"},
    ],
)
def test_what_only_looks_like_a_secret_stays(kept):
    assert redact_tree(kept) == kept


@pytest.mark.parametrize(
    "template",
    [
        {"acme_token": "$", "acme_key": "$", "wandb": {"key": "$"}, "api": {"keys": ["$"]}},
        {"env": [{"name": "API_KEY", "value": "$"}, {"name": "MODE", "value": "fast"}]},
        {"arguments": ["--token", "$", "--size", "3", "--password=$"]},
        "host=db password=$ user=me",
        "host=db password = '$' user=me",
        "Server=db;Uid=me;Pwd=$;Encrypt=yes",
        "AccountName=me;AccountKey=$;EndpointSuffix=core.windows.net",
        "jdbc:mysql://db/x?user=me&pwd=$&ssl=1",
        '{"user": "me", "private_key": "$"}',
        "fetch --api-key $ --size 3",
        "Authorization: Basic $",
        "Bearer $",
        "https://b.s3.amazonaws.com/a?versionId=3&X-Amz-Date=$&X-Amz-Signature=$",
        "https://me.blob.core.windows.net/a?se=$&sig=$",
        "https://storage.googleapis.com/a?Expires=$&Signature=$",
    ],
    ids=str,
)
def test_a_secret_is_cut_out_of_its_surroundings(template):
    given, hidden = (
        json.loads(json.dumps(template).replace("$", value))
        for value in ("FAKE0123456789abcdefFAKE", "***")
    )
    assert redact_tree(given) == hidden == redact_tree(hidden)


@pytest.mark.parametrize(
    "text",
    [
        "password='a FAKE b'",
        "Pwd={a;FAKE};",
        "password=a&b,FAKE",
        "password=a/FAKE",
        "AccountKey=a/FAKE0123456789FAKE/",
        "host=db password=a/FAKE.txt",
        "url=http://host/a,password=FAKE",
        "data/token=a/test.csv?password=FAKE",
        f"-----BEGIN RSA PRIVATE KEY{'-' * 5}\nFAKE\n-----END RSA PRIVATE KEY-----",
        "hf_" + "FAKE" * 9,
    ],
)
def test_all_of_an_awkward_secret_goes(text):
    assert "FAKE" not in redact(text)


@pytest.mark.parametrize("folder", ["account_key=7", "token=en", "secret=no", "lr=1,auth=basic"])
@pytest.mark.parametrize("path", ["{}/test.csv", "/my data/{}/a/test.csv", "s3://b/{}/y=1/*.csv"])
def test_a_folder_is_no_setting(folder, path):
    if "," in folder:  # only the first name follows a slash, so the path must stand alone
        path = path.replace(" ", "")
    assert redact_tree({"test": path.format(folder)}) == {"test": path.format(folder)}


def test_credentials_go_from_keys_too():
    assert redact_tree({"s3://id:FAKE@bucket/a": 1}) == {"s3://bucket/a": 1}


def test_a_refusal_does_not_quote_the_start_of_a_secret():
    with pytest.raises(ds.InputError) as refusal:
        ds.Config(run_dir=[f"s3://id:{'FAKE' * 30}@bucket"])
    assert "FAKE" not in str(refusal.value)


def test_a_variable_is_hidden_in_the_record_only_if_it_is_not_there_by_chance(
    monkeypatch, tmp_path
):
    monkeypatch.setenv("POSTGRES_PASSWORD", "postgres")
    monkeypatch.setenv("ACME_TOKEN", "FAKE01234FAKE")
    monkeypatch.setenv("PWD", str(tmp_path))
    given = ["postgres-docs", f"{tmp_path}/data", "login FAKE01234FAKE"]
    assert redact_tree(given) == [*given[:2], "login ***"]
    assert redact("wrong: postgres") == "wrong: ***"


@pytest.mark.slow
@pytest.mark.parametrize(
    "piece", ["://a:", "?key", "a", "a_", "token='", "a_key=", "a_token=", "x-", "--a "]
)
def test_long_text_takes_no_long_time(piece):
    began = time.process_time()
    redact_tree({piece * 20_000: piece * 20_000})
    assert time.process_time() - began < 2
