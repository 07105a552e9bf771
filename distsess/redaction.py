"""Keeps secrets out of everything that is printed or stored.

A mistake costs something either way. A secret that is missed is published, and an ordinary
argument that is hidden is neither compared at a resume nor there when the task is rebuilt.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import IntEnum
from functools import lru_cache
from typing import Any

HIDDEN = "***"
SHORTEST_VARIABLE = 8  # hiding shorter values would garble ordinary words and numbers


class _Name(IntEnum):
    """What a name says about its value. The higher, the less say the value has."""

    ORDINARY = 0
    SOME_KEY = 1  # `text_key`, `acme_key`
    AMBIGUOUS = 2  # `pooling_token`, `client_key`
    CREDENTIAL = 3  # `wandb_token`, `auth`
    PASSWORD = 4


def _any_of(words: str) -> str:
    return f"(?:{'|'.join(words.split())})"


# These patterns read a name as lower-case words joined by "_". The last word says what the value
# is: `db_password` is a secret, and `password_file` is not.
_SURE_GRANTS = _any_of(
    """access admin api auth authentication authorization bearer decryption deploy encryption hmac
    jwt licen[cs]e oauth priv private refresh sas secret security signing ssh ssl tls
    anthropic aws azure clearml cohere comet databricks discord dockerhub ftp gcp gemini
    gh github gitlab google gpg groq hf hugging_?face kaggle minio mistral mlflow mongo
    mysql neptune open_?ai pg postgres redis rsa sftp slack smtp stripe telegram vault wandb"""
)
_GRANTS = _any_of(
    f"""{_SURE_GRANTS} account app application bot client consumer database db hub mail master
    proxy registry root service shared storage subscription"""
)
_QUALIFIERS = rf"""(?:_(?:{_GRANTS}|\d+|values?|str|string|b_64|base_64|json|pem|hash|header
    |dev|prod|test|for_.+))*$"""
_PASSWORD_NAME = re.compile(
    rf"""(?:pass_?(?:word|wd|phrase|code)s?|secrets?|credentials?
      | (?:^|_)(?:pwd|creds|(?:{_GRANTS}|user)_?pass|{_GRANTS}_?pw)){_QUALIFIERS}""",
    re.VERBOSE,
)
_CREDENTIAL_NAME = re.compile(
    rf"""(?:(?:^|_)(?:auth|authori[sz]ation|bearer|cookies?|jwt|webhook(?:_url)?|session_?token
        | {_SURE_GRANTS}_?(?:keys?|tokens?|pat) | (?:api|access|secret)_?key_?id)
      | ^(?:token|pass) | ^key_{_SURE_GRANTS}){_QUALIFIERS}""",
    re.VERBOSE,
)
_GRANT_NAME = re.compile(
    rf"(?:(?:^|_){_GRANTS}_?(?:keys?|tokens?|pat)|^key_{_GRANTS}){_QUALIFIERS}", re.VERBOSE
)
_HIDES_EVEN_MARKUP = re.compile(
    r"(?:.*_)?(?:(?:api|access|secret)_?key(?:_id)?|(?:auth|access|api|session|hf)_?token)|token"
)
_QUANTITY = re.compile(r"(?:^|_)(?:max|min|num|n|per)_")
_PART_OF_A_TEXT = _any_of(
    """audio begin blank bos class cls end eod eol eop eos eot fill first image last mask new
    newline next oov pad padding placeholder prefix prompt sentinel sep separator sos space
    special start stop suffix target trigger unk unknown video word"""
)
_SOME_TOKEN = re.compile(rf"(?!(?:.*_)?{_PART_OF_A_TEXT}_).*_token(?:_\d+)?")
_MARKUP = re.compile(r"\s*(?:<.*>|\[.*\])\s*", re.DOTALL)
_LARGEST_ORDINARY_NUMBER = 999_999  # a count, or a token's id
_PART_OF_A_CREDENTIAL = re.compile(
    r"""[a-zA-Z\d]{20} | (?=[a-zA-Z]{0,19}\d{1,19}[a-zA-Z])[a-zA-Z\d]{12} | [\da-f]{8}-[\da-f]{4}-
      | (?=[\w-]{0,30}[a-z])(?=[\w-]{0,30}[A-Z])(?=[\w-]{0,30}\d)[\w-]{16}""",
    re.VERBOSE | re.ASCII,
)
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
_PLAIN_NAME = re.compile(r"[A-Za-z_. -]{1,32}\d{0,3}|<.*>|\[.*\]")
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
_PATH_ALONE = re.compile(r"[^\s;?&\"']+")
_DOWN_TO_A_FILE = re.compile(r"[^/]*/.*(?:\.[a-z][a-z\d]{0,7}|\*)")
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
        if _keys_may_be_secrets(path, value):
            return HIDDEN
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
        depths = (at for at in range(1, len(path)) if _keys_may_be_secrets(path[:at], path[at:]))
        if at := next(depths, 0):
            redacted[".".join(path[:at])] = HIDDEN
        else:
            redacted[".".join(path)] = redact_tree(value, path)
    return redacted


def hidden_keys(config_as_given: Mapping[str, Any]) -> list[str]:
    """The dotted keys whose values the record hides whole, and a resume does not compare."""
    return list(dict.fromkeys(_hidden_in(config_as_given, redact_tree(config_as_given), [])))


def _hidden_in(given: Any, redacted: Any, path: list[str]) -> Iterator[str]:
    if isinstance(redacted, dict):
        for key, item in {_recorded_key(key): item for key, item in given.items()}.items():
            yield from _hidden_in(item, redacted[key], [*path, str(key)])
    elif isinstance(redacted, list):
        for at, (item, shown) in enumerate(zip(given, redacted, strict=True)):
            yield from _hidden_in(
                item, shown, [*path, str(at)] if isinstance(shown, dict) else path
            )
    elif _is_placeholder(redacted) and not _is_placeholder(given):
        yield ".".join(path)


def _is_placeholder(value: Any) -> bool:
    return isinstance(value, str) and value == HIDDEN


def is_secret(path: Sequence[str], value: Any) -> bool:
    """Whether `value` is a secret, judged by itself and by the keys `path` that lead to it."""
    kind = _kind_of(path, is_text=isinstance(value, str))
    if kind is _Name.ORDINARY or isinstance(value, bool):
        return False
    if kind is _Name.PASSWORD or _is_placeholder(value):
        return True
    if isinstance(value, Mapping):
        secret = [is_secret([*path, str(key)], item) for key, item in value.items()]
        return _keys_may_be_secrets(path, value) or (bool(secret) and all(secret))
    if isinstance(value, list | tuple):
        return any(is_secret(path, item) for item in value)
    if not isinstance(value, str):
        small = isinstance(value, int) and abs(value) <= _LARGEST_ORDINARY_NUMBER
        return kind is _Name.CREDENTIAL and not (small or isinstance(value, float | None))
    if _MARKUP.fullmatch(value):
        return kind is _Name.CREDENTIAL and bool(_HIDES_EVEN_MARKUP.fullmatch(_words(path[-1])))
    if kind is _Name.SOME_KEY:
        return bool(_RANDOM.fullmatch(value))
    return kind is _Name.CREDENTIAL or _looks_like_a_credential(value)


def is_secret_variable(name: str, value: str) -> bool:
    """A variable named ACME_TOKEN is hardly ever a model's argument."""
    return _kind_of([name]) >= _Name.AMBIGUOUS or is_secret([name], value)


def _looks_like_a_credential(text: str) -> bool:
    return len(text.split()) == 1 and bool(_PART_OF_A_CREDENTIAL.search(text))


def _keys_may_be_secrets(path: Sequence[str], keys: Iterable[Any]) -> bool:
    return _kind_of(path, is_text=False) >= _Name.CREDENTIAL and not all(
        _PLAIN_NAME.fullmatch(str(key)) for key in keys
    )


def _kind_of(path: Sequence[str], is_text: bool = True) -> _Name:
    """A name speaks for all that stands under it, unless it is as vague as `keys`."""
    kinds = [
        kind
        for depth, (name, kind) in enumerate(map(_judged, ["", *path], path), start=1)
        if (is_text or not _QUANTITY.search(name)) and (kind > _Name.SOME_KEY or depth == len(path))
    ]
    return max(kinds, default=_Name.ORDINARY)


@lru_cache(maxsize=256)
def _judged(parent: str, key: str) -> tuple[str, _Name]:
    """The words of `key`, and what they say."""
    name = "" if parent in _KEYED_BY_THE_USERS_COLUMNS else _words(key)
    if name in ("key", "keys", "tokens"):
        name = f"{_words(parent)}_{name}"
    if _PASSWORD_NAME.search(name):
        return name, _Name.PASSWORD
    if _CREDENTIAL_NAME.search(name):
        return name, _Name.CREDENTIAL
    if _GRANT_NAME.search(name) or _SOME_TOKEN.fullmatch(name):
        return name, _Name.AMBIGUOUS
    return name, _Name.SOME_KEY if _SOME_KEY.fullmatch(name) else _Name.ORDINARY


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
            if len(value) < SHORTEST_VARIABLE or value not in text:
                continue
            secret = is_secret_variable(name, value)
            # PWD and GOOGLE_APPLICATION_CREDENTIALS hold paths.
            if secret and not (value.startswith("/") and os.path.exists(value)):  # noqa: PTH110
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
    kept, done, read = [], 0, 0
    may_be_a_path = _PATH_ALONE.fullmatch(text)
    for setting in _SETTING.finditer(text):
        if setting[2] and text.endswith("/", 0, setting.start()):
            continue  # a folder, as in data/account_key=7/test.csv
        path = [next(filter(None, setting.groups()))]
        # Within a value that was read and kept, only a sure name is worth another reading.
        least = _Name.CREDENTIAL if setting.start() < read else _Name.AMBIGUOUS
        if setting.start() < done or _kind_of(path) < least:
            continue
        if found := _SET_TO.match(text, setting.end(), setting.end() + 10_000):
            value, read = 2 if found[1] else 0, found.end()
            if may_be_a_path and _is_rest_of_a_path(path, found[0]):
                break
            if found[value].lower() not in ("", "true", "false") and is_secret(path, found[value]):
                kept.append(text[done : found.start(value)] + HIDDEN)
                done = found.end(value)
    return "".join(kept) + text[done:]


def _is_rest_of_a_path(name: Sequence[str], value: str) -> bool:
    """Whether `name=value` begins with a folder. Passwords and base64 hold slashes too."""
    if "/" not in value or "://" in value or "," in value:
        return False
    plain = _kind_of(name) < _Name.PASSWORD and not _looks_like_a_credential(value)
    return plain or bool(_DOWN_TO_A_FILE.fullmatch(value))
