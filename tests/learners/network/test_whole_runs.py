import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import fl_app


class Masked(nn.Module):
    """Mixes its hidden units through a causal mask, as attention does."""

    def __init__(self, features, classes, hidden):
        super().__init__()
        self.hidden, self.output = nn.Linear(features, hidden), nn.Linear(hidden, classes)
        self.affinity = nn.Parameter(3 * torch.eye(hidden))
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(hidden))

    def forward(self, rows):
        return self.output(self.hidden(rows).relu() @ (self.affinity + self.mask).softmax(1).T)


@pytest.mark.slow
@pytest.mark.parametrize("extra", ["strategy=fedadam", "secure_sum=true"])
def test_a_model_with_a_causal_mask_trains_and_keeps_its_mask(extra, tmp_path):
    model = f"model._target_={__name__}:Masked", "model.hidden=16"
    run = fl_app.train("task=fraud", "rounds=20", f"output={tmp_path}", *model, extra)
    assert run.result["test"]["auc"] > 0.7
    saved = load_file(tmp_path / "model" / "weights.safetensors")
    assert torch.equal(saved["mask"], nn.Transformer.generate_square_subsequent_mask(16))
