"""Tasks that a plain torch loop trains and `torch.save` stores, and that loop."""

import copy
import dataclasses
import io
from collections import Counter, UserDict, deque

import numpy as np
import torch
from torch import nn

import distsess as ds

UPDATES, BATCH, RATE = 12, 8, 0.02


class Base(ds.Task):
    tolerance = 1e-5
    settings = ()

    def hooks(self):
        return []

    def net(self):
        return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))

    def model(self):
        torch.manual_seed(0)
        return self.net()

    def dataset(self, split):
        x = torch.arange(128.0).view(32, 4).mul(1.7).sin()
        return list(zip(x, x.sum(1, keepdim=True).cos(), strict=True)) if split == "train" else None

    def measure(self, model, batch):
        x, y = batch
        return {"loss": ds.Sum((model(x) - y).square().sum(), len(y))}

    def plain_optimizers(self, model):
        given = self.optimizer(model) or torch.optim.AdamW(model.parameters(), lr=RATE)
        return given if isinstance(given, list) else [given]

    def plain_batch(self, samples):
        return self.collate(samples)


@dataclasses.dataclass
class At:
    updates: int


def plain_loop(task):
    model, data, hooks = task.model(), task.dataset("train"), task.hooks()
    optimizers = task.plain_optimizers(model)
    moded = [each for each in optimizers if hasattr(each, "eval")]
    for optimizer in moded:
        optimizer.train()
    for update in range(UPDATES):
        for hook in hooks:
            hook.before_update(model, At(update))
        first = update * BATCH % len(data)
        loss = task.measure(model, task.plain_batch(data[first : first + BATCH]))["loss"]
        model.zero_grad()
        (loss.total / loss.count).backward()
        for optimizer in optimizers:
            optimizer.step()
        for hook in hooks:
            hook.after_update(model, At(update + 1))
    for optimizer in moded:
        optimizer.eval()
    torch.save([model.state_dict(), *(each.state_dict() for each in optimizers)], io.BytesIO())
    return model


def by_shape(model):
    return [[p for p in model.parameters() if (p.ndim == 2) == kind] for kind in (True, False)]


class TwoOptimisers(Base):
    def optimizer(self, model):
        matrices, others = by_shape(model)
        return [torch.optim.RMSprop(matrices, lr=0.01), torch.optim.Adam(others, lr=0.03)]


class Groups(Base):
    def optimizer(self, model):
        matrices, others = by_shape(model)
        return [{"params": iter(matrices)}, {"params": others, "lr": 0.1, "weight_decay": 0.0}]

    def plain_optimizers(self, model):
        return [torch.optim.AdamW(self.optimizer(model), lr=RATE)]


class Driver(torch.optim.Optimizer):
    """Leaves `state_dict` to torch, which knows nothing of what it drives."""

    def __init__(self, parts):
        self.parts = parts
        super().__init__([group for part in parts for group in part.param_groups], {})

    def step(self):
        for part in self.parts:
            part.step()


class SavingDriver(Driver):
    def state_dict(self):
        return {"parts": [part.state_dict() for part in self.parts]}

    def load_state_dict(self, state):
        for part, saved in zip(self.parts, state["parts"], strict=True):
            part.load_state_dict(saved)
        self.param_groups = [group for part in self.parts for group in part.param_groups]


class Wrapper(TwoOptimisers):
    def optimizer(self, model):
        return Driver(super().optimizer(model))


class WrapperWithOwnState(TwoOptimisers):
    def optimizer(self, model):
        return SavingDriver(super().optimizer(model))


class Lookahead:
    """No subclass of torch's, with a counter and slow weights."""

    def __init__(self, inner):
        self.inner, self.steps = inner, 0
        self.slow = [p.detach().clone() for p in self.param_groups[0]["params"]]

    @property
    def param_groups(self):
        return self.inner.param_groups

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.steps += 1
        for slow, fast in zip(self.slow, self.param_groups[0]["params"], strict=True):
            if self.steps % 3 == 0:
                fast.copy_(slow.lerp_(fast, 0.5))

    def state_dict(self):
        return {"inner": self.inner.state_dict(), "slow": self.slow, "steps": self.steps}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])
        self.slow, self.steps = state["slow"], state["steps"]


class DuckTyped(Base):
    def optimizer(self, model):
        return Lookahead(torch.optim.Adam(model.parameters(), lr=RATE))


class WideMomentum(torch.optim.Optimizer):
    """torch's `load_state_dict` would round its float64 state to the parameters' type."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": RATE})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            state = self.state[p]
            state["sum"] = state.get("sum", 1e6) + p.grad.double()
            state["recent"] = deque([*state.get("recent", ()), np.float32(1)], 3)
            p -= self.param_groups[0]["lr"] * (state["sum"] - 1e6) / len(state["recent"]) / 4

    def state_dict(self):
        return super().state_dict() | {"version": 2}

    def load_state_dict(self, state):
        recent = {at: each.pop("recent") for at, each in state["state"].items()}
        super().load_state_dict(state)
        for at, p in enumerate(self.param_groups[0]["params"]):
            self.state[p]["recent"] = recent[at]


class WideState(Base):
    def optimizer(self, model):
        return WideMomentum(model.parameters())


class Interpolating(torch.optim.Optimizer):
    """Schedule-free SGD: it trains at a point between its iterate and their average."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05, "k": 0, "training": False})

    @torch.no_grad()
    def _switch(self, training, weight):
        (group,) = self.param_groups
        for p in group["params"] if group["training"] != training else ():
            p.lerp_(self.state[p].get("z", p), weight)
        group["training"] = training

    def train(self):
        self._switch(True, 0.1)

    def eval(self):
        self._switch(False, 1 - 1 / 0.9)

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        assert group["training"]
        group["k"] += 1
        for p in group["params"]:
            z = self.state[p].setdefault("z", p.detach().clone())
            p.lerp_(z, 1 / group["k"]).add_(
                p.grad, alpha=group["lr"] * (0.9 - 0.9 / group["k"] - 1)
            )
            z.sub_(p.grad, alpha=group["lr"])


class TrainAndEvalModes(Base):
    def optimizer(self, model):
        return Interpolating(model.parameters())


class Counting(torch.optim.SGD):
    """Keeps state under a key that is no parameter."""

    def step(self):
        self.state["steps"] = self.state.get("steps") or Counter()
        self.state["steps"][np.int64(7)] += 1
        for p in self.param_groups[0]["params"]:
            p.grad /= self.state["steps"][7]
        super().step()


class SharedState(Base):
    def optimizer(self, model):
        return Counting(model.parameters(), lr=0.1)


class Forwarding:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


class ForwardedAndFused(Base):
    def optimizer(self, model):
        return Forwarding(torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5, fused=True))


class HeldTwice(Base):
    def optimizer(self, model):
        return [torch.optim.SGD(part.parameters(), lr=0.05) for part in (model, model[0])]


class Mastered(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": RATE})
        self.masters = [p.detach().double() for p in self.param_groups[0]["params"]]
        self.inner = torch.optim.Adam(self.masters, lr=RATE)

    @torch.no_grad()
    def step(self):
        pairs = list(zip(self.masters, self.param_groups[0]["params"], strict=True))
        for master, p in pairs:
            master.grad = p.grad.double()
        self.inner.step()
        for master, p in pairs:
            p.copy_(master)


class MasterWeights(Base):
    def optimizer(self, model):
        return Mastered(model.parameters())


class Versioned(torch.optim.AdamW):
    def state_dict(self):
        return super().state_dict() | {"version": 2}


class ChannelsLast(Base):
    def net(self):
        image = nn.Linear(4, 18), nn.Unflatten(1, (2, 3, 3))
        return nn.Sequential(*image, nn.Conv2d(2, 1, 3), nn.Flatten()).to(
            memory_format=torch.channels_last
        )

    def optimizer(self, model):
        return Versioned(model.parameters(), lr=RATE, fused=True)


class ThawOnce(ds.Hook):
    def before_update(self, model, progress):
        if progress.updates in (3, 9):
            model[0].requires_grad_(progress.updates == 3)


class ThawedByAHook(Base):
    def net(self):
        net = super().net()
        net[0].requires_grad_(False)
        return net

    def hooks(self):
        return [ThawOnce()]


class ThawedUnderAdagrad(ThawedByAHook):
    settings = (("optimizer", {"name": "adagrad", "lr": RATE}),)

    def plain_optimizers(self, model):
        return [torch.optim.Adagrad(model.parameters(), lr=RATE)]


class SelfThawing(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 8).requires_grad_(False), nn.Linear(8, 1)
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, x):
        self.body.requires_grad_(bool(self.steps >= 4))
        self.steps += int(self.training)
        return self.head(self.body(x).tanh())


class ThawedInForward(Base):
    def net(self):
        return SelfThawing()


class Follow(ds.Hook):
    """Moves a frozen teacher towards its student, by a weight that only it remembers."""

    def __init__(self):
        self.pace = torch.tensor(0.5)

    @torch.no_grad()
    def after_update(self, model, progress):
        self.pace = self.pace * 0.9
        for slow, fast in zip(model.teacher.parameters(), model.net.parameters(), strict=True):
            slow.lerp_(fast, self.pace)

    def state_dict(self):
        return {"pace": self.pace}

    def load_state_dict(self, state):
        self.pace = state["pace"]


class Taught(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net, self.teacher = net, copy.deepcopy(net).requires_grad_(False)

    def forward(self, x):
        return self.net(x) + self.teacher(x)


class FollowingTeacher(Base):
    def net(self):
        return Taught(super().net())

    def hooks(self):
        return [Follow()]


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 8), nn.Linear(8, 1)
        self.filter = nn.Parameter(torch.randn(5, dtype=torch.cfloat))
        self.register_buffer("turn", torch.polar(torch.ones(5), torch.arange(1.0, 6)))

    def forward(self, x):
        return self.b(torch.fft.irfft(torch.fft.rfft(self.a(x).tanh()) * self.filter * self.turn))


class Complex(Base):
    settings = (("precision", "float32"),)

    def net(self):
        return Spectral()


class Constants(nn.Linear):
    def __init__(self):
        super().__init__(4, 1)
        self.base = nn.Parameter(torch.randn(4, 4).to(torch.float8_e4m3fn), requires_grad=False)
        self.mask = nn.Parameter(torch.tensor([0, 0, 0, -torch.inf]), requires_grad=False)
        self.register_buffer("scales", torch.ones(4).to(torch.float8_e5m2))
        self.register_buffer("unset", torch.tensor(torch.nan))
        self.register_buffer("graph", torch.eye(4).roll(1, 0).to_sparse())
        self.register_buffer("rows", torch.eye(4).to_sparse_csr())

    def forward(self, x):
        x = (self.graph @ (self.rows @ (x @ self.base.float() * self.scales.float()).T)).T
        return super().forward((x + self.mask).softmax(1))


class OddConstants(Base):
    def net(self):
        return Constants()


class Remembering(nn.Identity):
    def __init__(self):
        super().__init__()
        self.kept = {"scale": np.full(1, 2.0, "f4"), "blob": io.BytesIO(b"\1"), "raw": b"\2"}
        self.kept |= {"kind": torch.float32, "seen": {(1, 2)}, (3, 4): np.int8(1)}

    def forward(self, x):
        kept = self.kept
        factor = kept["blob"].getvalue()[0] / kept["raw"][0] * len(kept["seen"]) * int(kept[3, 4])
        return x.to(kept["kind"]) * torch.from_numpy(kept["scale"]) * factor

    def get_extra_state(self):
        return self.kept

    def set_extra_state(self, state):
        self.kept = state


class ExtraState(Base):
    def net(self):
        return super().net().append(Remembering())


class Sizing(nn.Linear):
    """As a quantiser's observer does, it gives a buffer its shape at the first batch."""

    def __init__(self):
        super().__init__(4, 1)
        self.register_buffer("scale", torch.empty(0))

    def forward(self, x):
        if not self.scale.numel():
            self.scale.resize_(4).fill_(2)
        return super().forward(x * self.scale.clone())

    def _load_from_state_dict(self, state, prefix, *arguments):
        self.scale.resize_as_(state[f"{prefix}scale"])
        super()._load_from_state_dict(state, prefix, *arguments)


class ResizedBuffer(Base):
    def net(self):
        return Sizing()


class LazyBuffers(Base):
    def net(self):
        # A bias would have only rounding for a gradient, which Adam magnifies.
        return nn.Sequential(nn.Linear(4, 1, bias=False), nn.LazyBatchNorm1d(affine=False))


class Undressed(nn.Linear):
    def state_dict(self, *arguments, **options):
        return dict(super().state_dict(*arguments, **options))


class PlainDict(Base):
    def net(self):
        return Undressed(4, 1)


class Compiled(Base):
    def net(self):
        return torch.compile(super().net(), backend="eager")


@dataclasses.dataclass(frozen=True)
class Pair:
    x: torch.Tensor
    rest: UserDict


class DataclassBatch(Base):
    settings = (("precision", "float64"),)

    def collate(self, samples):
        x, y = super().collate(samples)
        return Pair(x, UserDict(y=y))

    def measure(self, model, batch):
        assert batch.rest["y"].dtype == model[0].weight.dtype
        return super().measure(model, (batch.x, batch.rest["y"]))


KINDS = [
    TwoOptimisers,
    Groups,
    Wrapper,
    WrapperWithOwnState,
    DuckTyped,
    WideState,
    TrainAndEvalModes,
    SharedState,
    ForwardedAndFused,
    HeldTwice,
    MasterWeights,
    ChannelsLast,
    ThawedByAHook,
    ThawedUnderAdagrad,
    ThawedInForward,
    FollowingTeacher,
    Complex,
    OddConstants,
    ExtraState,
    ResizedBuffer,
    PlainDict,
    Compiled,
    DataclassBatch,
]
