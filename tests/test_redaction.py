import pytest

from distsess.redaction import redact, redact_tree


@pytest.mark.parametrize("password", ["pa#ss", "pa/ss", "pa?ss", "pa@ss", "pa:ss", "1234"])
def test_a_password_goes_however_it_is_spelt(password):
    assert redact(f"at postgresql://me:{password}@db:5432/x") == "at postgresql://db:5432/x"


@pytest.mark.parametrize("uri", ["http://host:5000/a@b", "s3://bucket/a@b", "http://[::1]:80/@a"])
def test_an_at_sign_in_a_path_is_no_secret(uri):
    assert redact(uri) == uri


def test_a_column_may_have_a_secrets_name():
    task = {"token": "abc", "types": {"token": "category"}, "reader": {"rename": {"secret": "s"}}}
    assert redact_tree(task) == task | {"token": "***"}
