import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from distsess.errors import InputError
from distsess.formats.encoders import Input, Numbers, Sparse
from distsess.tasks.tabular.layers import Layer, parse_sizes
from distsess.tasks.tabular.network import build_network
from distsess.tasks.tabular.rows import Steps
from tests.support.tables import SEEDED

NUMBERS = Numbers(name="n", mean=[0, 0], scale=[1, 1], gaps=[])
DENSE = Input(encoders=[NUMBERS], sequence=False)
STEPS = Input(encoders=[NUMBERS], sequence=True)
SPARSE = Input(encoders=[Sparse(name="s", width=3, scaled=[], scale=[])], sequence=False)


def network(inputs, *layers):
    return build_network(inputs, [Layer.model_validate(layer) for layer in layers], "tanh")


@SEEDED
@given(st.lists(st.tuples(st.integers(1, 999), st.integers(1, 4)), min_size=2, max_size=5))
def test_layer_sizes_repeat(runs):
    text = ":".join(f"{size}*{times}" if times > 1 else str(size) for size, times in runs)
    assert parse_sizes(text) == [size for size, times in runs for _ in range(times)]


@pytest.mark.parametrize(
    "text", ["2", "2:", "2:0:2", "2:x", "2:5*999999999:2", "2:-1", "2:999999999:2"]
)
def test_bad_layer_sizes_are_refused(text):
    with pytest.raises(ValueError, match=r"expected|limit"):
        parse_sizes(text)


@SEEDED
@given(
    st.lists(st.sampled_from(["1", "90", " 9 ", "9*2", "1 * 0", "1*999"]), min_size=2, max_size=4),
    st.sampled_from(["", "", "", "0", ":", "*", "-", " ", "999999999"]),
    st.integers(0, 9),
)
def test_any_text_gives_sizes_or_is_refused(entries, slip, at):
    text = ":".join(entries)
    text = text[:at] + slip + text[at:]
    try:
        sizes = parse_sizes(text)
    except ValueError as error:
        assert "expected" in str(error) or "limit" in str(error)
    else:
        assert 2 <= len([Layer(size=size) for size in sizes]) <= 1000
        runs = [map(int, f"{entry}*1".split("*")[:2]) for entry in text.split(":")]
        assert sizes == [size for size, times in runs for _ in range(times)]


def test_each_kind_of_layer():
    layers = {"type": "embedding", "size": 4}, 5, "normalization", {"type": "dropout", "rate": 0.5}
    built = network([DENSE], *layers, {"size": 1, "activation": "none"}).head
    expected = nn.Linear(2, 4, False), nn.Linear(4, 5), nn.Tanh(), nn.LayerNorm(5), nn.Dropout()
    assert list(map(str, built)) == list(map(str, [*expected, nn.Linear(5, 1)]))


def test_a_sparse_input_gives_the_dense_result_and_gradient():
    model, x, s = network([DENSE, SPARSE], 4, 1), torch.randn(5, 2), torch.randn(5, 3).relu()
    results = []
    for second in (s, s.to_sparse()):
        output = model(x, second)
        results.append([output, *torch.autograd.grad(output.sum(), model.parameters())])
    torch.testing.assert_close(*results)
    with pytest.raises(InputError, match="must first meet dense or embedding"):
        network([SPARSE], "normalization", 1)


def test_a_sequence_is_summed_up_by_its_own_last_step():
    model = network([DENSE, STEPS], {"type": "lstm", "size": 3}, {"size": 1, "activation": "none"})
    x, steps, lengths = torch.randn(3, 2), torch.randn(7, 2), [2, 4, 1]
    last = torch.stack([model.towers[0][0](alone)[0][-1] for alone in steps.split(lengths)])
    expected = model.head[0](torch.cat([x, last], 1))
    torch.testing.assert_close(model(x, Steps(steps, torch.tensor(lengths))), expected)
    with pytest.raises(InputError, match="needs an lstm layer"):
        network([STEPS], 1)
