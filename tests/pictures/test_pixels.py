"""Decoding against Pillow, and patches against each family's image processor."""

import struct
import subprocess
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps
from transformers.image_transforms import convert_to_rgb

from harness import probe
from pictures.seeing_models import FAMILIES, noise, seeing_model


def run(*words):
    return subprocess.run([probe("pictures"), *words], capture_output=True)


def output(*words):
    result = run(*words)
    assert result.returncode == 0, result.stderr
    return result.stdout


def assert_decoded_as_by_pillow(path):
    raw = output("pixels", path)
    ours = np.frombuffer(raw[8:], np.uint8).reshape(*struct.unpack("ii", raw[:8]), 3)
    theirs = convert_to_rgb(ImageOps.exif_transpose(Image.open(path)), return_numpy=True)
    assert ours.shape == theirs.shape
    assert np.abs(ours.astype(int) - theirs).max() <= 1


@pytest.mark.parametrize(
    ("ending", "mode", "options"),
    [
        *[("jpg", mode, {}) for mode in ["RGB", "L", "CMYK"]],
        ("jpg", "RGB", {"progressive": True}),
        *[("png", mode, {}) for mode in ["RGB", "RGBA", "L", "LA", "P", "1"]],
        ("png", "P", {"transparency": 3}),
        ("webp", "RGB", {}),
        ("webp", "RGBA", {"lossless": True}),
    ],
)
def test_each_kind_of_file_gives_pillows_pixels(tmp_path, ending, mode, options):
    path = tmp_path / f"a.{ending}"
    noise(37, 53, channels=4 if "A" in mode else 3).convert(mode).save(path, **options)
    assert_decoded_as_by_pillow(path)


@pytest.mark.parametrize("ending", ["jpg", "png", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_picture_is_turned_upright(tmp_path, ending, orientation):
    exif = Image.Exif()
    exif[0x112] = orientation
    noise(17, 29).save(tmp_path / f"a.{ending}", exif=exif)
    assert_decoded_as_by_pillow(tmp_path / f"a.{ending}")


@pytest.mark.parametrize("ending", ["jpg", "png", "webp"])
def test_half_a_file_is_damaged(tmp_path, ending):
    path = tmp_path / f"a.{ending}"
    noise(64, 64).save(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    result = run("pixels", path)
    assert result.returncode == 2
    assert b"is damaged" in result.stderr


def test_a_huge_picture_is_refused_from_its_header(tmp_path):
    path = tmp_path / "a.png"
    noise(4, 4).save(path)
    small = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", 90_000, 80_000) + small[24:29]
    path.write_bytes(small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:])
    assert "90000 × 80000 pixels" in run("pixels", path).stderr.decode()


def patches_of(family, given):
    values = np.asarray(given["pixel_values"])
    if family == "qwen3_5":
        return values
    if family == "gemma4":
        return values[0][np.asarray(given["image_position_ids"])[0, :, 0] >= 0]
    return values.reshape(-1, 3, 8, 4, 8, 4).transpose(0, 2, 4, 1, 3, 5)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("size", [(5, 7), (36, 44), (97, 211), (300, 130), (900, 8), (8, 900)])
def test_patches_are_the_processors_within_one_level(tmp_path, family, size):
    model = seeing_model(tmp_path, family)
    picture = noise(*size)
    picture.save(tmp_path / "a.png")
    ours = np.frombuffer(output("patches", tmp_path / "a.png", tmp_path), np.float32)
    theirs = patches_of(family, model.images(picture, return_tensors="np")).ravel()
    level = 1 / 255 if family == "gemma4" else 2 / 255
    assert ours.shape == theirs.shape
    assert np.abs(ours - theirs).max() <= level + 1e-6
