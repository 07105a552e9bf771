"""Writes docs/configuration.md from the configuration's own models. A test checks it is current."""

import json
import typing
from collections.abc import Iterator
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from distsess.config import text as config_text
from distsess.config.keys import MAX_NAME, MAX_THREADS, MAX_WORKERS, Config, Named
from distsess.config.resuming import rules_of
from distsess.config.sections import Section
from distsess.tasks.registry import BUILT_IN

PAGE = Path(__file__).with_name("configuration.md")
INTRODUCTION = f"""# Configuration

<!-- Written by docs/generate_configuration.py. Edit the docstrings of the fields instead. -->

A configuration is a YAML file, or `ds.Config(...)` with the same keys. On the command line,
`KEY=VALUE` overrides one: `KEY` is dotted and `VALUE` is YAML. `distsess train CONFIG --dry-run`
prints every key as resolved, since a built-in task brings defaults of its own. Another
`optimizer.name` than the task's drops those under `optimizer`, its rate and clipping too.

- Durations read `500 updates`, `20000 samples`, `2 epochs` or `10 minutes`. Wall time is refused
  where it would change the result.
- `1e-3` is a number everywhere. `2:50:2` and dates are text.
- On resume, a free key may change. A fixed one is part of the recipe, and a change to it is
  [refused unless it is amended](reliability.md#changing-a-run). A task's arguments are all fixed.
- A key that the others leave with no effect is refused or warned of, such as `task.model.heads`
  with an LSTM.
- Relative paths start at the current folder.
- A file and its overrides may hold {config_text.MAX_BYTES:,} bytes and \
{config_text.MAX_VALUES:,} keys and values, nested {config_text.MAX_DEPTH} deep.
  An alias counts as all that it stands for.
- A name may have {MAX_NAME} characters. A run may have {MAX_WORKERS:,} workers, each with \
{MAX_THREADS:,} threads and as many loaders.

| Variable | Does |
|---|---|
| `RAY_ADDRESS`, `MLFLOW_TRACKING_URI` | fill a null `cluster.address` and `tracking.uri` |
| `DISTSESS_CACHE` | where converted data is kept, by default `~/.cache/distsess`. \
Nodes may share it, and `distsess cache` prunes it |
| `AWS_ACCESS_KEY_ID`, `AWS_SECRET_ACCESS_KEY`, `AWS_ENDPOINT_URL` | reach `s3://` |

## Secrets

A secret is stored and shown as `***`. It is never compared at a resume, so it can be rotated.
`submit` and `manifest` refuse one: have the task read it from the environment.

| Hidden | Examples | Kept |
|---|---|---|
| anything but a flag under a password's name, in any case and at any depth | `db_password`, \
`clientSecret`, `credentials` | `password_file`, a table's columns |
| text, and integers of seven digits or more, under a credential's name | `apiKey`, \
`wandb_token`, `token`, `Authorization` | `auth: 0.3`, `token: {{dim: 64}}`, `api_tokens: [<api>]` |
| random-looking text under another `..._token` or `..._key` | `bot_token: 4f9Xk2LmQ8vT` | \
`pooling_token: last`, `client_key: client_id`, `eos_token`, `sort_key` |
| credentials inside text | `s3://ID:KEY@bucket`, `host=db password=...`, a signed URL's signature \
and dates | the rest of the text, and folders such as `data/token=a/` |
| the value of a secret variable, if it is too long to be there by chance | 16 characters, or 12 \
of mixed kinds | `postgres-docs`, when a password is `postgres` |

If an ordinary argument is taken for a secret, give it another name.
"""


def parts_of(annotation: Any) -> Iterator[Any]:
    yield annotation
    for argument in typing.get_args(annotation):
        yield from parts_of(argument)


def keys(section: type[Section], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each dotted key with its field. A table file's options are listed once, under `reader`."""
    section.model_rebuild()
    fields = section.model_fields
    for name, field in fields.items():
        if field.description:
            yield prefix + name, field
        if "reader" in fields and name in ("train", "validation", "test", "splits"):
            continue
        for part in parts_of(field.annotation):
            if isinstance(part, type) and issubclass(part, Section) and part is not Named:
                yield from keys(part, f"{prefix}{name}.")


def sections() -> dict[str, list[tuple[str, Any]]]:
    found: dict[str, list[tuple[str, Any]]] = {}
    for key, field in keys(Config):
        found.setdefault(key.partition(".")[0] if "." in key else "Top level", []).append(
            (key, field)
        )
    for name, path in BUILT_IN.items():
        options = resolve_name(f"{path.partition(':')[0]}:Options")
        found[f"Task `{name}`"] = list(keys(options, "task."))
    return found


def plain(value: Any) -> Any:
    return value.model_dump(exclude_unset=True) if isinstance(value, Section) else str(value)


def choices_of(field: Any) -> list[Any]:
    literals = (p for p in parts_of(field.annotation) if typing.get_origin(p) is typing.Literal)
    return [choice for literal in literals for choice in typing.get_args(literal)]


def on_resume(key: str) -> str:
    if key.startswith("init_from."):  # the recipe holds the weights that these lead to
        return "by content" if key == "init_from.run" else "free"
    rule = dict(rules_of(Config))[key]
    return "fixed" if rule.fixed else f"free without `{rule.fixed_by}`" if rule.fixed_by else "free"


def row(key: str, field: Any) -> str:
    default = "required"
    if not field.is_required():
        value = field.get_default(call_default_factory=True)
        default = "" if isinstance(value, Section) else f"`{json.dumps(value, default=plain)}`"
    text = " ".join(field.description.split())
    if len(choices := choices_of(field)) > 1:
        text += f" One of {', '.join(f'`{choice}`' for choice in choices)}."
    rule = [] if key.startswith("task.") else [on_resume(key)]
    cells = (f"`{key}`", default.replace('"', ""), *rule, text.replace("|", "\\|"))
    return f"| {' | '.join(cells)} |\n"


def heading(title: str) -> str:
    columns = ["Key", "Default", *([] if title.startswith("Task") else ["On resume"]), "Meaning"]
    return f"\n## {title}\n\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|\n"


def page() -> str:
    tables = (
        heading(title) + "".join(row(*entry) for entry in entries)
        for title, entries in sections().items()
    )
    return INTRODUCTION + "".join(tables)


if __name__ == "__main__":
    PAGE.write_text(page())
