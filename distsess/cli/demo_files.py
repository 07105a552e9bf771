"""The demo's configuration, and its corpus: the language reference that every Python ships."""

import json
import re
import zlib
from pathlib import Path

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
  readings: 3    # each verdict is the median of this many consecutive updates
  patience: 0    # roll back to the candidate at the first window that is no better

stop:
  max_annealings: 2
  max_epochs: 12

cluster:
  workers: 2    # 1 trains in this process, without Ray
"""


def demo_files(folder: Path) -> dict[Path, str]:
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
