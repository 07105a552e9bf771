from types import SimpleNamespace

import pytest
import torch

from distsess.export.program import _needed, _Predictor


@pytest.mark.parametrize("keep", [True, False])
def test_a_mask_that_hides_nothing_in_the_probes_is_still_an_input(keep):
    """Hugging Face marks what to keep, and torch's transformer what to hide."""

    def predict(model, batch):
        x, mask = batch["x"], batch["mask"]
        return (x if mask is None else x * (mask == keep)).sum(1)

    batch = {"x": torch.ones(2, 3), "mask": torch.full((2, 3), keep), "y": torch.ones(2)}
    predictor = _Predictor(SimpleNamespace(predict=predict), torch.nn.Identity(), batch)
    [inputs] = _needed(predictor, [batch], [{"output": torch.tensor([3.0, 3.0])}])
    assert list(inputs) == ["x", "mask"]
