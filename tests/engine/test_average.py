"""`validation.average`, against a plain loop that keeps every state and weighs them at the end."""

import math
import os
import signal

import pytest
import torch

import distsess as ds
from distsess.config.text import merged
from distsess.engine import guard
from distsess.engine.average import Average
from distsess.engine.state import TrainState
from distsess.store.record import read_run
from distsess.tracking.picture import draw
from tests.launch.test_regrouping import survive
from tests.support.toy import Toy, essence, settings, train, train_on

AVERAGED = {"validation": {"average": True}}
UPDATES, BATCH = 30, 8
STRAIGHT = {
    "validation": {"average": True, "readings": 1, "every": f"{UPDATES} updates"},
    "batch": {"size": BATCH, "shuffle": False},
    "optimizer": {"name": "sgd", "lr": 0.1},
    "stop": {"max_updates": UPDATES, "max_epochs": None},
}


class Normalised(ds.Task):
    """With a frozen layer, a mask that is trained, and optionally a sample that is not finite."""

    def __init__(self, dtype=torch.float64, spoilt=None):
        self.dtype, self.spoilt = dtype, spoilt

    def model(self):
        torch.manual_seed(0)
        frozen = torch.nn.Linear(3, 3).requires_grad_(False)
        layers = frozen, torch.nn.Linear(3, 5), torch.nn.BatchNorm1d(5), torch.nn.Linear(5, 3)
        model = torch.nn.Sequential(*layers)
        model.mask = torch.nn.Parameter(torch.tensor([0.0, 0.0, -math.inf]))
        return model.to(self.dtype)

    def dataset(self, split):
        count = UPDATES * BATCH if split == "train" else 24
        x = torch.randn(count, 3, generator=torch.Generator().manual_seed(len(split)))
        labels = (x.sum(1) > 0).long()
        if self.spoilt is not None and split == "train":
            x[self.spoilt] = math.nan
        return torch.utils.data.TensorDataset(x.to(self.dtype), labels)

    def measure(self, model, batch):
        x, y = batch
        loss = torch.nn.functional.cross_entropy(model(x) + model.mask, y, reduction="sum")
        return {"loss": ds.Sum(loss, len(y))}


def states_of(task):
    """After each update that is taken, by its number."""
    model, states = task.model(), {}
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
    for update, batch in enumerate(torch.utils.data.DataLoader(task.dataset("train"), BATCH), 1):
        if batch[0].isfinite().all():
            optimizer.zero_grad()
            (task.measure(model, batch)["loss"].total / BATCH).backward()
            optimizer.step()
            states[update] = {name: value.clone() for name, value in model.state_dict().items()}
    return states


def weighed(states):
    """Polynomial-decay averaging gives update t of T the weight C(t + 8, 9) / C(T + 9, 10)."""
    weights = {t: math.comb(t + 8, 9) / math.comb(UPDATES + 9, 10) for t in range(1, UPDATES + 1)}
    for skipped in weights.keys() - states.keys():  # the earlier ones keep what it would have taken
        weights |= {t: weights[t] * (skipped + 9) / (skipped - 1) for t in range(1, skipped)}
    return {
        name: sum(weights[t] * state[name].double() for t, state in states.items())
        for name in states[UPDATES]
        if not name.endswith("num_batches_tracked")
    }


def loss_of(task, state, split):
    (model := task.model().eval()).load_state_dict(state, strict=False)
    total = task.measure(model, task.dataset(split).tensors)["loss"]
    return total.total.item() / total.count


def verdicts(run_dir):
    return [e for e in read_run(str(run_dir)).history() if isinstance(e, ds.Validated)]


@pytest.mark.parametrize("runs_ahead", [False, True], ids=["cpu", "as on a gpu"])
@pytest.mark.parametrize("spoilt", [None, 200])
def test_the_candidate_its_reading_and_the_test_are_of_the_average(
    tmp_path, monkeypatch, runs_ahead, spoilt
):
    monkeypatch.setattr(guard, "runs_ahead", lambda device: runs_ahead)
    result = train(tmp_path, task := Normalised(spoilt=spoilt), **STRAIGHT)
    expected = weighed(states := states_of(task))
    found = ds.load(str(tmp_path), task=task).state_dict()
    assert len(result.skipped) == bool(spoilt)
    torch.testing.assert_close({name: found[name] for name in expected}, expected)
    assert torch.equal(found["0.weight"], states[1]["0.weight"])
    assert result.candidate.value == pytest.approx(loss_of(task, expected, "validation"))
    assert result.test["loss"] == pytest.approx(loss_of(task, expected, "test"))
    unaveraged = verdicts(tmp_path)[0].metrics["unaveraged"]["loss"]
    assert unaveraged == pytest.approx(loss_of(task, states[UPDATES], "validation"))


def test_training_itself_is_unchanged(tmp_path):
    def losses(name, average):
        train(tmp_path / name, validation={"average": average, "patience": None})
        history = read_run(str(tmp_path / name)).history()
        return [event.metrics for event in history if isinstance(event, ds.Trained)]

    assert losses("with", True) == losses("without", False)


def in_pieces(run_dir, task, ends, **changes):
    """Interrupted at each of `ends`."""

    def interrupt(event):
        if isinstance(event, ds.Trained) and event.spent.updates in ends:
            os.kill(os.getpid(), signal.SIGTERM)

    for _ in ends:
        assert train(run_dir, task, [interrupt], **changes).state == "interrupted"
    return train(run_dir, task, **changes)


def test_half_precision_keeps_steps_that_are_too_small_for_it():
    average, weight = Average(()), torch.ones(1, dtype=torch.bfloat16)
    for update in range(10_000, 10_100):
        average.move({"w": weight + (update > 10_000)}, update, torch.tensor(False), False)
    left = math.prod((update - 1) / (update + 9) for update in range(10_001, 10_100))
    assert average.values["w"].item() == pytest.approx(2 - left, rel=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_resumes_exactly(tmp_path, dtype):
    unbroken = train(tmp_path / "a", Normalised(dtype), **STRAIGHT)
    assert essence(in_pieces(tmp_path / "b", Normalised(dtype), (7, 22), **STRAIGHT)) == essence(
        unbroken
    )
    found = ds.load(str(tmp_path / "a"), task=Normalised(dtype)).state_dict()
    assert {value.dtype for value in found.values()} == {dtype, torch.int64}


def test_a_roll_back_rewinds_it(tmp_path):
    """With nothing annealed, the second way from the candidate must be the first over again."""

    def go_back_once(event):
        if isinstance(event, ds.Trained) and event.spent.updates == 26:
            return ds.Anneal(1.0, roll_back=True)
        return None

    changes = merged(STRAIGHT, {"validation": {"every": "10 updates"}})
    train(tmp_path / "a", Normalised(), **changes)
    changes = merged(changes, {"stop": {"max_updates": UPDATES + 6}})
    result = train(tmp_path / "b", Normalised(), [go_back_once], **changes)
    assert [(back.spent_updates, back.to_update) for back in result.rollbacks] == [(26, 20)]
    assert [v.metrics for v in verdicts(tmp_path / "b")] == [
        v.metrics for v in verdicts(tmp_path / "a")
    ]


def test_it_is_part_of_the_recipe_and_an_amendment_keeps_the_candidate_as_it_was(tmp_path):
    def go(name, average, updates, amend=False):
        changes = {"validation": {"average": average, "min_improvement": 10.0}}
        changes = merged(merged(STRAIGHT, changes), {"stop": {"max_updates": updates}})
        return ds.TrainingSession(settings(tmp_path / name, **changes), Normalised()).train(
            amend=amend
        )

    for first in (True, False):
        before = go(str(first), first, 20)
        with pytest.raises(ds.InputError, match=r"validation\.average"):
            go(str(first), not first, 25)
        after = go(str(first), not first, 25, amend=True)
        assert (after.candidate.value, after.test) == (before.candidate.value, before.test)
    (_, off), (_, on) = (verdicts(tmp_path / name) for name in ("True", "False"))
    assert off.value == on.metrics["unaveraged"]["loss"] != on.value


class Freezes(Normalised):
    def __init__(self, frozen):
        super().__init__()
        self.frozen = frozen

    def model(self):
        (model := super().model())[1].requires_grad_(not self.frozen)
        return model


def test_an_amendment_may_freeze_a_weight_that_has_an_average(tmp_path):
    def go(frozen, updates):
        changes = merged(STRAIGHT, {"stop": {"max_updates": updates}})
        task = {"name": f"{__name__}:Freezes", "frozen": frozen}
        return ds.TrainingSession(settings(tmp_path, task=task, **changes)).train(amend=frozen)

    before = go(False, 20)
    assert go(True, 20).test == before.test
    assert go(True, 30).candidate.value < before.candidate.value
    found = ds.load(str(tmp_path), task=Freezes(True))[1].weight
    torch.testing.assert_close(found, states_of(Normalised())[20]["1.weight"])


def test_an_entry_that_stops_being_infinite_is_averaged_from_then_on():
    average = Average({"mask"})
    for update, entry in enumerate([-math.inf, -math.inf, 1.0, 14.0], 1):
        average.move({"mask": torch.tensor([entry])}, update, torch.tensor(False), False)
    assert average.values["mask"].item() == pytest.approx(1 + 13 * 10 / 13)


class Merges(torch.nn.Linear):
    """As loralib's layers add their adapter to the frozen weight for evaluation."""

    def __init__(self):
        super().__init__(1, 1, bias=False)
        self.weight.requires_grad_(False).fill_(1.0)
        self.adapter = torch.nn.Parameter(torch.zeros(1, 1))

    def train(self, mode=True):
        self.weight += (self.training - mode) * self.adapter.detach()
        return super().train(mode)


def test_a_layer_that_merges_for_evaluation_takes_out_the_average_that_it_put_in(tmp_path):
    state = TrainState(Toy(), model := Merges(), settings(tmp_path).optimizer, (), averages=True)
    for update, value in enumerate([0.0, 11.0], 1):
        model.adapter.detach().fill_(value)
        state.note_update(update, torch.tensor(False), False)
    with pytest.raises(ConnectionError), state.evaluating():
        assert model.eval().weight.item() == pytest.approx(11)
        raise ConnectionError("a lost peer cuts the pass short")
    assert model.train().weight.item() == pytest.approx(1)


class Tied(Normalised):
    """The frozen layer stands twice, under two names."""

    def model(self):
        (model := super().model()).append(torch.nn.Linear(3, 3, bias=False))
        model[4].weight = model[0].weight
        return model


class Thaw(ds.Hook):
    def __init__(self):
        self.states = {}

    def before_update(self, model, progress):
        model[0].requires_grad_(progress.updates >= 12)

    def after_update(self, model, progress):
        self.states[progress.updates] = {n: v.clone() for n, v in model.state_dict().items()}


def test_a_tied_weight_that_thaws_joins_with_its_first_step_and_resumes(tmp_path):
    thaw = Thaw()
    for updates in (8, 20, UPDATES):
        changes = merged(STRAIGHT, {"stop": {"max_updates": updates}})
        ds.TrainingSession(settings(tmp_path, **changes), Tied(), hooks=[thaw]).train()
    joined = {name: thaw.states[13][name] for name in ("0.weight", "0.bias", "4.weight")}
    expected = weighed({t: s | (joined if t < 13 else {}) for t, s in thaw.states.items()})
    found = ds.load(str(tmp_path), task=Tied()).state_dict()
    torch.testing.assert_close({name: found[name] for name in expected}, expected)


def test_without_validation_the_result_is_the_average_and_another_run_starts_from_it(tmp_path):
    train(
        tmp_path / "a",
        Normalised(),
        **merged(STRAIGHT, {"validation": {"every": None, "per_epoch": 0}}),
    )
    still = {"optimizer": {"lr": 1e-30}, "stop": {"max_updates": 1}}
    train(tmp_path / "b", Normalised(), init_from=str(tmp_path / "a"), **merged(STRAIGHT, still))
    found = ds.load(str(tmp_path / "b"), task=Normalised())[1].weight
    torch.testing.assert_close(found, weighed(states_of(Normalised()))["1.weight"])


def test_a_schedule_free_optimiser_is_refused_and_trains_without(tmp_path):
    class WithModes(torch.optim.SGD):
        train = eval = lambda self: None

    class Free(Toy):
        def optimizer(self, model):
            return WithModes(model.parameters(), lr=0.1)

    with pytest.raises(ds.InputError, match=r"validation\.average.*Turn it off"):
        train(tmp_path, Free(), **AVERAGED)
    assert train(tmp_path, Free(), stop={"max_epochs": 1}).state == "finished"


@pytest.mark.slow
def test_the_report_shows_what_it_gained(tmp_path):
    result = train(tmp_path, Normalised(), **STRAIGHT)
    (verdict,) = verdicts(tmp_path)
    panel = draw("run", read_run(str(tmp_path)).history(), result).axes[0]
    gain = f"from {verdict.metrics['unaveraged']['loss']:.5g} to {verdict.value:.5g}"
    assert gain in panel.get_title("left") and "unaveraged" in panel.get_legend_handles_labels()[1]


@pytest.mark.slow
@pytest.mark.parametrize("sharding", [None, "full"])
def test_a_reproducible_run_is_the_same_however_it_is_resized(tmp_path, sharding):
    changes = merged(STRAIGHT, {"reproducible": True, "cluster": {"sharding": sharding}})
    changes = merged(changes, {"validation": {"every": "10 updates"}, "batch": {"micro_size": 4}})
    task = Normalised(torch.float32)
    unbroken = train(tmp_path / "a", task, **changes)
    for workers, updates in ((2, 10), (1, 20), (3, 30)):
        so_far = merged(changes, {"stop": {"max_updates": updates}})
        result = train_on(workers, tmp_path / "b", task, **so_far)
    assert essence(result) == essence(unbroken)
    assert [v.metrics for v in verdicts(tmp_path / "b")] == [
        v.metrics for v in verdicts(tmp_path / "a")
    ]


@pytest.mark.slow
def test_survivors_keep_it_and_pass_it_to_a_replacement(tmp_path):
    deaths = {("exchange", 14): 0}
    _, repeated = survive(tmp_path, deaths, workers=2, reproducible=True, **AVERAGED)
    assert not repeated


@pytest.mark.slow
def test_shards_take_over_an_average_that_was_stored_whole_and_give_it_back(tmp_path):
    changes = merged(STRAIGHT, {"validation": {"every": "10 updates"}})
    train_on(2, tmp_path / "a", Normalised(), **changes)
    for sharding, updates in ((None, 10), ("full", 20), (None, 30)):
        now = {"cluster": {"sharding": sharding}, "stop": {"max_updates": updates}}
        train_on(2, tmp_path / "b", Normalised(), **merged(changes, now))
    values = [[verdict.value for verdict in verdicts(tmp_path / name)] for name in "ab"]
    assert values[1] == pytest.approx(values[0], rel=1e-9)


@pytest.mark.slow
def test_both_exports_of_an_adapter_hold_the_average(tmp_path):
    from distsess.export.formats import export_run
    from tests.tasks.causal_lm import test_runs as runs  # skips where peft is missing

    task = runs.arguments(tmp_path, lora={"rank": 4})
    result = runs.train(tmp_path / "run", task, validation={"average": True, "readings": 1})
    (verdict,) = verdicts(tmp_path / "run")
    assert verdict.value != pytest.approx(verdict.metrics["unaveraged"]["perplexity"], rel=1e-3)
    tokenizer = runs.transformers.AutoTokenizer.from_pretrained(task["model"])
    readers = {
        "peft": runs.peft.AutoPeftModelForCausalLM.from_pretrained,
        "huggingface": runs.load_base,
    }
    for kind, read in readers.items():
        export_run(str(tmp_path / "run"), tmp_path / kind, kind)
        loss = runs.library_loss(read(tmp_path / kind), tokenizer, runs.HELD_OUT)[0]
        assert loss.exp().item() == pytest.approx(result.candidate.value, rel=1e-4)
