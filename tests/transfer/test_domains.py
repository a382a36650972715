import numpy as np
import pytest
import torch
import torchvision
from PIL import Image

import srdw_fast as sf
from srdw_fast.transfer import domains, networks

STL_CLASSES = ["airplane", "bird", "car", "cat", "deer", "dog", "horse", "monkey", "ship", "truck"]
CIFAR_CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]


def shade(name):
    """Each class has its own grey, so that a label can be checked against its picture."""
    name = name.casefold().replace("automobile", "car")
    return 10 + 10 * (domains.SHARED_CLASSES + domains.PACS_CLASSES + ("frog", "monkey")).index(name)


def tree(root, classes):
    for name in classes:
        (root / name).mkdir(parents=True)
        for number in range(3):
            Image.new("RGB", (12, 12), (shade(name),) * 3).save(root / name / f"{number}.png")


def assert_labelled_by_name(domain, classes):
    for images in (domain.train, domain.validation, domain.test):
        assert images.pixels[:, 0, 0, 0].tolist() == [shade(classes[label]) for label in images.labels]
    assert set(domain.test.labels.tolist()) == set(range(len(classes)))


def test_folders_are_matched_by_name_in_any_case(tmp_path):
    for split in ("Train", "TEST"):
        tree(tmp_path / "CIFAR-10" / split, [name.title() for name in CIFAR_CLASSES])
    tree(tmp_path / "PACS" / "Art Painting", domains.PACS_CLASSES)
    assert_labelled_by_name(domains.cifar10(tmp_path), domains.SHARED_CLASSES)
    assert_labelled_by_name(domains.pacs(tmp_path, "A", 16), domains.PACS_CLASSES)


def test_torchvisions_own_files_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(torchvision.datasets.STL10, "_check_integrity", lambda _: True)  # of the real files' MD5
    (folder := tmp_path / "stl10_binary").mkdir()
    (folder / "class_names.txt").write_text("\n".join(STL_CLASSES))
    labels = np.arange(30, dtype=np.uint8) % 10
    for split in ("train", "test"):
        (labels + 1).tofile(folder / f"{split}_y.bin")
        np.repeat([shade(STL_CLASSES[n]) for n in labels], 3 * 96 * 96).astype(np.uint8).tofile(
            folder / f"{split}_X.bin"
        )
    domain = domains.stl10(tmp_path)
    assert_labelled_by_name(domain, domains.SHARED_CLASSES)
    assert domain.train.pixels.shape == (24, 3, 32, 32)


def test_what_is_missing_is_named(tmp_path):
    tree(tmp_path / "pacs" / "photo", domains.PACS_CLASSES[:-1])
    for call, complaint in (
        (lambda: domains.pacs(tmp_path, "P"), "no class 'person'"),
        (lambda: domains.pacs(tmp_path, "S"), "no folder called sketch"),
        (lambda: domains.cifar10(tmp_path), "no folder cifar10"),
        (lambda: domains.rotated_mnist(tmp_path, 15), "no folder called mnist"),
        (lambda: domains.rotated_mnist(tmp_path, 20), "angle must be"),
        (lambda: domains.stl10(tmp_path / "nowhere"), "not a folder"),
    ):
        with pytest.raises(sf.InputError, match=complaint):
            call()


def test_rotated_digits_are_kept_apart_and_fit_their_networks(data_dir):
    upright, sideways = (domains.rotated_mnist(data_dir, angle) for angle in (0, 90))
    parts = [upright.train.pixels, upright.validation.pixels, upright.test.pixels]
    everything = torch.cat([*parts, *(images.pixels.rot90(-1, (2, 3)) for images in (sideways.train, sideways.test))])
    assert len({image.numpy().tobytes() for image in everything}) == len(everything)
    ones = [images.pixels[images.labels == 1].float().mean(0)[0] for images in (upright.test, sideways.test)]
    torch.testing.assert_close(ones[0].rot90(), ones[1], atol=40, rtol=0)
    for build in (networks.lenet5, networks.skd_student, networks.dann_classifier):
        assert build().eval()(upright.test[0][0][None]).shape == (1, 10)
