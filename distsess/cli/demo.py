"""`distsess demo`. Its corpus is the language reference that every Python ships."""

import json
import re
import shlex
import sys
import zlib
from pathlib import Path
from typing import Annotated

import typer

from distsess.cli.train import train
from distsess.errors import InputError

_CONFIG = """\
# A small language model of Python's reference manual. Edit anything, then run
#   distsess train {config} --fresh
# Paths start at the folder that you run the command in.
run_dir: {run_dir}    # the run's whole state; the same command resumes from it
seed: 1

task:
  name: language_model
  train: {train}    # one sentence a line
  validation: {validation}
  test: {test}
  sequence_length: 40
  vocabulary: {{min_count: 2}}    # rarer words become <unk>
  model:
    type: lstm    # or gru, or transformer
    embedding: 96
    hidden: 96
    dropout: 0.1
    tie_weights: true

batch:
  size: 32    # over all workers

optimizer:
  name: adamw
  lr: 0.02    # bold on purpose: when learning stalls, the run goes back and halves it

validation:
  per_epoch: 1
  average: true    # judge and keep a running average of the weights
  readings: 3    # each verdict is the median of this many consecutive updates
  patience: 0    # roll back to the candidate at the first window that is no better

stop:
  max_annealings: 2
  max_epochs: 12

cluster:
  workers: 2    # 1 trains in this process, without Ray
"""
_NEXT = """
Try next:
  distsess status {run}
      what the run decided, and why
  distsess sample {run} --prefix "the function"
      text from the model
  distsess report {run}
      a picture of the run
  distsess train {config} --fresh
      again after an edit; press Ctrl-C on the way, then leave out --fresh to resume"""


def demo(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to write.")] = Path("demo"),
) -> None:
    """Train a small language model on two workers. Its configuration is yours to edit."""
    from distsess.config.keys import Config

    contents = _files(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, content in contents.items():
            if path.exists():
                print(f"Keeping your {path}", file=sys.stderr)
            else:
                path.write_text(content, encoding="utf-8")
                print(f"Wrote {path}", file=sys.stderr)
    except OSError as error:
        raise InputError(f"{folder}: cannot write the demo there: {error.strerror}") from None

    config = next(iter(contents))
    train(config)
    run = Config.from_yaml(config).run_dir
    print(_NEXT.format(run=shlex.quote(run), config=shlex.quote(str(config))), file=sys.stderr)


def _files(folder: Path) -> dict[Path, str]:
    """The content of each file, the configuration first."""
    splits: dict[str, list[str]] = {"train": [], "validation": [], "test": []}
    for sentence in _sentences():
        tenth = zlib.crc32(sentence.encode()) % 10
        splits[{0: "validation", 1: "test"}.get(tenth, "train")].append(f"{sentence}\n")
    paths = {split: folder / f"{split}.txt" for split in splits}
    paths |= {"config": folder / "config.yaml", "run_dir": folder / "run"}
    quoted = {key: json.dumps(str(path), ensure_ascii=False) for key, path in paths.items()}
    texts = {paths[split]: "".join(lines) for split, lines in splits.items()}
    return {paths["config"]: _CONFIG.format(**quoted), **texts}


def _sentences() -> list[str]:
    """Each once: topics quote one another, and a repeat would leak from one split to the next."""
    from pydoc_data.topics import topics

    sentences = []
    for paragraph in re.split(r"\n\s*\n", "\n\n".join(topics.values())):
        for sentence in re.split(r"(?<=\.)\s+(?=[A-Z])", paragraph.strip()):
            if re.fullmatch(r"[A-Z][^|=]*[.:]", sentence):  # prose, not a table, heading or code
                sentences.append(" ".join(re.findall(r"\w+(?:[-\u2019]\w+)*|[,.:;]", sentence)))
    return list(dict.fromkeys(sentence.lower() for sentence in sentences))
