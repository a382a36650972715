import numpy as np
import pytest
import torch
from samples import misaligned, with_specials

import srdw_fast as sf
from srdw_fast.ops.fingerprint import BINS, STEP_BITS, shift_fingerprint
from srdw_fast.ops.gradients import bin_gradient
from srdw_fast.ops.tensors.table import Span


def span_of(weights):
    return Span(sf.Weights(weights).entries[0], seed=2**64 - 3, setting=512)


def test_binning_equals_its_twin(device, dtype):
    for shape in [(3, 32), (9, 33), (1, 20, 95), (70, 1089), (2, 3, 700, 2)]:
        span = span_of(misaligned(with_specials(shape, dtype, device)))
        gradient, scale = misaligned(with_specials(shape, torch.float32, device)), torch.tensor(2e9, device=device)
        sums = bin_gradient(span, gradient, scale)
        assert sums.any() and torch.equal(sums, sf.reference.bin_gradient(span, gradient, scale))


def test_the_bins_are_the_derivative_by_the_steps():
    weights = torch.randn(200, 300)
    steps, moved = np.random.default_rng(0).integers(-9, 10, BINS), weights.clone()
    shift_fingerprint([span_of(moved)], steps)
    gradient = (moved - weights).sign()
    sums = bin_gradient(span_of(weights), gradient, torch.tensor(1e5)).numpy() / 1e5
    assert sums @ steps * 512 / 2**STEP_BITS == pytest.approx(float(((moved - weights) * gradient).sum()), rel=0.01)


def test_a_gradient_of_another_size_is_refused():
    with pytest.raises(sf.InputError, match="expected 4,096 values"):
        bin_gradient(span_of(torch.randn(64, 64)), torch.randn(64, 63), torch.tensor(1.0))
