"""Image folders as people have them, resizing, and random resized crops. torchvision is the oracle."""

import os
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import ks_2samp
from torchvision import datasets, transforms

from gradwire import ConfigError, DataError
from gradwire.data import Source, image_files
from gradwire.data.augmentation import ResizedCrop
from gradwire_experiments import run
from image_trees import PLAIN, noise, save, tree

MEAN, DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[:, :, None, None]


def load(root, **keys):
    return Source.build({"name": "folder", "path": root, "image_size": 8, **keys}).load()


def everything(split, seed=None):
    return split.batch(np.arange(len(split)), None if seed is None else np.random.default_rng(seed))


def pixels(split, seed=None):
    return ((everything(split, seed)[0] * DEVIATION + MEAN) * 255).round().permute(0, 2, 3, 1).numpy()


def test_a_folder_gives_what_torchvision_gives(tmp_path):
    for seed, (height, width) in enumerate([(40, 31), (21, 50), (9, 9), (1, 7), (32, 32), (60, 45)]):
        for split in ("train", "val"):
            name = f"{split}/{['b', 'a', 'Z'][seed % 3]}/{seed}.{['png', 'jpg'][seed % 2]}"
            save(tmp_path, name, noise(seed, height, width))
    usual = [transforms.Resize(16), transforms.CenterCrop(14), transforms.ToTensor()]
    usual.append(transforms.Normalize(MEAN.flatten(), DEVIATION.flatten()))
    theirs = datasets.ImageFolder(tmp_path / "val", transforms.Compose(usual))
    data = load(tmp_path, image_size=14, augment=False)
    assert (data.classes, data.input_shape) == (3, (3, 14, 14))
    for inputs, labels in (everything(data.test), everything(data.train, seed=0)):
        assert labels.tolist() == theirs.targets
        torch.testing.assert_close(
            inputs, torch.stack([x for x, _ in theirs]), atol=0.02, rtol=0
        )  # one level


def test_every_kind_of_image_is_read_as_a_viewer_shows_it(tmp_path):
    upright = noise(0)
    grey, exif = np.array(upright)[..., 0], Image.Exif()
    exif[0x0112] = 6  # turn it clockwise to show it
    palette = Image.new("P", (8, 8), 1)
    palette.putpalette([0, 0, 0, 10, 20, 30])
    cases = {
        "a.PNG": (upright.rotate(90), {"exif": exif}, upright),
        "b.tiff": (upright.rotate(90), {"exif": exif}, upright),
        "c.JPG": (upright.rotate(90), {"exif": exif, "quality": 100, "subsampling": 0}, upright),
        "d.bmp": (Image.fromarray(grey), {}, grey[..., None]),
        "e.png": (Image.fromarray(grey.astype(np.uint16) * 257), {}, grey[..., None]),
        "f.tif": (Image.fromarray(grey.astype(np.float32) / 255), {}, grey[..., None]),
        "g.png": (Image.new("RGBA", (8, 8), (255, 0, 0, 51)), {}, (255, 204, 204)),
        "h.png": (Image.new("LA", (8, 8), (9, 0)), {}, 255),
        "i.gif": (palette, {}, (10, 20, 30)),
        "j.png": (palette, {"transparency": 1}, 255),
        "k.jpeg": (Image.new("CMYK", (300, 200), (0, 255, 255, 0)), {}, (255, 0, 0)),
        "l.jpg": (upright, {"format": "PNG"}, upright),
        "m/deeper.webp": (upright, {"lossless": True}, upright),
    }
    for name, (image, options, _) in cases.items():
        save(tmp_path, f"train/cat/{name}", image, **options)
    found = pixels(load(tree(tmp_path, PLAIN[2:3]), centre_crop=1).train)
    for image, (name, (_, _, expected)) in zip(found, cases.items(), strict=True):
        assert np.abs(image - np.array(expected)).max() <= (4 if name == "c.JPG" else 0), name


def test_strays_are_left_out_and_labels_agree_across_splits(tmp_path):
    names = ["Train/ant/1.png", "Train/Bee/2.png", "Train/caf\u00e9/3.png", "Train/.ipynb_checkpoints/4.png"]
    names += ["Train/loose.png", "VALID/bee/5.png", "VALID/cafe\u0301/6.png", "VALID/asp/7.png"]
    tree(tmp_path, [*names, "test/unlabelled.png", "Train/__MACOSX/ant/1.png"])
    for stray in ("ant/._1.png", "ant/Thumbs.db", "ant/notes.txt", "ant/8.HEIC", ".DS_Store"):
        (tmp_path / "Train" / stray).write_text("stray")
    (tmp_path / "Train/New folder").mkdir()
    (tmp_path / "Train/ant/up").symlink_to(tmp_path)
    (tmp_path / "VALID/ant").symlink_to(tmp_path / "Train/Bee")
    with pytest.warns(UserWarning) as caught:
        data = load(tmp_path)
    assert (data.classes, data.train.labels.tolist(), data.test.labels.tolist()) == (
        4,
        [0, 1, 2],
        [1, 3, 0, 2],
    )
    for warning, word in zip(caught, ["8.HEIC", "loose.png", "test has no", "images: asp"], strict=True):
        assert word in str(warning.message)


def test_letters_keep_their_case_and_val_beside_test_validates(tmp_path):
    data = load(tree(tmp_path, ["train/A/1.png", "train/a/2.png", "val/a/3.png", "test/A/4.png"]))
    assert [split.labels.tolist() for split in (data.train, data.validation, data.test)] == [[0, 1], [1], [0]]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "has no folder train"),
        (["cat/1.png", "dog/2.png"], "Its folders are: cat, dog"),
        (PLAIN[:2], "has no folder val or test"),
        (["train/1.png", *PLAIN[2:]], "train has no folders of images"),
        ([*PLAIN[:2], "test/1.png"], "test has no folders of images"),
        ([*PLAIN[:2], "val/images/1.png"], "has the classes images, and .* has none of them"),
        ([*PLAIN, "valid/cat/1.png"], "both val and valid"),
    ],
)
def test_another_layout_is_refused(tmp_path, names, message):
    with pytest.raises(DataError, match=message):
        load(tree(tmp_path, names))


def test_a_broken_image_is_named_before_training_or_when_it_is_reached(tmp_path):
    cut, page = tree(tmp_path) / PLAIN[1], tmp_path / PLAIN[3]
    cut.write_bytes(cut.read_bytes()[:100])
    page.write_text("<html>Not found</html>")
    with pytest.raises(DataError, match=r"(?s)dog/2\.png: .*truncated.*dog/4\.png: it is damaged"):
        load(tmp_path)
    train = load(tmp_path, verify=False).train  # only a batch's files are opened
    assert train.batch(np.array([0]))[1].tolist() == [0]
    with pytest.raises(DataError, match=r"dog/2\.png"):
        train.batch(np.array([1]))
    cut.write_bytes(b"")
    with pytest.raises(DataError, match=r"dog/2\.png: it is empty"):
        load(tmp_path)
    cut.unlink()
    cut.symlink_to("gone.png")
    with pytest.raises(DataError, match=r"dog/2\.png: No such file"):
        load(tmp_path)


def test_a_run_on_a_large_folder_resumes_once_its_broken_image_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(image_files, "_QUICK_BYTES", 1)  # 16 files are then read beforehand
    root = tree(tmp_path / "images", [f"train/{n % 2}/{n}.png" for n in range(20)] + ["val/0/0.png"])
    table = {"data": {"name": "folder", "path": root, "image_size": 8}, "model": "logreg", "workers": 1}
    table |= {"batch_size": 2, "epochs": 1, "checkpoint_every": 1}
    early = 0
    for file in sorted(root.glob("train/*/*")):
        content = file.read_bytes()
        file.write_bytes(content[:60])
        try:
            load(root)
            late = file
        except DataError:
            early += 1
        file.write_bytes(content)
    assert early == 16
    late.write_text("broken")
    with pytest.raises(DataError, match=late.name):
        load(root, verify=True)
    with pytest.raises(DataError, match=f"{late.name}.*Replace it"):
        run(table, out=tmp_path / "resumed")
    noise(99, 20, 30).save(late)
    for name in ("resumed", "unbroken"):
        run(table, out=tmp_path / name)
    assert (tmp_path / "resumed/logs/rank-0.log").read_text().count("starts after round 0") == 1
    assert (tmp_path / "resumed/model.pt").read_bytes() == (tmp_path / "unbroken/model.pt").read_bytes()


def test_resuming_takes_a_copy_of_the_images_but_not_one_changed_pixel(tmp_path):
    root = tree(tmp_path / "first", [f"train/{n % 2}/{n}.bmp" for n in range(40)] + ["val/0/0.bmp"])
    table = {"data": {"name": "folder", "path": root, "image_size": 8}, "model": "logreg", "workers": 1}
    run(table, ["rounds=1"], out=tmp_path / "run")
    copy = shutil.copytree(root, tmp_path / "second", copy_function=shutil.copyfile)
    run(table, ["rounds=2", f"data.path={copy}"], out=tmp_path / "run")
    file = copy / "train/0/10.bmp"
    content, before = file.read_bytes(), file.stat()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(DataError, match="the data is not what the run"):
        run(table, ["rounds=3", f"data.path={copy}"], out=tmp_path / "run")


@pytest.mark.parametrize(("height", "width"), [(60, 80), (4, 100)])
def test_resized_crops_have_torchvisions_distribution(height, width):
    rng, image = np.random.default_rng(0), torch.empty(3, height, width)
    ours = np.array([ResizedCrop().draw(height, width, rng) for _ in range(1000)])
    with torch.random.fork_rng():
        torch.manual_seed(0)
        draw = transforms.RandomResizedCrop.get_params
        theirs = np.array([draw(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(1000)])
    assert ks_2samp(ours[:, :4], theirs, method="asymp").pvalue.min() > 0.01
    assert ours[:, 4].mean() == pytest.approx(0.5, abs=0.05)


def cropped(images, seed, size):
    rng, results = np.random.default_rng(seed), []
    for image in images:
        *window, mirrored = ResizedCrop().draw(*image.shape[1:], rng)
        crop = transforms.functional.resized_crop(image, *window, [size, size])
        results.append(crop.flip(2) if mirrored else crop)
    return torch.stack(results)


def test_a_folders_crops_come_from_the_generator_and_spare_the_test_set(tmp_path):
    images = [noise(seed, 30, 20 + seed) for seed in range(6)]
    for seed, image in enumerate(images):
        save(tmp_path, f"train/cat/{seed}.png", image)
    data = load(tree(tmp_path, PLAIN[2:3]), image_size=12)
    expected = cropped([transforms.functional.pil_to_tensor(image).float() for image in images], 5, 12)
    np.testing.assert_allclose(pixels(data.train, seed=5), expected.permute(0, 2, 3, 1), atol=1.01)
    assert (pixels(data.test, seed=5) == pixels(data.test)).all()
    shifted = pixels(load(tmp_path, crop="padded").train, seed=5)
    assert (shifted == 0).all(3).all(2).any()  # a row of padding


@pytest.mark.parametrize("size", [14, 32, 45])
def test_stored_images_are_resized_and_cropped_as_by_torchvision(size):
    def digits(**keys):
        return Source.build({"name": "digits", "subset": 6, "test_subset": 3, "validation": 2, **keys}).load()

    stored, resize = digits(), transforms.Resize(size)
    data = digits(image_size=size, crop="resized").to("cpu")
    assert data.input_shape == (3, size, size)
    inputs, labels = everything(stored.train)
    torch.testing.assert_close(
        everything(data.train, 1), (cropped(inputs, 1, size), labels), atol=1e-4, rtol=0
    )
    torch.testing.assert_close(everything(data.train.subset(np.array([4])))[0], resize(inputs[4:5]))
    for split in ("test", "validation"):
        found, whole = (everything(getattr(each, split), 1)[0] for each in (data, stored))
        torch.testing.assert_close(found, resize(whole))
    padded = everything(digits(image_size=size, augment=True).train, 1)[0]
    torch.testing.assert_close(padded, resize(everything(digits(augment=True).train, 1)[0]))
    assert not digits(image_size=size, crop="resized", augment=False).train.augments


def test_a_users_function_that_takes_image_size_applies_it_itself(tmp_path):
    (tmp_path / "own.py").write_text(
        "import torch\n"
        "def told(image_size): return 2 * [[(torch.zeros(3, image_size, 2 * image_size), 0)]]\n"
        "def untold(): return told(5)\n"
    )
    for name, shape in (("told", (3, 6, 12)), ("untold", (3, 6, 6))):
        data = Source.build({"name": f"{tmp_path}/own.py:{name}", "image_size": 6}).load()
        assert everything(data.train)[0].shape[1:] == data.input_shape == shape


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"name": "tokens", "image_size": 8}, "image_size: is for images"),
        ({"name": "digits", "min_crop_area": 0.5}, 'is for crop = "resized"'),
        ({"name": "digits", "image_size": 0}, "image_size: should be greater"),
    ],
)
def test_impossible_keys_are_refused(table, message):
    with pytest.raises(ConfigError, match=message):
        Source.build(table).load()
