"""Folders of small images."""

import numpy as np
from PIL import Image

PLAIN = ["train/cat/1.png", "train/dog/2.png", "val/cat/3.png", "val/dog/4.png"]


def noise(seed, height=8, width=8):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def save(root, name, image, **options):
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    image.save(root / name, **options)


def tree(root, names=PLAIN):
    for seed, name in enumerate(names):
        save(root, name, noise(seed))
    return root
