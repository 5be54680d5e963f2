import pickle
import struct
from dataclasses import replace

import numpy as np
import pytest
import scipy.io
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from support import write_folder

from bayes_avu.data.images import Images
from bayes_avu.data.sources import SAMPLE_FILE, PublishedCorruptions, open_foreign, open_source
from bayes_avu.data.splits import make_splits

PIXELS = np.random.default_rng(0).integers(0, 256, (10, 32, 32, 3), np.uint8)
LABELS = np.arange(10) % 2


@pytest.mark.parametrize(
    "arrays",
    [
        {"train_images": PIXELS, "train_labels": LABELS[:, None].astype(np.uint8)},
        {"x_train": PIXELS / 255, "y_train": np.eye(2)[LABELS]},
        {"images": PIXELS.transpose(0, 3, 1, 2).astype(int), "labels": LABELS + 1.0},
        {"x": PIXELS * np.uint16(257), "y": np.array(["cat", "dog"])[LABELS]},
    ],
)
def test_npz_conventions_give_the_same_images(tmp_path, arrays):
    np.savez(tmp_path / "data.npz", **arrays)
    train = open_source(str(tmp_path / "data.npz")).splits["train"]
    assert np.array_equal(train.items, PIXELS)
    assert np.array_equal(train.labels, LABELS)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"pictures": PIXELS}, r"holds pictures uint8\[10, 32, 32, 3\]"),
        ({"x": PIXELS, "y": LABELS[:3]}, "one class for each of 10"),
        ({"x": PIXELS, "y": np.ones((10, 3))}, "one class for each"),
        ({"x": PIXELS - 100.0, "y": LABELS}, "Scale it first"),
        ({"x": np.zeros((10, 8, 8, 8)), "y": LABELS}, r"it is \[10, 8, 8, 8\]"),
        ({"x": np.array([{}]), "y": LABELS}, "never opened"),
    ],
)
def test_a_wrong_npz_is_named(tmp_path, arrays, message):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(ValueError, match=message):
        open_source(str(tmp_path / "data.npz"))


def write_as_downloaded(root, name):
    """Small files in the layout that torchvision downloads."""
    if name == "svhn":
        for split in ("train", "test"):
            content = {"X": PIXELS.transpose(1, 2, 3, 0), "y": np.where(LABELS, 1, 10)[:, None]}
            scipy.io.savemat(root / f"{split}_32x32.mat", content)
    elif "mnist" in name:
        raw = root / {"mnist": "MNIST", "fashion-mnist": "FashionMNIST"}[name] / "raw"
        raw.mkdir(parents=True)
        for split in ("train", "t10k"):
            header = struct.pack(">4I", 2051, 10, 32, 32)
            (raw / f"{split}-images-idx3-ubyte").write_bytes(header + PIXELS[..., 0].tobytes())
            labels = struct.pack(">2I", 2049, 10) + LABELS.astype(np.uint8).tobytes()
            (raw / f"{split}-labels-idx1-ubyte").write_bytes(labels)
    else:
        dataset = getattr(torchvision.datasets, name.upper())
        (folder := root / dataset.base_folder).mkdir()
        batch = {"data": PIXELS.transpose(0, 3, 1, 2).reshape(10, -1), "labels": LABELS.tolist()}
        for file, _ in dataset.train_list + dataset.test_list:
            (folder / file).write_bytes(pickle.dumps(batch))
        (folder / dataset.meta["filename"]).write_bytes(
            pickle.dumps({dataset.meta["key"]: ["a", "b"]})
        )


@pytest.mark.parametrize("name", ["cifar10", "cifar100", "svhn", "mnist", "fashion-mnist"])
def test_torchvisions_data_sets_are_read(tmp_path, monkeypatch, name):
    write_as_downloaded(tmp_path, name)
    for dataset in ("CIFAR10", "SVHN", "MNIST"):
        monkeypatch.setattr(getattr(torchvision.datasets, dataset), "download", lambda _: None)
    for module in (torchvision.datasets.cifar, torchvision.datasets.svhn):
        monkeypatch.setattr(module, "check_integrity", lambda *_: True)
    test = open_source(name, str(tmp_path)).splits["test"]
    assert np.array_equal(test.items, PIXELS[..., :1] if "mnist" in name else PIXELS)
    assert np.array_equal(test.labels, LABELS)
    assert open_foreign(name, str(tmp_path)).labels is None


def test_the_shipped_sample_is_small_and_balanced():
    source = open_source("fashion-mnist-sample")
    assert SAMPLE_FILE.stat().st_size < 5e6
    assert np.bincount(source.splits["train"].labels).tolist() == [850] * 10
    assert source.class_names[9] == "Ankle boot"


def test_a_mistyped_name_gets_a_hint():
    with pytest.raises(ValueError, match="Did you mean cifar10"):
        open_source("cifar-10")


@given(
    st.lists(st.integers(1, 80), min_size=2, max_size=6).filter(lambda n: sum(n) > 30),
    st.integers(0, 99),
)
def test_splits_are_disjoint_stratified_and_seeded(counts, seed):
    labels = np.repeat(np.arange(len(counts)), counts)
    given_splits = {"train": Images.from_pixels("train", np.zeros((len(labels), 1, 1, 1)), labels)}
    splits, again, other = (
        make_splits(given_splits, validation=0.2, test=0.25, seed=s) for s in (seed, seed, seed + 1)
    )
    assert sorted(n for part in splits for n in part.names) == sorted(given_splits["train"].names)
    assert set(splits.train.labels) == set(labels)
    tested = np.bincount(splits.test.labels, minlength=len(counts))
    assert np.abs(tested - 0.25 * np.array(counts)).max() < 2.5
    assert list(splits.test.names) == list(again.test.names) != list(other.test.names)


def test_cifar_10_c_layout(tmp_path):
    np.save(tmp_path / "fog.npy", PIXELS)
    np.save(tmp_path / "labels.npy", LABELS)
    published = PublishedCorruptions(tmp_path, ["a", "b"])
    assert published.names == ["fog"]
    assert np.array_equal(published.read("fog", 3).items, PIXELS[4:6])
    without_validation = PublishedCorruptions(tmp_path, ["a", "b"], ["test/0"]).read("fog", 3)
    assert without_validation.labels.tolist() == [1]


def test_imagenet_c_layout(tmp_path):
    write_folder(tmp_path, {"fog/2/b/x.JPEG": PIXELS[0], "fog/2/b/y.JPEG": PIXELS[1]})
    found = PublishedCorruptions(tmp_path, ["a", "b"], ["val/b/x.JPEG"]).read("fog", 2)
    assert (found.names.tolist(), found.labels.tolist()) == (["b/y.JPEG"], [1])
    with pytest.raises(ValueError, match="neither"):
        PublishedCorruptions(tmp_path / "fog", ["a", "b"])


def test_chances_survive_slicing_and_joining():
    ordinary = Images.from_pixels("train", np.zeros((3, 1, 1, 1), np.uint8), np.arange(3))
    picked = replace(ordinary, chances=np.array([0, 0.25, 0.5]))
    assert picked[[2, 0]].chances.tolist() == [0.5, 0]
    assert Images.concatenate([picked[1:], ordinary[:1]]).chances.tolist() == [0.25, 0.5, 1]
    assert Images.concatenate([ordinary, ordinary[:1]]).chances is None
