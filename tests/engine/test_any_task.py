"""What a plain torch loop trains, distsess trains to the same weights and resumes exactly."""

import pytest
import torch
from safetensors.torch import load_file

import distsess as ds
from distsess.config.text import merged
from distsess.engine.buffers import KeptBuffers
from distsess.engine.process_settings import adopt_process_settings, process_settings
from distsess.export.formats import export_run
from tests.engine import kinds
from tests.support.toy import essence, settings, train_on

PLAIN = {
    "batch": {"size": kinds.BATCH, "shuffle": False},
    "optimizer": {"lr": kinds.RATE},
    "stop": {"max_updates": kinds.UPDATES},
    "checkpoint": {"every": None},
    "tracking": {"every": "100 updates"},
}
each_kind = pytest.mark.parametrize("kind", kinds.KINDS)


def go(run, task, workers=1, callbacks=(), **changes):
    changes = merged(merged(PLAIN, dict(task.settings)), changes)
    if workers > 1:
        return train_on(workers, run, task, callbacks, task.hooks(), **changes)
    return ds.TrainingSession(settings(run, **changes), task, callbacks, task.hooks()).train()


def assert_trained_as_by_a_plain_loop(run, kind):
    expected = kinds.plain_loop(kind())
    for ours, theirs in zip(ds.load(run, kind()).parameters(), expected.parameters(), strict=True):
        wide = torch.complex128 if ours.is_complex() else torch.float64
        torch.testing.assert_close(ours.to(wide), theirs.to(wide), rtol=0, atol=kind.tolerance)


@pytest.mark.slow
@each_kind
def test_one_worker_and_a_resume(tmp_path, kind):
    unbroken = go(tmp_path / "unbroken", kind())
    assert_trained_as_by_a_plain_loop(tmp_path / "unbroken", kind)
    for updates in (2, 7):
        go(tmp_path / "resumed", kind(), stop={"max_updates": updates})
    assert go(tmp_path / "resumed", kind()).weights_sha256 == unbroken.weights_sha256


@pytest.mark.slow
@each_kind
def test_two_workers(tmp_path, kind, capsys):
    go(tmp_path, kind(), workers=2)
    assert_trained_as_by_a_plain_loop(tmp_path, kind)
    assert "drifted" not in capsys.readouterr().err


@pytest.mark.slow
@each_kind
def test_reproducible_across_a_resize(tmp_path, kind):
    exact = {"reproducible": True, "batch": {"micro_size": 4}}
    alone = go(tmp_path / "alone", kind(), **exact)
    assert_trained_as_by_a_plain_loop(tmp_path / "alone", kind)
    go(tmp_path / "resized", kind(), workers=3, stop={"max_updates": 7}, **exact)  # one is idle
    assert go(tmp_path / "resized", kind(), **exact).weights_sha256 == alone.weights_sha256


@pytest.mark.slow
def test_thawing_resumes_exactly_on_three_workers(tmp_path):
    unbroken = go(tmp_path / "unbroken", kinds.ThawedInForward(), workers=3)
    go(tmp_path / "resumed", kinds.ThawedInForward(), workers=3, stop={"max_updates": 6})
    resumed = go(tmp_path / "resumed", kinds.ThawedInForward(), workers=3)
    assert resumed.weights_sha256 == unbroken.weights_sha256


@pytest.mark.parametrize(
    "kind", [kinds.ThawedUnderAdagrad, kinds.FollowingTeacher, kinds.TrainAndEvalModes]
)
def test_a_roll_back_rewinds_hooks_flags_and_modes(tmp_path, kind):
    """The candidate is at update 2, and the way on from it is walked twice."""

    class Validated(kind):
        def dataset(self, split):
            return super().dataset("train")

    def back(event):
        if isinstance(event, ds.Validated) and event.spent.updates == 6:
            return ds.Anneal(1.0, roll_back=True)
        return None

    never_better = {"every": "2 updates", "readings": 1, "min_improvement": 9, "patience": None}
    straight = go(tmp_path / "straight", kind())
    changes = {"validation": never_better, "stop": {"max_updates": kinds.UPDATES + 4}}
    result = go(tmp_path / "twice", Validated(), callbacks=[back], **changes)
    assert (len(result.rollbacks), result.weights_sha256) == (1, straight.weights_sha256)


def test_lazy_buffers_train(tmp_path):
    go(tmp_path, kinds.LazyBuffers())
    assert_trained_as_by_a_plain_loop(tmp_path, kinds.LazyBuffers)


def test_a_large_buffer_is_copied_only_once_it_changes():
    buffers = {"table": torch.zeros(2**18), "count": torch.zeros(1)}
    kept = KeptBuffers(lambda: buffers, spare_constants=True)
    for update, touched in enumerate([["count"], ["count"], ["table"], ["table", "count"]]):
        kept.keep()
        assert (sum(map(len, kept._flat.values())) > 1) == (update == 3)
        before = {name: buffer.clone() for name, buffer in buffers.items()}
        for name in touched:
            buffers[name] += torch.nan
        kept.put_back()
        torch.testing.assert_close(buffers, before)
        for name in touched:
            buffers[name] += 1


def test_a_hook_from_yaml_is_part_of_the_recipe(tmp_path):
    class Bare(kinds.ThawedByAHook):
        def hooks(self):
            return []

    go(tmp_path, Bare(), stop={"max_updates": 2})
    named = settings(tmp_path, **PLAIN, hooks=["tests.engine.kinds:ThawOnce"])
    with pytest.raises(ds.InputError, match=r'hooks: null -> \[{"name": "ThawOnce"}\]'):
        ds.TrainingSession(named, Bare()).train()
    ds.TrainingSession(named, Bare()).train(amend=True)
    assert_trained_as_by_a_plain_loop(tmp_path, kinds.ThawedByAHook)


def test_state_that_cannot_be_stored_is_refused_after_one_update(tmp_path):
    class Projected(torch.optim.SGD):
        def step(self):
            steps.append(self.state[self.param_groups[0]["params"][0]].setdefault("way", object()))

    class Task(kinds.Base):
        def optimizer(self, model):
            return Projected(model.parameters())

    steps = []
    with pytest.raises(ds.InputError, match=r"optimizer/state/0\.weight/way: .* not object"):
        go(tmp_path, Task())
    assert len(steps) == 1


@pytest.mark.slow
def test_an_optimiser_that_copies_the_weights_copies_those_of_init_from(tmp_path):
    class Second(kinds.MasterWeights):
        def net(self):
            return ds.load(tmp_path / "first", kinds.Base()).train()

    go(tmp_path / "first", kinds.Base(), stop={"max_updates": 3})
    go(tmp_path / "second", kinds.MasterWeights(), init_from=tmp_path / "first")
    assert_trained_as_by_a_plain_loop(tmp_path / "second", Second)


@pytest.mark.slow
def test_a_thaw_that_only_one_rank_sees_in_evaluation_keeps_the_ranks_in_step(tmp_path):
    class Validated(kinds.ThawedInForward):
        def dataset(self, split):
            return super().dataset("train")[: None if split == "train" else 1]

    validation = {"every": "4 updates", "readings": 1, "patience": None}
    validated = go(tmp_path / "a", Validated(), workers=2, validation=validation)
    assert validated.weights_sha256 == go(tmp_path / "b", kinds.ThawedInForward(), 2).weights_sha256


def test_a_rate_beside_the_tasks_own_optimiser_is_pointed_out(tmp_path, capsys):
    for kind, ignored in ((kinds.Groups, False), (kinds.Wrapper, True)):
        go(tmp_path / kind.__name__, kind(), stop={"max_updates": 1})
        assert ("optimizer.lr will have no effect" in capsys.readouterr().err) == ignored


def test_an_edited_option_of_the_tasks_optimiser_is_pointed_out(tmp_path, capsys):
    class Task(kinds.Base):
        def optimizer(self, model):
            return torch.optim.AdamW(model.parameters(), weight_decay=decay)

    for updates, decay in ((2, 0.1), (4, 0.1), (6, 0.9)):
        go(tmp_path, Task(), stop={"max_updates": updates})
        assert ("another weight_decay" in capsys.readouterr().err) == (decay == 0.9)


@pytest.mark.slow
def test_a_compiled_model_is_exported_under_its_own_names(tmp_path):
    go(tmp_path / "run", kinds.Compiled(), stop={"max_updates": 1})
    export_run(str(tmp_path / "run"), tmp_path / "out", "safetensors", kinds.Compiled())
    names = load_file(tmp_path / "out/model.safetensors").keys()
    assert names == kinds.Base().model().state_dict().keys()


class Redrawn(list):
    def set_epoch(self, epoch):
        self.picks = torch.randint(len(self), [len(self)]).tolist()

    def __getitem__(self, index):
        return super().__getitem__(self.picks[index])


class Resampled(kinds.Base):
    def dataset(self, split):
        return Redrawn(super().dataset(split)) if split == "train" else None


@pytest.mark.slow
def test_set_epoch_may_draw(tmp_path):
    go(tmp_path / "resumed", Resampled(), stop={"max_updates": 6})
    resumed, unbroken = (go(tmp_path / name, Resampled()) for name in ("resumed", "unbroken"))
    assert resumed.weights_sha256 == unbroken.weights_sha256


class Noisy(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad += torch.randn_like(parameter)
        super().step()


class Settled(kinds.Base):
    def measure(self, model, batch):
        assert torch.get_float32_matmul_precision() == "high" and torch.backends.cudnn.benchmark
        assert model[0].weight.dtype == torch.float64
        return super().measure(model, batch)

    def optimizer(self, model):
        return Noisy(model.parameters(), lr=0.01)


@pytest.mark.slow
def test_torchs_settings_and_an_optimisers_draws_are_the_same_on_every_worker(tmp_path):
    before = process_settings()
    torch.set_default_dtype(torch.float64)
    torch.set_float32_matmul_precision("high")
    torch.backends.cudnn.benchmark = True
    try:
        one, two = (go(tmp_path / str(n), Settled(), n, reproducible=True) for n in (1, 2))
    finally:
        adopt_process_settings(before)
    assert essence(one) == essence(two) and process_settings() == before


class Drifting(kinds.Base):
    def measure(self, model, batch):
        if torch.distributed.get_rank() == 1:
            model[2].bias.data.view(torch.int32).bitwise_xor_(1 << 10)
        return super().measure(model, batch)


@pytest.mark.slow
def test_replicas_that_drift_apart_are_named(tmp_path, capsys):
    short = {"stop": {"max_updates": 1}, "batch": {"micro_size": 4}}
    go(tmp_path / "warned", Drifting(), workers=2, **short)
    assert "2.bias on rank 1 differs from rank 0's" in capsys.readouterr().err
    with pytest.raises(ds.RunError, match=r"2\.bias on rank 1 differs.*not stored"):
        go(tmp_path / "exact", Drifting(), workers=2, reproducible=True, **short)
    assert not (tmp_path / "exact/snapshots").exists()
