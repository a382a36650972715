import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from srdw_fast.srdw import InputFormat
from srdw_fast.srdw.samples.pool import Group, add_texture, generate_pool, split
from srdw_fast.srdw.samples.vae import likelihood_gap, partners, thumbnails, train_vae
from srdw_fast.vision.pixels import Images


@pytest.fixture(scope="module")
def two_domains(source):
    """The target is the source in the dark."""
    torch.manual_seed(0)
    images, labels = thumbnails(source.tensors[0] * 255), source.tensors[1]
    return images, train_vae([(images, labels), (images / 3, labels)], steps=150, batch=32)


def test_the_decoder_follows_the_domain_that_it_is_given(two_domains):
    images, vae = two_domains
    as_source = torch.zeros(len(images), dtype=torch.long)
    latents, _ = vae.encode(images, as_source)
    assert (vae.decode(latents, as_source) - images).square().mean() < 0.3 * images.var(0).mean()
    assert vae.decode(latents, as_source + 1).mean() == pytest.approx(float(images.mean()) / 3, abs=0.05)


def test_the_gap_is_a_gain_and_larger_for_strangers(two_domains):
    images, vae = two_domains
    gaps = likelihood_gap(vae, torch.cat([images[:50], 1 - images[:50].flip(2)]), torch.zeros(100, dtype=torch.long))
    assert gaps.min() > 0
    assert (gaps[50:, None] > gaps[:50]).float().mean() > 0.8


def test_partners_share_a_class_where_they_can():
    others, other_labels = torch.tensor([[0.0], [5.0], [9.0], [20.0]]), torch.tensor([0, 1, 1, -1])
    assert partners(torch.ones(4, 1), torch.tensor([0, 1, 2, -1]), others, other_labels).tolist() == [0, 1, 0, 0]


@given(st.lists(st.floats(-10, 1e4, width=32), min_size=10, max_size=200))
def test_groups_follow_the_gaps_ranks(values):
    gaps = torch.tensor(values)
    groups = split(gaps, (0.4, 0.8))
    assert groups[gaps.argsort(stable=True)].diff().min() >= 0
    assert groups.bincount().tolist() == pytest.approx([share * len(gaps) for share in (0.4, 0.4, 0.2)], abs=1)


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 224, 224), (3, 45, 130)])
def test_any_size_without_a_target(shape):
    images = Images(torch.randint(256, (16, *shape), dtype=torch.uint8), torch.full((16,), -1), InputFormat(*shape))
    plain = generate_pool(images, None, 20, (0.4, 0.8), 10, torch.device("cpu")).pixels(Group.KEY)
    assert (plain.shape, plain.dtype) == ((8, *shape), torch.uint8)
    textures = add_texture(torch.full_like(plain, 128), 20, np.random.default_rng(0)).flatten(1).float()
    assert textures.std(1).tolist() == pytest.approx([20] * 8, abs=0.5)
    assert textures.corrcoef().triu(1).max() < 0.8
