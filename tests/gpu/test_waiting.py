"""How often marking makes the host wait for a GPU."""

import pretend_gpu
import pytest
import torch
from samples import cloned, same_bits

import srdw_fast as sf

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not pretend_gpu.installed(), reason="only the pretend GPU counts transfers"),
    pytest.mark.usefixtures("spare_the_emulator"),
]


def waits(job):
    pretend_gpu.sites.clear()
    job()
    return sum(count for (kind, _), count in pretend_gpu.sites.items() if kind in ("upload", "download", "wait"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_protect_waits_twelve_times_at_most_and_a_further_copy_three_times(key, dtype):
    shapes = [(512, 512), (512, 128, 3, 3), (512,)] * 6
    host = {f"layers.{n}.weight": (torch.randn(shape) / 30).to(dtype) for n, shape in enumerate(shapes)}
    host["layers.4.weight"][:100] = 0  # blocks that cannot hold their tags
    model = {name: tensor.cuda() for name, tensor in host.items()}
    marked = cloned(model)
    assert 0 < waits(lambda: sf.protect(marked, key, "Bolt")) <= 12, pretend_gpu.sites
    copies = sf.marked_copies(model, key, ["Acme", "Bolt"])
    next(copies)
    assert 0 < waits(lambda: next(copies)) <= 3, pretend_gpu.sites
    sf.protect(host, key, "Bolt")
    assert same_bits(model, host) and same_bits(marked, host)
    copies.close()
