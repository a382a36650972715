from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import IterableDataset

import srdw_fast as sf
from srdw_fast.srdw import InputFormat
from srdw_fast.vision.pixels import COMMON_NORMALISATIONS, Images, infer_format, read_images, renumbered, to_picture


def pixels(low=0, high=256):
    return torch.randint(low, high, (20, 3, 8, 10), dtype=torch.uint8)


@pytest.mark.parametrize(("mean", "std"), [((0.0,), (1.0,)), *COMMON_NORMALISATIONS])
def test_a_common_normalisation_is_recognised_even_in_dull_images(mean, std):
    form, given = InputFormat(3, 8, 10, mean, std), pixels(40, 200)
    assert infer_format(nn.Identity(), [(image, 0) for image in form.to_input(given)]) == form


def test_any_other_normalisation_is_read_from_the_range():
    form, given = InputFormat(3, 8, 10, (0.49, 0.48, 0.44), (0.25, 0.24, 0.26)), pixels()
    dataset = list(zip(form.to_input(given), range(20), strict=True))
    found = infer_format(nn.Identity(), dataset)
    assert (*found.mean, *found.std) == pytest.approx((*form.mean, *form.std), abs=1e-5)
    images = read_images(dataset, found, 100, "source")
    assert torch.equal(images.pixels, given[images.labels])


def test_eight_bit_images_take_the_models_own_format_or_warn():
    pictures, model = [(to_picture(image), "cat") for image in pixels()], nn.Identity()
    with pytest.warns(UserWarning, match="from 0 to 1"):
        assert infer_format(model, pictures) == InputFormat(3, 8, 10)
    pictures.append((pictures[0][0].resize((9, 9)), "dog"))
    with pytest.raises(sf.InputError, match="several sizes"):
        infer_format(model, pictures)
    model.pretrained_cfg = {"input_size": (3, 32, 32), "mean": [0.5] * 3, "std": [0.2] * 3}
    assert infer_format(model, pictures) == InputFormat(3, 32, 32, (0.5,) * 3, (0.2,) * 3)


def test_an_endless_stream_of_unlabelled_arrays():
    image = pixels()[0]

    class Stream(IterableDataset):
        def __iter__(self):
            while True:
                yield image.permute(1, 2, 0).numpy()

    images = read_images(Stream(), InputFormat(3, 8, 10), 17, "source")
    assert torch.equal(images.pixels, image.expand(17, -1, -1, -1))
    assert images.labels.unique().tolist() == [-1]


@pytest.mark.parametrize(
    ("images", "complaint"),
    [
        ([torch.rand(2, 3, 8, 8)], "not batches"),
        ([torch.full((3, 8, 8), torch.nan)], "finite"),
        ([torch.rand(8, 8, 3)], "1 or 3 channels"),
        ([torch.rand(3, 4, 4)], "8 to 1024 pixels"),
        ([torch.rand(3, 8, 8), torch.rand(3, 9, 9)], "one shape"),
        (["cat.png"], "found str"),
    ],
)
def test_bad_images_are_named(images, complaint):
    with pytest.raises(sf.InputError, match=complaint):
        infer_format(nn.Identity(), [(image, 0) for image in images])


def test_two_domains_classes_are_matched_by_name():
    images = Images(pixels()[:4], torch.tensor([0, 1, 2, -1]), InputFormat(3, 8, 10))
    stl, cifar = SimpleNamespace(classes=["bird", "cat", "monkey"]), SimpleNamespace(classes=["auto", "bird", "cat"])
    assert renumbered(images, stl, cifar).labels.tolist() == [1, 2, -1, -1]
    assert renumbered(images, stl, []).labels.tolist() == [0, 1, 2, -1]
