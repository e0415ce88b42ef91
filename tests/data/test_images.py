"""An image as people really save it gives the pixels that a viewer shows."""

import numpy as np
import pytest
from PIL import Image

from fastragen.data.images.pictures import MOST_BYTES, picture_of
from fastragen.errors import ImageError
from tests.support.vision import file_of, noise

CLEAN = noise(0, 24, 16)


def digest(file):
    return picture_of(file, "it").digest


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return file_of(CLEAN.transpose(Image.Transpose.ROTATE_90), exif=exif)


@pytest.mark.parametrize(
    "file",
    [
        file_of(CLEAN, "BMP"),
        file_of(CLEAN, "TIFF"),
        file_of(CLEAN, "WEBP", lossless=True),
        file_of(CLEAN.convert("RGBA")),
        turned(),
    ],
    ids=["BMP", "TIFF", "WebP", "RGBA", "EXIF"],
)
def test_the_same_pixels_are_the_same_image(file):
    assert digest(file) == digest(CLEAN) != digest(noise(1, 24, 16))


def test_transparency_is_white_and_16_bits_are_scaled():
    assert digest(file_of(Image.new("RGBA", (4, 4)))) == digest(Image.new("RGB", (4, 4), "white"))
    grey = CLEAN.convert("L")
    assert digest(file_of(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257))) == digest(grey)


def test_a_task_may_go_on_drawing_on_its_image():
    canvas = CLEAN.copy()
    picture = picture_of(canvas, "it")
    canvas.paste("red", (0, 0, 8, 8))
    assert picture.digest == digest(CLEAN)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (bytes, "not a whole file"),
        (lambda: b"<svg/>", "not a whole file"),
        (lambda: file_of(CLEAN)[:600], "truncated"),
        (lambda: bytes(MOST_BYTES + 1), "the limit is 64"),
        (lambda: "data:image/png;base64,@@", "base64"),
        (lambda: Image.new("F", (4, 4)), "Convert it to 8 bits"),
        (lambda: "absent.png", "there is no file"),
    ],
)
def test_a_bad_image_is_named_with_its_cause(make, cause, tmp_path):
    with pytest.raises(ImageError, match=f"row 3 cannot be used: .*{cause}"):
        picture_of(make(), "row 3", tmp_path).pixels()
