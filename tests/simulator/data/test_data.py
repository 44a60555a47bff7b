"""The digits, synthetic data and npz files; subsets and augmentation."""

import itertools

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

from gradwire import ConfigError, DataError
from gradwire.data import Source

IMAGES = np.random.default_rng(0).integers(1, 256, (12, 6, 8, 3), np.uint8)
NUMBERS = np.arange(12, dtype=np.float64)[:, None]  # each example is its own index
LABELS = np.arange(12) % 3


def everything(split):
    return split.batch(np.arange(len(split)))


@pytest.fixture
def npz(tmp_path):
    """Saves arrays, of which `x` and `y` go into both splits, and loads them with the other keys."""

    def load(x=NUMBERS, y=LABELS, arrays=None, **keys):
        arrays = {"x_train": x, "y_train": y, "x_test": x[:4], "y_test": y[:4], **(arrays or {})}
        np.savez(tmp_path / "data.npz", **{key: value for key, value in arrays.items() if value is not None})
        return Source.build({"name": "npz", "path": tmp_path / "data.npz", **keys}).load()

    return load


def test_the_digits_are_scikit_learns_each_in_one_split():
    pixels, labels = load_digits(return_X_y=True)
    data = Source.build("digits").load()
    assert (len(data.train), len(data.test), data.classes, data.input_shape) == (1442, 355, 10, (3, 32, 32))
    inputs, targets = map(torch.cat, zip(everything(data.train), everything(data.test), strict=True))
    grey = (16 * (inputs - inputs.min()) / (inputs.max() - inputs.min())).round()[:, 0, ::4, ::4]
    found = torch.column_stack([grey.flatten(1), targets]).tolist()
    assert sorted(found) == sorted(np.column_stack([pixels, labels]).tolist())


def test_synthetic_data_is_fixed_balanced_and_can_be_learnt():
    table = {"name": "synthetic", "examples": 200, "test_examples": 40, "classes": 4, "shape": [64]}
    data = Source.build(table).load()
    (x, y), (x_test, y_test) = everything(data.train), everything(data.test)
    centres = torch.stack([x[y == label].mean(0) for label in range(4)])
    assert y.bincount().tolist() == [50] * 4
    assert torch.cdist(x_test, centres).argmin(1).equal(y_test)
    assert torch.cdist(x_test, x).min() > 1
    assert Source.build({**table, "noise": 2}).load().digest() != data.digest()
    assert Source.build(table).load().digest() == data.digest()
    with pytest.raises(ConfigError, match="GB"):
        Source.build({"name": "synthetic", "examples": 10**12}).load()


def test_float_inputs_and_targets_are_used_as_they_are(npz):
    data = npz(y=NUMBERS / 4)
    inputs, targets = data.train.batch(np.array([7, 2]))
    assert (inputs.tolist(), targets.tolist(), data.classes) == ([[7], [2]], [[1.75], [0.5]], None)
    assert inputs.dtype == targets.dtype == torch.float32


@pytest.mark.parametrize(
    ("stored", "channels"),
    [(IMAGES, 3), (IMAGES.transpose(0, 3, 1, 2), 3), (IMAGES[..., 0], 1), (IMAGES[:, None, ..., 0], 1)],
    ids=["channels last", "channels first", "grey", "grey, channels first"],
)
def test_uint8_images_are_normalised_by_the_training_set(npz, stored, channels):
    images = IMAGES[..., :channels].astype(np.float64)
    expected = ((images - images.mean((0, 1, 2))) / images.std((0, 1, 2))).transpose(0, 3, 1, 2)
    data = npz(stored)
    assert data.input_shape == (channels, 6, 8)
    np.testing.assert_allclose(everything(data.train)[0], expected, atol=1e-5)
    np.testing.assert_allclose(everything(data.test)[0], expected[:4], atol=1e-5)


@pytest.mark.parametrize(
    "labels", [LABELS[:, None], LABELS.astype(np.uint8), LABELS.astype(">i4"), LABELS * 1.0]
)
def test_labels_may_be_of_any_type(npz, labels):
    targets = everything(npz(y=labels, classes=3).train)[1]
    assert (targets.tolist(), targets.dtype) == (LABELS.tolist(), torch.int64)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": np.where(NUMBERS == 5, np.nan, NUMBERS)}, "x_train has NaN.*first in example 5"),
        ({"x": np.where(NUMBERS == 6, 1e300, NUMBERS)}, "infinite in float32.*example 6"),
        ({"x": NUMBERS.astype(object)}, "x_train holds Python objects"),
        ({"x": IMAGES.astype(np.int64)}, "Save images as uint8"),
        ({"x": IMAGES[:, :3]}, "whether channels come first or last"),
        ({"y": LABELS - 1}, "y_train has the label -1 in example 0"),
        ({"y": LABELS, "classes": 2}, "label 2 in example 2. Labels must run from 0 to 1"),
        ({"y": LABELS / 2, "classes": 3}, "0.5 in example 1, which is not a class label"),
        ({"y": np.where(LABELS == 2, 255, LABELS)}, "go up to 255, but only 3"),
        ({"y": np.eye(3, dtype=int)[LABELS]}, "one-hot"),
        ({"y": LABELS.astype(str)}, "must hold numbers"),
        ({"y": LABELS[:11]}, "x_train has 12 examples, but y_train has 11"),
        ({"arrays": {"y_test": None}}, "has no y_test"),
        ({"arrays": {"x_test": NUMBERS[:0]}}, "x_test .* holds no examples"),
        ({"arrays": {"x_test": IMAGES[:4]}}, "must be alike"),
        ({"arrays": {"client_train": np.full(12, np.nan)}}, "no client for example 0"),
        ({"arrays": {"client_test": LABELS[:4]}}, "no client_train"),
        ({"arrays": {"client_train": LABELS, "client_test": LABELS}}, "but client_test has 12"),
        ({"arrays": {"client_train": LABELS, "client_test": list("0120")}}, "both hold numbers"),
    ],
)
def test_faulty_arrays_are_named(npz, change, message):
    with pytest.raises(DataError, match=r"data\.npz.*" + message):
        npz(**change)


def test_a_damaged_npz_is_named(npz, tmp_path):
    npz(IMAGES)
    whole = (tmp_path / "data.npz").read_bytes()
    for content in (whole[:-100], b"", whole[:900] + bytes([whole[900] ^ 1]) + whole[901:]):
        (tmp_path / "data.npz").write_bytes(content)
        with pytest.raises(DataError, match=r"data\.npz.*cut short, damaged"):
            Source.build({"name": "npz", "path": tmp_path}).load()


def test_a_folder_stands_for_its_only_npz(npz, tmp_path):
    source = Source.build({"name": "npz", "path": tmp_path})
    with pytest.raises(DataError, match=r"no \.npz file"):
        source.load()
    assert npz().digest() == source.load().digest()
    (tmp_path / "other.npz").touch()
    with pytest.raises(DataError, match=r"several \.npz files: data\.npz, other\.npz"):
        source.load()


def test_validation_and_subsets_keep_examples_apart_and_with_their_labels_and_clients(npz):
    def numbers(split):
        inputs, labels = everything(split)
        assert labels.equal(inputs.flatten().long() % 3)
        return inputs.flatten().long().tolist()

    whole = npz(validation=0.25)
    part = npz(arrays={"client_train": np.arange(12) // 2}, validation=3, subset=5, test_subset=0.5)
    assert sorted(numbers(whole.train) + numbers(whole.validation)) == list(range(12))
    assert numbers(part.validation) == numbers(whole.validation)
    assert set(numbers(part.train)) < set(numbers(whole.train))
    assert (len(part.train), len(part.validation), len(part.test)) == (5, 3, 2)
    assert part.clients.tolist() == [number // 2 for number in numbers(part.train)]


def test_a_client_has_one_number_in_both_splits(npz):
    def load(names, **keys):
        return npz(
            arrays={"client_train": np.array(list("dbc" * 4), "S"), "client_test": list(names)}, **keys
        )

    data = load("cadc")
    assert (data.clients.tolist(), data.test_clients.tolist()) == ([2, 0, 1] * 4, [1, 3, 2, 1])
    assert data.digest() != load("cadd").digest()
    part = load("bcda", test_subset=3)
    assert part.test_clients.tolist() == everything(part.test)[0].flatten().tolist() != [0, 1, 2]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"subset": 13}, "subset: asks for 13 examples, and there are 12"),
        ({"subset": 1.0}, "subset: 1.0 could mean one example or all"),
        ({"test_subset": 2.5}, "test_subset: expected a number of examples"),
        ({"validation": 12}, "validation: holds out all"),
        ({"augment": True}, "augment: is for images"),
        ({"subest": 3}, 'Did you mean "subset"'),
    ],
)
def test_impossible_keys_are_refused(npz, keys, message):
    with pytest.raises(ConfigError, match=message):
        npz(**keys)


@pytest.mark.parametrize("as_bytes", [True, False])
def test_augmentation_gives_every_crop_and_flip_of_the_padded_image_and_nothing_else(npz, as_bytes):
    data = npz(IMAGES if as_bytes else IMAGES.transpose(0, 3, 1, 2) / 1, augment=True, validation=2)
    first = np.zeros(3000, np.int64)
    image = data.train.batch(first[:1])[0][0].numpy()
    black = -IMAGES.mean((0, 1, 2)) / IMAGES.std((0, 1, 2)) if as_bytes else np.zeros(3)
    padded = np.broadcast_to(black[:, None, None], (3, 14, 16)).astype(np.float32)
    padded[:, 4:10, 4:12] = image
    crops = [
        padded[:, top : top + 6, left : left + 8][..., ::step]
        for top, left, step in itertools.product(range(9), range(9), (1, -1))
    ]
    inputs, _ = data.train.batch(first, np.random.default_rng(0))
    distances = torch.cdist(inputs.flatten(1), torch.tensor(np.array(crops)).flatten(1), p=1).min(1)
    assert distances.values.max() < 1e-3
    assert len(distances.indices.unique()) == 9 * 9 * 2
    assert inputs.equal(data.train.batch(first, np.random.default_rng(0))[0])
    for split in (data.test, data.validation):
        assert split.batch(first[:9], np.random.default_rng(0))[0].equal(split.batch(first[:9])[0])


def test_changing_a_batch_does_not_change_the_data(npz):
    data = npz()
    for tensor in everything(data.train):
        tensor.zero_()
    assert [tensor.sum() for tensor in everything(data.train)] == [66, 12]


@pytest.mark.parametrize(
    ("labels", "keys"), [(LABELS + 1, {}), (LABELS + 1.0, {"classes": 3}), (np.array([2, 4, 5])[LABELS], {})]
)
def test_labels_that_do_not_start_at_zero_make_no_empty_class(npz, labels, keys):
    with pytest.warns(UserWarning, match="are the classes 0 to 2"):
        data = npz(y=labels, **keys)
    assert data.classes == 3 and data.train.labels.tolist() == LABELS.tolist()
    assert data.test.labels.tolist() == LABELS[:4].tolist()


def test_labels_stay_as_they_are_if_the_classes_are_stated(npz):
    data = npz(y=LABELS + 1, classes=4)
    assert data.classes == 4 and data.train.labels.tolist() == (LABELS + 1).tolist()


@pytest.mark.parametrize(
    "names", [("x_val", "y_val"), ("X_valid", "y_valid"), ("x_validation", "y_validation")]
)
def test_an_npz_may_hold_a_validation_set(npz, names):
    arrays = dict(zip(names, (NUMBERS[7:], LABELS[7:]), strict=True))
    data = npz(arrays=arrays)
    assert everything(data.validation)[0].flatten().tolist() == [7, 8, 9, 10, 11] and len(data.train) == 12
    without_test = npz(arrays=arrays | {"x_test": None, "y_test": None})
    assert without_test.validation is None and without_test.test.labels.tolist() == LABELS[7:].tolist()
    with pytest.warns(UserWarning, match="needs both x_val and y_val"):
        assert npz(arrays={names[0]: NUMBERS}).validation is None
