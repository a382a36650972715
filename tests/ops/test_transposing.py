import numpy as np
import pytest
import torch
from samples import misaligned, with_specials

import srdw_fast as sf
from srdw_fast.ops.transposing import transposed


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_columns_equal_torchs(device, dtype):
    matrix = misaligned(with_specials((101, 70), dtype, device))
    (entry,) = sf.Weights(matrix).read()
    for rows in (slice(None), slice(3, 67), slice(9, 10), slice(0, 50, 2)):
        for columns in (np.arange(70), np.arange(5, 38), np.array([69]), np.array([8, 2])):
            wanted = matrix.cpu().float().numpy()[rows][:, columns].T
            assert np.array_equal(transposed(entry, rows, columns), wanted, equal_nan=True)
