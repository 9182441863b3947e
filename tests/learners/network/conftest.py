import pytest
import torch

from fl_app.learners.network.stacked import engine, stack


@pytest.fixture(autouse=True)
def _seeded_on_one_thread():
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(params=["numpy", "torch"])
def library(request, monkeypatch):
    """Runs the stacked engine on tensors too, which as on a GPU cannot be mixed with arrays."""
    if request.param == "torch":
        for module in engine, stack:
            monkeypatch.setattr(module, "to_device", lambda values, device: torch.tensor(values))
        monkeypatch.setattr(torch.Tensor, "__array__", None)
