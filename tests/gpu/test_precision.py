"""Under each way of setting float32's precision. Some cannot be taken back, so each runs in a forked process."""

import multiprocessing
import warnings
from functools import partial

import pytest
import torch
import torch._dynamo  # once, and not in every child
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from srdw_fast.attacks import FoldBatchNorm, Permute, apply
from srdw_fast.srdw.core.cut import cut_below
from srdw_fast.vision.classifier import Classifier
from srdw_fast.vision.pixels import InputFormat

backends, aten = torch.backends, torch.ops.aten
SETTINGS = [
    "pass",
    "backends.cudnn.conv.fp32_precision = 'ieee'",
    "backends.fp32_precision = 'ieee'",
    "backends.fp32_precision = 'tf32'",
    "backends.cuda.matmul.fp32_precision = 'tf32'",
    "backends.mkldnn.conv.fp32_precision = backends.mkldnn.matmul.fp32_precision = 'bf16'",
    "backends.cuda.matmul.allow_tf32 = True; backends.cudnn.allow_tf32 = False",
    "torch.set_float32_matmul_precision('medium'); backends.cudnn.enabled = False",
]
PRODUCTS = [backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv]


class Rounding(TorchDispatchMode):
    """Stands in for hardware that has short formats: if a setting allows it, products round their factors."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        rounds = any(product.fp32_precision in ("tf32", "bf16") for product in PRODUCTS)
        if rounds and op in (aten.addmm.default, aten.convolution.default):
            args = [arg.bfloat16().float() if torch.is_tensor(arg) else arg for arg in args]
        return op(*args, **(kwargs or {}))


def network():
    layers = nn.Conv2d(3, 16, 4, 4), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(64, 32), nn.BatchNorm1d(32)
    model = nn.Sequential(*layers, nn.ReLU(), nn.Linear(32, 10))
    model(torch.randn(16, 3, 8, 8) * 5)
    return model.eval()


def readings():
    """Every setting, also as it would follow a change of the most general one."""
    found, general = [backends.cudnn.enabled, backends.mkldnn.enabled], backends.fp32_precision
    for backends.fp32_precision in ("none", "ieee", "tf32", general):
        found += [part.fp32_precision for part in (*PRODUCTS, backends.cudnn, backends.cudnn.conv, backends.mkldnn)]
        for old_style in (torch.get_float32_matmul_precision, lambda: backends.cudnn.allow_tf32):
            try:
                found.append(old_style())
            except RuntimeError:
                found.append("mixed")
    return found


def fold_permute_and_trace(setting):
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork,
    torch.cuda.is_available = lambda: False  # and nor does CUDA.
    exec(setting)
    model, example, before = network(), torch.randn(2, 3, 8, 8), readings()
    with Rounding():
        folded = apply(model, FoldBatchNorm(example=example), Permute(example=example))
    assert isinstance(folded[1], nn.Identity) and readings() == before
    classifier = Classifier(model, InputFormat(3, 8, 8), torch.device("cpu"))
    with warnings.catch_warnings(action="error"):
        assert cut_below(classifier, ["7.weight"], torch.randint(256, (2, 3, 8, 8), dtype=torch.uint8)).traced
    assert readings() == before


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("setting", SETTINGS)
def test_folding_permuting_and_tracing_work_and_keep_the_settings(setting):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply_async(fold_permute_and_trace, [setting]).get(120)


@pytest.mark.gpu
def test_a_fold_on_a_gpu_is_accepted_under_tf32(request):
    request.addfinalizer(partial(setattr, backends.cuda.matmul, "fp32_precision", backends.cuda.matmul.fp32_precision))
    backends.cuda.matmul.fp32_precision = "tf32"
    folded = apply(network().cuda(), FoldBatchNorm(example=torch.randn(64, 3, 8, 8, device="cuda")))
    assert isinstance(folded[1], nn.Identity) and backends.cuda.matmul.fp32_precision == "tf32"
