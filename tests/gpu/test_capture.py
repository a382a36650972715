import warnings

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import srdw_fast as sf
from srdw_fast.srdw.core.graphs import replayable

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda", 0)
SLOWER = "cannot run as a CUDA graph"

HEADS = {
    "plain": lambda logits: logits,
    "list": lambda logits: logits[:, [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]],
    "constant": lambda logits: logits + torch.tensor([0.1] * 10, device=logits.device),
    "item": lambda logits: logits * torch.ones((), device=logits.device).item(),
}


class Net(nn.Sequential):
    def __init__(self, head):
        super().__init__(nn.Flatten(), nn.Linear(192, 128), nn.ReLU(), nn.Linear(128, 10))
        self.head = HEADS[head]

    def forward(self, images):
        return self.head(super().forward(images))


@pytest.mark.parametrize("head", HEADS)
def test_any_head_is_protected(head, key):
    torch.manual_seed(0)
    model, source = Net(head).to(GPU), TensorDataset(torch.randint(256, (64, 3, 8, 8)) / 255, torch.arange(64) % 10)
    settings = sf.srdw.Settings(vae_steps=10, steps=60, core_weights=12_000, max_change=0.05, min_agreement=0)
    with warnings.catch_warnings(record=True, action="always") as caught:
        receipt = sf.srdw.protect(model, key, "Acme", source, key_samples=16, settings=settings)
    assert sf.srdw.verify(model, key, receipt).owned
    said = " ".join(str(warning.message) for warning in caught)
    assert "cannot be traced" not in said and (SLOWER in said) == (head != "plain")


def test_a_step_that_waits_is_never_captured():
    capturing, value, mode = [], torch.ones(1, device=GPU), torch.cuda.get_sync_debug_mode()

    def step():
        capturing.append(torch.cuda.is_current_stream_capturing())
        return [value * value.item()]

    with pytest.warns(UserWarning, match=SLOWER):
        assert replayable(step, GPU) is step
    assert not any(capturing) and torch.cuda.get_sync_debug_mode() == mode


def test_after_a_failed_capture_streams_draws_and_graphs_still_work():
    def draw():
        return [torch.rand(8, device=GPU)]

    def spoil():
        drawn = draw()
        if torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize()
        return drawn

    stream, earlier = torch.cuda.current_stream().cuda_stream, replayable(draw, GPU)
    with pytest.warns(UserWarning, match=SLOWER):
        assert replayable(spoil, GPU) is spoil
    assert torch.cuda.current_stream().cuda_stream == stream
    torch.cuda.empty_cache()
    assert spoil()[0].tolist() != spoil()[0].tolist()
    for replay in (earlier, replayable(draw, GPU)):
        assert replay is not draw and replay()[0].tolist() != replay()[0].tolist()


def test_a_step_that_is_broken_raises():
    with pytest.raises(RuntimeError, match="size"):
        replayable(lambda: [torch.ones(2, device=GPU) + torch.ones(3, device=GPU)], GPU)
