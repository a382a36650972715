import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import misaligned, with_specials

import srdw_fast as sf
from srdw_fast.marks.scales import pattern
from srdw_fast.ops import cells
from srdw_fast.ops.fingerprint import BINS
from srdw_fast.reference import cells as twins


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_energies_equal_the_twins(device, dtype):
    for run in (1, 2, 16, 32, 64):
        tensors = [misaligned(with_specials((count * run,), dtype, device)) for count in (3, 17000 // run + 1, 41)]
        entries = sf.Weights(tensors).read()
        wanted = twins.run_energies(entries, run).cpu().numpy()
        assert np.array_equal(cells.run_energies(entries, run), wanted, equal_nan=True)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(1, 400), st.sampled_from([1, 2, 9, 40]), st.integers(0, 99))
def test_levels_equal_the_twins(rows, across, seed):
    random = np.random.default_rng(seed)
    energies = np.exp(random.normal(0, seed / 20, (rows, across))).astype(np.float32)
    energies.flat[random.integers(energies.size, size=seed)] = random.choice([0, np.inf, np.nan, 1e-42], seed)
    draws = random.bytes(4 * -(-energies.size // BINS) + energies.size)
    assert cells.bin_levels(energies, draws, 7).tolist() == twins.bin_levels(torch.tensor(energies), draws, 7).tolist()


def test_arguments_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="must divide"):
        cells.run_energies(sf.Weights(torch.ones(96)).read(), 64)
    with pytest.raises(ValueError, match="do not fit"):
        cells.bin_levels(np.ones((4, 4), np.float32), bytes(16), 1)


def test_a_matrix_of_odd_width_is_read_a_slab_at_a_time():
    (matrix,) = sf.Weights(values := torch.randn(4000, 1001).bfloat16()).read()
    tracemalloc.start()
    energies = pattern._energies(matrix, 1001)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < matrix.nbytes and np.array_equal(energies, values.float().square().numpy().cumsum(1)[:, -1])
