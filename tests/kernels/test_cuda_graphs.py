"""When a recorded pass may be replayed. The real recording is in test_device.py."""

import pytest
import torch

from common.kernels.cuda_graphs import CudaGraphs
from helpers import SMALL, on_cpu, random_weights, sped_up


@pytest.fixture
def graphed(monkeypatch):
    """A model, a pass through its CudaGraphs, and a list that grows at each replay."""
    replays, model, tokens = [], sped_up(SMALL, random_weights()), torch.randint(257, (2, 16))

    def record(module, inputs):
        return lambda *inputs: replays.append(1) or module(*inputs)

    monkeypatch.setattr(torch.cpu, "make_graphed_callables", record, raising=False)
    forward = CudaGraphs(model, on_cpu("fp32"))
    return model, lambda rows=2: forward(tokens[:rows], tokens[:rows]), replays


def test_a_replay_never_overwrites_activations_or_gradients_that_are_in_use(graphed):
    model, forward, replays = graphed
    (forward() + forward()).backward()
    forward().backward()
    assert len(replays) == 1
    model.zero_grad()
    forward()
    assert len(replays) == 2


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.eval(),
        lambda model: setattr(model.drop_emb, "p", 0.5),
        lambda model: model.pos_emb.requires_grad_(False),
        lambda model: model.final_norm.register_forward_hook(lambda *args: None),
    ],
)
def test_a_model_that_has_changed_is_not_replayed(graphed, change):
    model, forward, replays = graphed
    forward().backward()
    model.zero_grad()
    forward(rows=1)
    change(model)
    forward()
    assert len(replays) == 1
