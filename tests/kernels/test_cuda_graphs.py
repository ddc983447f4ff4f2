"""When a recorded pass may be replayed. The real recording is in test_device.py."""

import pytest
import torch

from common.kernels.cuda_graphs import CudaGraphs
from helpers import SMALL, on_cpu, random_weights, sped_up


@pytest.fixture
def graphed(monkeypatch):
    """A model, a pass through its CudaGraphs, and a list that grows at each replay."""
    replays, model, tokens = [], sped_up(SMALL, random_weights()), torch.randint(257, (8, 16))

    def record(module, inputs, **options):
        return lambda *inputs: replays.append(1) or module(*inputs)

    monkeypatch.setattr(torch.cpu, "make_graphed_callables", record, raising=False)
    monkeypatch.setattr(torch.cpu, "graph_pool_handle", object, raising=False)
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
def test_a_model_that_has_changed_is_not_replayed_and_a_note_says_so_once(graphed, change, capsys):
    model, forward, replays = graphed
    forward().backward()
    model.zero_grad()
    change(model)
    forward(), forward()
    assert len(replays) == 1 and capsys.readouterr().err.count("the model has changed") == 1


def test_each_of_a_few_shapes_gets_a_recording(graphed, capsys):
    model, forward, replays = graphed
    for rows in [*range(1, 9), 1]:
        forward(rows).backward()
        model.zero_grad()
    assert len(replays) == 7 and "more than 6 shapes" in capsys.readouterr().err
