"""The shell command of a Ray job: `distsess train`, with its whole configuration inside."""

import re
import shlex
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

import yaml

from distsess.config.keys import Config
from distsess.errors import InputError
from distsess.files import is_remote
from distsess.redaction import redact_tree

MAX_BYTES = 100_000  # Linux takes 128 KiB in one argument, and KubeRay adds to the command
_PLAIN = re.compile(r"[A-Za-z/_][\w./:-]*|\d+ [a-z]+", re.ASCII)


def entrypoint(config: Config, program: str = "distsess train /dev/stdin") -> str:
    """Gives `program` the configuration as its input, unless it would leak a secret or be lost."""
    if config.task is None:
        raise InputError("task: this key is required")
    given = config.given()
    # The job must train on its own cluster. An address here would override its RAY_ADDRESS, and it
    # inherits the variables of any srun or torchrun that started that cluster.
    given["cluster"] = given.get("cluster", {}) | {"launcher": "none"}
    given["cluster"].pop("address", None)
    _refuse_secrets(given)
    _refuse_what_would_be_lost(config)
    command = shlex.join(["bash", "-c", f'exec {program} <<<"$0"', "\n" + _as_inert_yaml(given)])
    if len(command) > MAX_BYTES:
        raise InputError(f"the configuration is larger than a job's limit of {MAX_BYTES:,} bytes")
    return command


def _refuse_secrets(given: dict[str, Any]) -> None:
    if keys := list(_keys_with_secrets(given, redact_tree(given))):
        raise InputError(
            f"{', '.join(keys)}: holds a secret, and a job's configuration is shown to everyone "
            "who can list jobs. Set it in the cluster's environment instead, as "
            "AWS_SECRET_ACCESS_KEY or MLFLOW_TRACKING_PASSWORD for example. If it is no secret, "
            "give the argument another name"
        )


def _keys_with_secrets(given: Any, redacted: Any, key: str = "") -> Iterator[str]:
    if isinstance(given, dict) and isinstance(redacted, dict) and given.keys() == redacted.keys():
        for name, value in given.items():
            yield from _keys_with_secrets(value, redacted[name], f"{key}.{name}")
    elif _as_inert_yaml(given) != _as_inert_yaml(redacted):
        yield key.removeprefix(".")


def _refuse_what_would_be_lost(config: Config) -> None:
    reason = "a job starts in a temporary folder, so a relative path would be lost with it"
    folders = {"run_dir": config.run_dir, "tracking.tensorboard": config.tracking.tensorboard}
    for key, folder in folders.items():
        if folder and not is_remote(folder) and not PurePosixPath(folder).is_absolute():
            raise InputError(
                f"{key}: {reason} (got {folder!r}). Give an s3:// URI or an absolute path "
                "that every node sees"
            )
    uri = config.tracking.uri
    if config.tracking.enabled and uri and re.match(r"sqlite:///[^/]", uri):
        raise InputError(f"tracking.uri: {reason} (got {uri!r}). Give an MLflow server's URL")


class _Dumper(yaml.SafeDumper):
    """Puts all but the plainest text in double quotes, where any character can be escaped."""

    def ignore_aliases(self, data: Any) -> bool:
        return True  # or a list that is given twice would differ from its redacted copy

    def choose_scalar_style(self) -> str:
        style = super().choose_scalar_style()
        return '"' if style == "'" else style


_Dumper.add_representer(
    str,
    lambda dumper, text: dumper.represent_scalar(
        "tag:yaml.org,2002:str", text, style=None if _PLAIN.fullmatch(text) else '"'
    ),
)


def _as_inert_yaml(data: Any) -> str:
    """Kubernetes expands `$(NAME)` in a command even inside shell quotes, so no `$` is left."""
    text = yaml.dump(data, Dumper=_Dumper, sort_keys=False, width=MAX_BYTES)
    return text.replace("$", r"\x24").replace("'", r"\x27")
