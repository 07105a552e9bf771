"""Trains for a moment, exports, and takes away everything but the export."""

import pickletools
import shutil
import zipfile

import distsess as ds
from distsess.export.formats import export_run


def train(folder, task, **changes):
    own = isinstance(task, ds.Task)
    config = ds.Config(
        run_dir=folder / "run",
        task=None if own else task,
        stop={"max_updates": 3},
        validation={"readings": 1},
        tracking={"enabled": False},
        **changes,
    )
    ds.TrainingSession(config, task=task if own else None).train()
    return config.run_dir


def export_alone(folder, out, format, task=None):
    export_run(str(folder / "run"), out, format, task)
    shutil.rmtree(folder)
    assert not any(map(_is_a_pickle, _contents(out)))
    return str(out)


def _contents(folder):
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                yield from map(archive.read, archive.namelist())
        else:
            yield path.read_bytes()


def _is_a_pickle(content):
    """Also true of an archive within an archive, which is what `torch.save` writes."""
    try:
        return content.startswith(b"PK") or next(pickletools.genops(content))[0].name == "PROTO"
    except ValueError:
        return False
