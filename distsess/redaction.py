"""Keeps secrets out of everything that is printed or stored.

A mistake costs something either way. A secret that is missed is published, and an ordinary
argument that is hidden is neither compared at a resume nor there when the task is rebuilt.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

HIDDEN = "***"
SHORTEST_VARIABLE = 8  # hiding shorter values would garble ordinary words and numbers


def _any_of(words: str) -> str:
    return f"(?:{'|'.join(words.split())})"


# These patterns read a name as lower-case words joined by "_". The last word says what the value
# is: `db_password` is a secret, and `password_file` is not.
_GRANTS = _any_of(
    """access account admin api app application auth authentication authorization bearer bot client
    consumer decryption deploy encryption hmac jwt licen[cs]e master oauth priv private proxy
    refresh root sas secret security service shared signing ssh ssl storage subscription tls
    anthropic aws azure clearml cohere comet database databricks db discord dockerhub ftp gcp gemini
    gh github gitlab google gpg groq hf hub hugging_?face kaggle mail minio mistral mlflow mongo
    mysql neptune open_?ai pg postgres redis registry rsa sftp slack smtp stripe telegram vault
    wandb"""
)
_SECRET_NAME = re.compile(
    rf"""(?:pass_?(?:word|wd|phrase|code)s?|secrets?|credentials?
      | (?:^|_)(?:pwd|creds|auth|authori[sz]ation|bearer|cookies?|jwt|webhook(?:_url)?
        | {_GRANTS}_?(?:keys?|tokens?|pass|pw|pat) | (?:api|access|secret)_?key_?id
        | session_?token | user_?pass)
      | ^(?:token|pass) | ^(?:token|key)_{_GRANTS}
    )(?:_(?:{_GRANTS}|\d+|values?|str|string|b_64|base_64|json|pem|hash|header|dev|prod|test|for_.+))*$
    """,
    re.VERBOSE,
)
_QUANTITY = re.compile(r"(?:^|_)(?:max|min|num|n|per)_")
_PART_OF_A_TEXT = _any_of(
    """audio begin blank bos class cls end eod eol eop eos eot fill first image last mask new
    newline next oov pad padding placeholder prefix prompt sentinel sep separator sos space
    special start stop suffix target trigger unk unknown video word"""
)
_SOME_TOKEN = re.compile(rf"(?!(?:.*_)?{_PART_OF_A_TEXT}_).*_token(?:_\d+)?")
_MARKUP = re.compile(r"\s*(?:<.*>|\[.*\]|\W*|.{1,3})\s*", re.DOTALL)
_SOME_KEY = re.compile(r"(?!(?:.*_)?(?:cache|hash|public|sort)_)(?:.*_)?keys?(?:_\d+)?")
_RANDOM = re.compile(r"(?:[a-zA-Z]{1,8}[-_]){0,3}(?=[a-zA-Z]*\d)[a-zA-Z\d]{20}[\w+=-]*")
_WORD = re.compile(r"[A-Z]{2,}s(?![a-z])|[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_KEYED_BY_THE_USERS_COLUMNS = {
    "types",
    "dtypes",
    "rename",
    "inputs",
    "splits",
    "dimensions",
    "columns",
}
_PLAIN_NAME = re.compile(r"[A-Za-z_. -]{1,32}\d{0,3}")
_LONGEST_NAME = 100

# Passwords are often pasted with `/`, `?` or `#` unescaped. Digits before a slash are a port.
_USER_INFO = re.compile(r"(?<=://)(?:[^\s/?#]+|[^\s/@:\[]+:(?!\d+/)(?:(?!://)[^\s@])++)@")
_QUERY = re.compile(r"(?<=[?&])([\w-]++)=[^\s&#'\"]+")
_SECRET_IN_A_QUERY = re.compile(r"token|secret|password|key|signature|credential|^sig$", re.I)
_SIGNED = re.compile(r"[?&](?:x-amz-|x-goog-)?sig(?:nature)?=", re.I)
_PART_OF_A_SIGNATURE = re.compile(r"x-amz-.*|x-goog-.*|expires|policy|s[eprtv]|sk[a-z]+", re.I)
# As in a connection string, a command line, JSON or an HTTP header.
_SETTING = re.compile(
    r"""(?<![\w-])(?:--([\w-]++)\ (?!-) | ([\w-]++)\ ?=(?!=)\ ? | ([\w-]++)["']:\ ?
      | ((?i:authorization|cookie|x-[\w-]++)):\ (?:(?:Basic|Bearer|[Tt]oken)\ )?)""",
    re.VERBOSE,
)
_SET_TO = re.compile(
    r"""(["'])(.*?)(?<!\\)\1|\{[^{}]*\}|[^\s;"']+?(?=[,)}\]]*(?:[\s;"']|&\w+=|$))"""
)
_SECRET_BY_ITS_FORM = re.compile(
    r"""(?<=\bBearer\ )(?=[a-zA-Z]*[\d_-]|\w{16})[\w.~+/=-]+
      | -----BEGIN\ [A-Z\ ]*PRIVATE\ KEY-----[^-]*(?:-----END\ [A-Z\ ]*-----)?
      | \b(?:hf|gh[opsu])_[A-Za-z\d]{30,}""",
    re.VERBOSE,
)


def redact(text: str) -> str:
    """For people to read: hides credentials, and the values of secret environment variables."""
    text = _without_credentials(text)
    for value in _variables_in(text):
        text = text.replace(value, HIDDEN)
    return text


def redact_tree(value: Any, path: Sequence[str] = ()) -> Any:
    """For the record: JSON-like data that stands under the keys `path`, with no secret in it.

    It keeps its shape, so that a task can be built from it.
    """
    if isinstance(value, Mapping):
        if is_secret(path, value) and not all(_PLAIN_NAME.fullmatch(str(key)) for key in value):
            return HIDDEN  # the keys may be the secrets
        labels = {"value": value.get("name", "value")}  # as in Kubernetes' lists of variables
        return {
            _recorded_key(key): redact_tree(item, [*path, str(labels.get(key, key))])
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [
            redact_tree(item, [*path, before] if _is_option(before) else path)
            for before, item in zip(["", *value], value, strict=False)
        ]
    if is_secret(path, value) and value is not None and value != "":
        return HIDDEN
    return _recorded_text(value) if isinstance(value, str) else value


def redact_dotted(leaves: Mapping[str, Any]) -> dict[str, Any]:
    """As `redact_tree`, for data that is flattened under dotted keys."""
    redacted = {}
    for key, value in leaves.items():
        path = _recorded_key(key).split(".")
        depths = (at for at in range(1, len(path)) if is_secret(path[:at], {}))
        if (at := next(depths, 0)) and not all(map(_PLAIN_NAME.fullmatch, path[at:])):
            redacted[".".join(path[:at])] = HIDDEN
        else:
            redacted[".".join(path)] = redact_tree(value, path)
    return redacted


def is_secret(path: Sequence[str], value: Any) -> bool:
    """Whether `value` stands under a secret's name. `path` is the keys that lead to it."""
    if isinstance(value, bool):
        return False
    name = ""
    for name, secret in map(_judged, ["", *path], path):
        if secret and (isinstance(value, str) or not _QUANTITY.search(name)):
            return True
    # `acme_token` and `acme_key` could be either, so here the value decides.
    texts = [v for v in (value if isinstance(value, list) else [value]) if isinstance(v, str)]
    if _SOME_TOKEN.fullmatch(name):
        return any(text == HIDDEN or not _MARKUP.fullmatch(text) for text in texts)
    if _SOME_KEY.fullmatch(name):
        return any(text == HIDDEN or _RANDOM.fullmatch(text) for text in texts)
    return False


@lru_cache(maxsize=256)
def _judged(parent: str, key: str) -> tuple[str, bool]:
    """The words of `key`, and whether they name a secret."""
    name = "" if parent in _KEYED_BY_THE_USERS_COLUMNS else _words(key)
    if name in ("key", "keys", "tokens"):
        name = f"{_words(parent)}_{name}"
    return name, bool(_SECRET_NAME.search(name))


def _words(key: str) -> str:
    if len(key) > _LONGEST_NAME or "/" in key:  # a file or a text, not a name
        return ""
    return "_".join(_WORD.findall(key)).lower()


def _is_option(argument: Any) -> bool:
    return isinstance(argument, str) and argument.startswith("--") and "=" not in argument


def _recorded_key(key: Any) -> Any:
    """The environment plays no part, or a key would seem to come and go with a variable."""
    return _without_credentials(key) if isinstance(key, str) else key


def _recorded_text(text: str) -> str:
    """Hides a variable's value only where chance cannot have put it.

    With POSTGRES_PASSWORD=postgres, `postgres-docs` must still name its corpus.
    """
    text = _without_credentials(text)
    for value in _variables_in(text):
        in_url = text.startswith(("http://", "https://")) and value in text.split("/")[3:]
        if (
            in_url
            or value == text
            or len(value) >= (16 if value.isalpha() or value.isdigit() else 12)
        ):
            text = text.replace(value, HIDDEN)
    return text


def _variables_in(text: str) -> Iterator[str]:
    if len(text) >= SHORTEST_VARIABLE:
        for name, value in os.environ.items():
            found = len(value) >= SHORTEST_VARIABLE and value in text and is_secret([name], value)
            # PWD and GOOGLE_APPLICATION_CREDENTIALS hold paths.
            if found and not (value.startswith("/") and os.path.exists(value)):  # noqa: PTH110
                yield value


def _without_credentials(text: str) -> str:
    text = re.sub(r"\S+", _without_secret_query, _USER_INFO.sub("", text))
    return _SECRET_BY_ITS_FORM.sub(HIDDEN, _without_secret_settings(text))


def _without_secret_query(word: re.Match[str]) -> str:
    # The dates of a signed URL go too: they change whenever it is signed anew.
    signed = _SIGNED.search(word[0])

    def hide(pair: re.Match[str]) -> str:
        name = pair[1]
        secret = _SECRET_IN_A_QUERY.search(name) or (
            signed and _PART_OF_A_SIGNATURE.fullmatch(name)
        )
        return f"{name}={HIDDEN}" if secret else pair[0]

    return _QUERY.sub(hide, word[0])


def _without_secret_settings(text: str) -> str:
    kept, done = [], 0
    for setting in _SETTING.finditer(text):
        path = [next(filter(None, setting.groups()))]
        if setting.start() < done or not is_secret(path, "some text"):
            continue
        if found := _SET_TO.match(text, setting.end(), setting.end() + 10_000):
            value = 2 if found[1] else 0
            if found[value].lower() not in ("", "true", "false") and is_secret(path, found[value]):
                kept.append(text[done : found.start(value)] + HIDDEN)
                done = found.end(value)
    return "".join(kept) + text[done:]
