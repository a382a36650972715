import numpy as np
import pytest
import torch

import srdw_fast as sf
from srdw_fast.matching import alignment
from srdw_fast.matching.locators import by_units
from srdw_fast.matching.locators.interface import Search
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.transfers import to_matrix


def aligned(suspect, original):
    (theirs,), (ours,) = (sf.Weights({"weight": tensor}).entries for tensor in (suspect, original))
    return next(by_units.locate(Search([theirs], wanted={0: None}, original=[ours])), None), ours


def test_a_matrix_that_has_not_moved_is_read_as_it_lies_without_a_search(dtype, monkeypatch):
    monkeypatch.delattr(alignment._Search, "run")
    original = torch.randn(300, 200)
    found, _ = aligned((original + 0.02 * torch.randn(300, 200)).to(dtype), original.to(dtype))
    assert found.sources == (("weight", "whole"),) and isinstance(found.values, Entry)


def scaled_column(matrix):
    matrix[:, 77] *= 1000


def swapped_rows(matrix):
    matrix[:30] = matrix[:30].flip(0)


def flipped_rows(matrix):
    matrix[5:25] *= -1


@pytest.mark.parametrize("disguise", [scaled_column, swapped_rows, flipped_rows])
def test_a_change_to_a_few_units_is_still_undone(dtype, disguise):
    disguise(suspect := (original := torch.randn(300, 200).to(dtype)).clone())
    found, ours = aligned(suspect, original)
    np.testing.assert_allclose(found.values, to_matrix(ours), atol=0.1)


@pytest.mark.parametrize("stranger", [torch.zeros, torch.rand])
def test_signs_that_agree_anywhere_are_no_match(stranger):
    assert aligned(stranger(300, 200), torch.rand(300, 200))[0] is None
