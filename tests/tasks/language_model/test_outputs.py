import pytest
import torch
from torch.nn import functional as F

from distsess.tasks.language_model import outputs
from distsess.tasks.language_model.outputs import AdaptiveSoftmax, Softmax, Workspace

DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]


def problem(dtype, device="cpu", rows=11, scale=1.0):
    torch.manual_seed(rows)
    features = (scale * torch.randn(rows, 6, dtype=dtype, device=device)).requires_grad_()
    return Softmax(6, 37).to(device, dtype), features, torch.randint(37, (rows,), device=device)


def plain(layer, features, targets):
    return F.cross_entropy(F.linear(features, layer.weight, layer.bias), targets, reduction="none")


def with_gradients(losses, layer, features):
    upstream = torch.linspace(-2, 3, len(losses)).to(losses)
    return losses, *torch.autograd.grad(losses, [features, layer.weight, layer.bias], upstream)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("rows", [0, 1, 11])
@pytest.mark.parametrize(
    ("dtype", "scale", "tolerance"),
    [(torch.float64, 1, 1e-12), (torch.float64, 1e6, 1e-9), (torch.float32, 1e30, 1e-4)],
)
def test_the_fused_loss_is_the_plain_one(device, rows, dtype, scale, tolerance):
    layer, features, targets = problem(dtype, device, rows, scale)
    found = with_gradients(layer.losses(features, targets), layer, features)
    expected = with_gradients(plain(layer, features, targets), layer, features)
    assert all(tensor.isfinite().all() for tensor in found)
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("offset", [-200, -90, -37, -30, 0, 30, 37, 84, 200])
def test_logits_that_all_lie_far_from_zero_lose_nothing(offset):
    layer, features, targets = problem(torch.float32)
    layer.bias.data += offset
    found = with_gradients(layer.losses(features, targets), layer, features)
    layer, features = layer.double(), features.double()
    expected = with_gradients(plain(layer, features, targets), layer, features)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, check_dtype=False)


def test_several_forwards_may_come_before_several_backwards():
    layer, features, targets = problem(torch.float64)
    gradients = []
    for loss in (Softmax.losses, plain):
        first, second = loss(layer, features, targets), loss(layer, features.flip(0), targets)
        with torch.no_grad():
            loss(layer, -features, targets)
        total = (first * second).sum()
        torch.autograd.grad(total, layer.weight, retain_graph=True)
        loss(layer, 2 * features, targets)
        gradients.append(torch.autograd.grad(total, [features, layer.weight, layer.bias]))
    torch.testing.assert_close(*gradients, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("device", DEVICES)
def test_autocast_stays_close_to_full_precision(device):
    layer, features, targets = problem(torch.float32, device)
    with torch.autocast(device, torch.bfloat16):
        losses = layer.losses(features, targets)
    expected = with_gradients(plain(layer, features, targets), layer, features)
    found = with_gradients(losses, layer, features)
    torch.testing.assert_close(found, expected, rtol=0.03, atol=0.05)


def test_it_can_be_compiled():
    layer, features, targets = problem(torch.float64)
    losses = torch.compile(layer.losses, backend="eager", fullgraph=True)(features, targets)
    expected = with_gradients(plain(layer, features, targets), layer, features)
    torch.testing.assert_close(with_gradients(losses, layer, features), expected)


@torch.no_grad()
def test_evaluation_in_chunks_changes_nothing(monkeypatch):
    monkeypatch.setitem(outputs._LOGITS_AT_ONCE, "cpu", 1)
    layer, features, targets = problem(torch.float64, rows=150)
    torch.testing.assert_close(layer.losses(features, targets), plain(layer, features, targets))


@pytest.mark.parametrize("targets", [[], [0, 1]])
def test_an_adaptive_cluster_with_no_target_still_has_a_gradient(targets):
    layer = AdaptiveSoftmax(16, 20, [4, 10])
    targets = torch.tensor(targets, dtype=torch.long)
    layer.losses(torch.randn(len(targets), 16), targets).sum().backward()
    assert all(parameter.grad is not None for parameter in layer.parameters())
    assert not any(parameter.grad.any() for parameter in layer.clusters.tail.parameters())


def test_memory_is_reused_only_once_nothing_shares_it():
    workspace, like = Workspace(), torch.empty(0)
    first = workspace.matrix(8, 37, like).fill_(1)
    address, alias = first.data_ptr(), first.detach()[2:]
    assert (first.shape, address % 64, first[1].data_ptr() % 64) == ((8, 37), 0, 0)
    del first
    workspace.matrix(8, 37, like).fill_(2)
    assert (alias == 1).all()
    del alias
    assert workspace.matrix(7, 37, like).data_ptr() == address
    assert workspace.matrix(80, 37, like.double()).shape == (80, 37)
