import pytest
import torch

from fl_app.errors import UserError
from fl_app.tasks.models import MLP, TextGRU


@pytest.mark.parametrize("pooling", ["max", "last"])
def test_padding_does_not_change_a_texts_logits(pooling):
    model = TextGRU(10, 2, hidden=4, dropout=0.0, embedding=3, pooling=pooling)
    padded = torch.tensor([[4, 7, 0, 0, 0], [1, 2, 3, 4, 0]], dtype=torch.int32)
    torch.testing.assert_close(model(padded)[:1], model(padded[:1, :2]))


def test_no_hidden_units_means_logistic_regression():
    shapes = {name: tensor.shape for name, tensor in MLP(5, 3, 0, 0.5).state_dict().items()}
    assert shapes == {"output.weight": (3, 5), "output.bias": (3,)}


@pytest.mark.parametrize(
    ("build", "setting"),
    [
        (lambda: MLP(5, 3, 4, 0.0, activation="tanh"), "model.activation"),
        (lambda: TextGRU(10, 2, 4, 0.0, 3, pooling="mean"), "model.pooling"),
        (lambda: TextGRU(10, 2, 0, 0.0, 3), "model.hidden"),
    ],
)
def test_a_bad_choice_names_its_setting(build, setting):
    with pytest.raises(UserError, match=setting):
        build()
