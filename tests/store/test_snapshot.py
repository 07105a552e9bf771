import hashlib
import shutil
import threading
from pathlib import Path

import h5py
import pytest
import torch

import distsess as ds
from distsess.control.timeline import Progress
from distsess.engine import memory
from distsess.engine.memory import Reserve
from distsess.engine.weights import captured, unpacked
from distsess.store import manifest
from distsess.store.record import read_run
from distsess.store.snapshot import Snapshot, read_snapshot, write_snapshot
from tests.support.toy import Toy, train

VERSION_1 = Path(__file__).parent / "format-1"


def test_any_state_comes_back_exactly(tmp_path):
    tied = torch.randn(300, 100)
    state = {
        "a": tied,
        "tied": tied,
        "odd/name": torch.randn(3, 2).T.to(torch.bfloat16),
        "mirrored": [z := torch.tensor([1 + 2j]), z.conj()],
        "alike": {1: torch.ones(1), "1": torch.zeros(1), "": torch.ones(2), ".": torch.ones(3)},
        "scalar": torch.tensor(True),
        "empty": torch.zeros(0, 4),
        "eight": torch.ones(2).to(torch.float8_e4m3fn),
        "extra": {3: (None, 2**100, "x\0y"), "$array": [torch.tensor(1j)]},
    }
    weights = captured("model", state)
    write_snapshot(tmp_path / "s", Snapshot(weights, Progress(), {}, {"é": 1}))
    snapshot = read_snapshot(tmp_path / "s", parts=("model",))
    assert repr(unpacked(snapshot.weights, "model")) == repr(state)
    assert torch.equal(unpacked(snapshot.weights, "model")["tied"], tied)
    assert snapshot.assets == {"é": 1}
    assert (tmp_path / "s").stat().st_size < 1.5 * tied.nbytes


def test_a_copy_takes_the_memory_of_the_last_only_once_nothing_shares_that():
    reserve = Reserve()

    def copy_of(value):
        weights = captured("model", torch.full((4, 5), value), lambda _, size: reserve.lend(size))
        return unpacked(weights, "model")

    first = copy_of(1.0)
    address, row = first.data_ptr(), first[2]
    del first
    second = copy_of(2.0)
    assert (row.tolist(), second[2].tolist()) == ([1.0] * 5, [2.0] * 5)
    del row
    squatter = torch.empty(4, 5)  # would take the address, had it gone back to malloc
    assert copy_of(3.0).data_ptr() == address != squatter.data_ptr()


def test_memory_that_is_being_prepared_is_lent_and_then_left_alone():
    reserve, before = Reserve(), threading.active_count()
    reserve.prepare(2**26)
    block = reserve._memory
    loan = reserve.lend(2**26 + 1000)  # the size was an estimate
    assert loan.ctypes.data == block.ctypes.data and threading.active_count() <= before
    loan[:4096] = 1
    reserve.prepare(2**26)
    reserve.stop_preparing()
    assert loan[:4096].all()


class Large(Toy):
    def model(self):
        model = super().model()
        model.wide = torch.nn.Parameter(torch.arange(1_100_001.0), requires_grad=False)
        return model


def test_a_large_model_is_copied_into_prepared_memory_and_stored_whole(tmp_path, monkeypatch):
    touched = []
    monkeypatch.setattr(memory, "_touch", lambda block, _: touched.append(len(block)))
    result = train(tmp_path, Large(validation=0), stop={"max_updates": 2})
    assert touched == [4 * (1_100_001 + 4 * 8 + 9)]
    with h5py.File(result.candidate.path) as file:
        assert torch.equal(torch.from_numpy(file["model/wide"][()]), torch.arange(1_100_001.0))


def test_plain_h5py_reads_the_weights_and_they_give_the_hash(tmp_path):
    result = train(tmp_path, Toy(validation=0), stop={"max_epochs": 1})
    with h5py.File(result.candidate.path) as file:
        assert file.attrs["format_version"] == 2
        assert file["optimizer/state/0.weight/exp_avg"].shape == (8, 3)
        data = b"".join(file["model"][name][()].tobytes() for name in sorted(file["model"]))
    assert hashlib.sha256(data).hexdigest() == result.weights_sha256


@pytest.mark.slow
def test_a_run_of_format_1_opens_and_resumes(tmp_path):
    """It was interrupted inside a window, after a roll-back. Never write it again."""
    run = shutil.copytree(VERSION_1, tmp_path / "stored")
    record = read_run(str(run))
    assert (record.result.state, len(record.result.rollbacks)) == ("interrupted", 1)
    assert set(record.manifest.snapshots) == {"current", "candidate", "centre"}
    assert len(record.history()) > record.result.spent.updates
    assert ds.load(run, Toy())[0].weight.shape == (8, 3)
    resumed, unbroken = (
        train(run, precision="float64"),
        train(tmp_path / "new", precision="float64"),
    )
    assert resumed.rollbacks == unbroken.rollbacks
    assert record.result.time is resumed.time is resumed.incidents is None
    # Another processor may round differently from the one that wrote it.
    values = [[each.value for each in result.validations] for result in (resumed, unbroken)]
    assert values[0] == pytest.approx(values[1], rel=1e-4)


def test_a_newer_format_is_refused_and_not_taken_for_damage(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(manifest, "FORMAT_VERSION", 3)
        train(tmp_path, stop={"max_updates": 2})
    with pytest.raises(ds.InputError, match=r"format version 3.*Upgrade"):
        train(tmp_path)
