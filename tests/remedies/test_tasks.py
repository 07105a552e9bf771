"""What a message about a task's optimiser, state, rows or logs says to do is done, in place."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import distsess as ds
from distsess.control.events import Logged
from distsess.store.record import read_run
from tests.engine import kinds
from tests.engine.test_any_task import assert_trained_as_by_a_plain_loop, go
from tests.support.toy import Toy, train

FULL = {"cluster": {"sharding": "full"}}


def test_a_loader_gives_way_to_its_data_set(tmp_path):
    class Mine(kinds.Base):
        def dataset(self, split):
            return (data := super().dataset(split)) and DataLoader(data)

    with pytest.raises(ds.InputError, match="not a loader"):
        go(tmp_path, Mine())
    go(tmp_path, kinds.Base())
    assert_trained_as_by_a_plain_loop(tmp_path, kinds.Base)


def test_a_scheduler_moves_to_the_configuration(tmp_path):
    class Mine(kinds.Base):
        def __init__(self, scheduled=False):
            self._scheduled = scheduled

        def optimizer(self, model):
            sgd = torch.optim.SGD(model.parameters(), lr=0.1)
            return [sgd, torch.optim.lr_scheduler.StepLR(sgd, 4, 0.5)] if self._scheduled else sgd

    class Halving(ds.Hook):
        def after_update(self, model, progress):
            self.scheduler.step()

    class Reference(Mine):
        halving = Halving()

        def hooks(self):
            return [self.halving]

        def plain_optimizers(self, model):
            sgd, self.halving.scheduler = Mine(scheduled=True).optimizer(model)
            return [sgd]

    with pytest.raises(ds.InputError, match=r"goes under optimizer\.schedule"):
        go(tmp_path, Mine(scheduled=True))
    schedule = {"type": "step", "factor": 0.5, "every": "4 updates"}
    go(tmp_path, Mine(), optimizer={"schedule": schedule})
    assert_trained_as_by_a_plain_loop(tmp_path, Reference)


@pytest.mark.parametrize("put_back", [True, False], ids=["put back", "init_from"])
def test_another_number_of_optimisers(tmp_path, put_back):
    def task(*layers):
        def optimizer(self, model):
            return [torch.optim.SGD(model[each].parameters(), lr=0.1) for each in layers]

        return type("Mine", (kinds.Base,), {"optimizer": optimizer})()

    go(old := tmp_path / "old", task(0, 2), stop={"max_updates": 2})
    with pytest.raises(ds.InputError, match="Put it back, or start a new run"):
        go(old, task(2))
    result = go(old, task(0, 2)) if put_back else go(tmp_path / "new", task(2), init_from=old)
    assert result.spent.updates == kinds.UPDATES


def test_a_group_added_part_way_is_given_from_the_start(tmp_path):
    class Early(kinds.ThawedByAHook):
        def optimizer(self, model):
            return torch.optim.SGD(model.parameters(), lr=0.1)

    class Late(kinds.ThawedByAHook):
        def optimizer(self, model):
            self._sgd = torch.optim.SGD(model[2].parameters(), lr=0.1)
            return self._sgd

        def measure(self, model, batch):
            if model[0].weight.requires_grad and len(self._sgd.param_groups) == 1:
                self._sgd.add_param_group({"params": model[0].parameters()})
            return super().measure(model, batch)

    with pytest.raises(ds.InputError, match="Give it the frozen ones from the start"):
        go(tmp_path, Late())
    go(tmp_path, type("Late", (Early,), {})())
    assert_trained_as_by_a_plain_loop(tmp_path, Early)


def test_state_that_would_need_a_pickle_is_turned_into_data(tmp_path):
    class Ranges(ds.Hook):
        seen = range(0)

        def after_update(self, model, progress):
            self.seen = range(len(self.seen) + 1)

        def state_dict(self):
            return {"seen": self.seen}

    class Counts(Ranges):
        def state_dict(self):
            return {"seen": len(self.seen)}

        def load_state_dict(self, state):
            self.seen = range(state["seen"])

    def task(hook):
        return type("Mine", (kinds.Base,), {"hooks": lambda self: [hook]})()

    with pytest.raises(ds.InputError, match="state_dict turn it into those"):
        go(tmp_path, task(Ranges()))
    go(tmp_path, task(Counts()), stop={"max_updates": 2})
    go(tmp_path, task(resumed := Counts()))
    assert len(resumed.seen) == kinds.UPDATES


def test_ragged_rows_are_given_as_a_list(tmp_path):
    lengths = []

    def task(form):
        class Mine(Toy):
            def measure(self, model, batch):
                square = torch.ones(len(batch[0]), len(batch[0]))
                return super().measure(model, batch) | {"rows": ds.Rows(form(square))}

            def summarize(self, sums):
                if "rows" in sums:
                    lengths.append([len(row) for row in sums["rows"].values])
                return {"loss": sums["loss"].mean}

        return Mine()

    brief = {"stop": {"max_updates": 1}, "validation": {"batch_size": 5, "readings": 1}}
    with pytest.raises(ds.InputError, match="give ragged ones as a list"):
        train(tmp_path, task(torch.clone), **brief)
    train(tmp_path, task(torch.Tensor.tolist), **brief)
    assert [5] * 10 + [3] * 3 in lengths


@pytest.mark.parametrize(
    ("given", "message", "remedy"),
    [
        ([("a", 1), ("a", 2)], "give each its own", [("a", 1), ("b", 2)]),
        ([("a", 1), ("a", 2)], "rows of a table", [("a", [{"n": 1}, {"n": 2}])]),
        ([("train/a", 1)], "choose another", [("mine/a", 1)]),
        ([("a", {"b": 1, "c": 2})], r"a list of ds\.Log", [("b", 1), ("c", 2)]),
        ([("a", [1, 2])], r"give \{name: list\}", [("a", {"n": [1, 2]})]),
    ],
)
def test_a_log(tmp_path, given, message, remedy):
    def logged(pairs):
        def report(event):
            return [ds.Log(*pair) for pair in pairs] if isinstance(event, ds.EpochEnded) else None

        go(tmp_path, kinds.Base(), callbacks=[report])
        history = read_run(str(tmp_path)).history()
        return {each.name for each in history if isinstance(each, Logged)}

    with pytest.raises(ds.InputError, match=message):
        logged(given)
    assert logged(remedy) == {name for name, _ in remedy}


def test_a_compiled_model_is_sharded_once_each_block_is_compiled(tmp_path):
    class ByBlock(kinds.Base):
        def net(self):
            first, tanh, last = super().net()
            first, last = (torch.compile(each, backend="eager") for each in (first, last))
            return nn.Sequential(first, tanh, last)

    with pytest.raises(ds.InputError, match=r"Wrap each block in torch\.compile"):
        go(tmp_path, kinds.Compiled(), **FULL)
    go(tmp_path, ByBlock(), workers=2, **FULL)
    assert_trained_as_by_a_plain_loop(tmp_path, ByBlock)


def clamp(layer, *_):
    with torch.no_grad():
        layer.weight.clamp_(-0.2, 0.2)


def clamp_data(layer):
    layer.weight.data[-1].clamp_(-0.2, 0.2)  # in the last rank's rows alone


def replace_data(layer):
    layer.weight.data = layer.weight.data.clamp(-0.2, 0.2)


def freeze(layer, *_):
    layer.weight.requires_grad_(False)


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize(
    ("change", "in_pre_hook"),
    [(clamp, False), (clamp, True), (clamp_data, False), (replace_data, False), (freeze, True)],
)
def test_a_change_to_sharded_weights_moves_to_a_hook(tmp_path, change, in_pre_hook, workers):
    class Changing(nn.Linear):
        def forward(self, x):
            if not in_pre_hook:
                change(self)
            return super().forward(x)

    class InForward(kinds.Base):
        def net(self):
            first = Changing(4, 8)
            if in_pre_hook:
                first.register_forward_pre_hook(change)
            return nn.Sequential(first, nn.Tanh(), nn.Linear(8, 1))

    class Change(ds.Hook):
        def before_update(self, model, progress):
            change(model[0])

    class InHook(kinds.Base):
        def hooks(self):
            return [Change()]

    with pytest.raises(ds.InputError, match=r"freezes or thaws 0\.weight, .* in a ds\.Hook"):
        go(tmp_path, InForward(), workers, **FULL)
    go(tmp_path, InHook(), workers, **FULL)
    assert_trained_as_by_a_plain_loop(tmp_path, InHook)


@pytest.mark.parametrize(
    ("frozen", "cause"), [(1, "have frozen different weights"), (2, "between two micro-batches")]
)
def test_a_thaw_between_micro_batches_moves_to_a_hook(tmp_path, frozen, cause):
    class InMeasure(kinds.Base):
        def measure(self, model, batch):
            leading = [x for x, _ in self.dataset("train")[: 2 * frozen]]
            model[0].bias.requires_grad_(not any(batch[0][0].equal(x) for x in leading))
            return super().measure(model, batch)

    split = FULL | {"batch": {"micro_size": 2}}
    with pytest.raises(ds.InputError, match=rf"{cause}.* in a ds\.Hook"):
        go(tmp_path, InMeasure(), workers=2, **split)
    go(tmp_path, kinds.ThawedByAHook(), workers=2, **split)
    assert_trained_as_by_a_plain_loop(tmp_path, kinds.ThawedByAHook)
