"""Reads a folder that has a folder of images for each class."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tilegrad import Error
from tilegrad_compiler.core.dtypes import FLOATS, NDArray
from tilegrad_compiler.core.values import Value
from tilegrad_compiler.memory import require_memory


class Preparation(NamedTuple):
    size: int | None = None
    mean: Sequence[float] = (0,)
    deviation: Sequence[float] = (1,)


def files_in(folder: Path) -> list[Path]:
    from PIL import Image

    known = {key for key, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    found = (x for inner in folder.iterdir() if inner.is_dir() for x in inner.rglob("*"))
    shown = (x for x in found if not any(p.startswith(".") for p in x.relative_to(folder).parts))
    if not (files := sorted(x for x in shown if x.suffix.lower() in known and x.is_file())):
        raise Error(f"{folder} has neither .npy files nor a folder of images for each class.")
    return files


def read(files: Sequence[Path], like: Value, how: Preparation) -> NDArray:
    """Stretched to the input's size. A float input gets `(pixel / 255 - mean) / deviation`."""
    from PIL import Image, ImageOps

    axis = next((a for a in (1, 3) if like.ndim == 4 and like.shape[a] in (1, 3)), None)
    if axis is None:
        raise Error(f"Images need an input of 1 or 3 channels, and the model's is {like}.")
    channels, sides = (
        1 if like.shape[axis] == 1 else 3,
        like.shape[2:] if axis == 1 else like.shape[1:3],
    )
    height, width = (n if isinstance(n, int) else how.size or 0 for n in sides)
    if not (height and width):
        raise Error("The model takes images of any size. Choose one with --image-size.")
    if not {len(how.mean), len(how.deviation)} <= {1, channels} or not all(how.deviation):
        raise Error(f"--mean and --std take 1 or {channels} numbers, and --std no zero.")
    require_memory(len(files) * height * width * channels * like.dtype.itemsize, "The images")
    shape = (channels, height, width) if axis == 1 else (height, width, channels)
    images = np.empty((len(files), *shape), like.dtype)
    for i, path in enumerate(files):
        try:
            with Image.open(path) as opened:
                image = ImageOps.exif_transpose(opened)
                if image.mode.startswith("I;16"):  # `convert` would clip it
                    image = Image.fromarray((np.asarray(image) // 257).astype(np.uint8))
                image = image.convert("L" if channels == 1 else "RGB")
                image = image.resize((width, height), Image.Resampling.BILINEAR)
                pixels = np.atleast_3d(np.asarray(image))
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            raise Error(f"Cannot read the image {path}: {error}") from None
        if like.dtype in FLOATS:
            pixels = (pixels / 255 - np.array(how.mean)) / np.array(how.deviation)
        images[i] = np.moveaxis(pixels, 2, axis - 1)
    return images
