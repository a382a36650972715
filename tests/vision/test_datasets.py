import contextlib
import gzip
import struct

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image

import srdw_fast as sf
from srdw_fast.srdw import InputFormat, open_dataset
from srdw_fast.vision.datasets import read_idx
from srdw_fast.vision.pixels import read_images


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.tobytes()


@pytest.fixture
def tree(tmp_path):
    """Mid-grey in every mode, as class 0; a transparent image, as class 1; and litter."""
    for folder in ("grey/nested", "transparent", ".cache", "empty"):
        (tmp_path / folder).mkdir(parents=True)
    grey = Image.new("RGB", (30, 20), (128, 128, 128))
    for copy in range(3):
        for mode, suffix in {"L": "png", "RGB": "JPEG", "RGBA": "png", "CMYK": "jpg", "LA": "png"}.items():
            grey.convert(mode).save(tmp_path / "grey" / f"{mode}{copy}.{suffix}")
    grey.quantize().save(tmp_path / "grey" / "nested" / "palette.gif")
    Image.fromarray(np.full((9, 9), 128 << 8, np.uint16)).save(tmp_path / "grey" / "deep.png")
    Image.new("RGBA", (8, 8), (0, 0, 0, 0)).save(tmp_path / "transparent" / "clear.png")
    grey.save(tmp_path / ".cache" / "thumbnail.png")
    for litter in ("README.txt", "grey/Thumbs.db", "grey/._L0.png", "grey/broken.jpg"):
        (tmp_path / litter).write_bytes(b"not an image")
    (tmp_path / "grey" / "cut.jpg").write_bytes((tmp_path / "grey" / "RGB0.JPEG").read_bytes()[:-8])
    (tmp_path / "grey" / "loop").symlink_to(tmp_path)
    return tmp_path


@pytest.mark.parametrize("channels", [1, 3])
def test_a_tree_as_users_have_it(tree, channels):
    dataset = open_dataset(tree)
    assert dataset.classes == ["grey", "transparent"]
    with pytest.warns(UserWarning, match="skipping unreadable files"):
        images = read_images(dataset, InputFormat(channels, 12, 12), 100, "source")
    assert images.pixels.shape == (18, channels, 12, 12)
    assert images.pixels[images.labels == 0].unique().tolist() == [128]
    assert images.pixels[images.labels == 1].unique().tolist() == [255]


def test_a_flat_folder_is_unlabelled_and_an_empty_one_refused(tree):
    assert open_dataset(tree / "transparent").labels == [-1]
    for name, complaint in {"empty": "holds no images", "absent": "does not exist", "README.txt": "not an IDX"}.items():
        with pytest.raises(sf.InputError, match=complaint):
            open_dataset(tree / name)


def test_links_between_folders_end(tmp_path):
    for name, other in ("ab", "ba"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "link").symlink_to(tmp_path / other)
        Image.new("L", (8, 8)).save(tmp_path / name / "image.png")
    assert open_dataset(tmp_path).labels == [0, 1]


@given(arrays(np.uint8, array_shapes(min_dims=3, max_dims=3)), st.sampled_from([bytes, gzip.compress]), st.data())
def test_idx_files_read_back_and_damage_is_an_input_error(tmp_path, array, pack, data):
    path, stored = tmp_path / "file", pack(idx(array))
    path.write_bytes(stored)
    assert np.array_equal(read_idx(path, 3), array)
    place = data.draw(st.integers(0, len(stored) - 1))
    path.write_bytes(stored[:place])
    with pytest.raises(sf.InputError):
        read_idx(path, 3)
    path.write_bytes(stored[:place] + data.draw(st.binary(min_size=1, max_size=1)) + stored[place + 1 :])
    with contextlib.suppress(sf.InputError):
        assert read_idx(path, 3).shape == array.shape


def test_idx_labels_are_found_and_counted(tmp_path):
    (tmp_path / "train-images-idx3-ubyte").write_bytes(idx(np.zeros((2, 8, 8), np.uint8)))
    assert open_dataset(tmp_path)[1][1] == -1
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(idx(np.array([4, 7], np.uint8)))
    assert open_dataset(tmp_path)[1][1] == 7
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(idx(np.array([4], np.uint8)))
    with pytest.raises(sf.InputError, match="1 labels for the 2 images"):
        open_dataset(tmp_path)


def test_real_mnist(data_dir):
    digits = open_dataset(data_dir / "mnist")
    assert torch.tensor(digits.labels).bincount().tolist() == [2000] * 10
    assert digits[0][0].size == (28, 28)
