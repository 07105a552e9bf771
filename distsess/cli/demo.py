import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from distsess.cli.demo_files import demo_files
from distsess.cli.train import train
from distsess.errors import InputError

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
    """Write a small corpus and an editable config, and train on two workers."""
    from distsess.config.keys import Config

    contents = demo_files(folder)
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
