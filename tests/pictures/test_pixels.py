"""Decoding, against Pillow."""

import io

import numpy as np
from transformers.image_transforms import convert_to_rgb

from pictures.picture_files import every_kind, opened, png
from pictures.probing import decoded
from pictures.seeing_models import noise


def saved(kind, **options):
    file = io.BytesIO()
    noise(64, 64).save(file, kind, **options)
    return file.getvalue()


def decoded_bytes(folder, files):
    paths = [folder / str(i) for i in range(len(files))]
    for path, data in zip(paths, files, strict=True):
        path.write_bytes(data)
    return decoded(paths)


def with_zero_scan_parameters(jpeg):
    """As some phones write them."""
    assert jpeg.count(b"\x03\x11\x00\x3f\x00") == 1
    return jpeg.replace(b"\x03\x11\x00\x3f\x00", b"\x03\x11\x00\x00\x00")


def test_each_kind_of_file_gives_the_very_levels_that_a_processor_starts_from(tmp_path):
    paths = every_kind(tmp_path)
    for path, ours in zip(paths, decoded(paths), strict=True):
        assert np.array_equal(ours, convert_to_rgb(opened(path), return_numpy=True)), path.name


def test_sixteen_bit_grey_keeps_its_shades(tmp_path):
    shades = np.arange(0, 65536, 256, dtype=">u2").reshape(16, 16)
    (ours,) = decoded_bytes(tmp_path, [png(16, 16, 16, 0, shades)])
    assert ours[..., 1].ravel().tolist() == list(range(256))


def test_a_cameras_oddities_change_nothing(tmp_path):
    clean = saved("jpeg")
    odd = [
        clean.replace(b"\xff\xdb", b"stray\xff\xdb", 1),
        clean.replace(b"JFIF\0\x01", b"JFIF\0\x02"),
        with_zero_scan_parameters(clean) + b"a film after the picture",
        saved("jpeg", exif=b"Exif\0\0MM\0*\xff\xff\xff\xff"),
    ]
    first, *others = decoded_bytes(tmp_path, [clean, *odd])
    assert first.shape == (64, 64, 3)
    assert all(np.array_equal(first, other) for other in others)


def test_a_part_of_a_file_is_damaged(tmp_path):
    whole = [saved("jpeg"), saved("jpeg", progressive=True), saved("png"), saved("webp")]
    whole += [saved("webp", lossless=True), with_zero_scan_parameters(whole[0])]
    files = [data[:end] for data in whole for end in [14, len(data) // 2, -20]]
    files.append(whole[-1][:1500] + b"\xff\xd9")
    assert all(levels.shape == (64, 64, 3) for levels in decoded_bytes(tmp_path, whole))
    for error in decoded_bytes(tmp_path, files):
        assert error.startswith("is damaged: ")


def test_a_huge_picture_is_refused_from_its_header(tmp_path):
    jpeg, webp = saved("jpeg"), saved("webp")
    files = {
        "90000 × 80000": png(80_000, 90_000, 8, 2, []),
        "2000000 × 1": png(1, 2_000_000, 8, 2, []),
        "16384 × 8192": jpeg.replace(b"\x08\x00\x40\x00\x40\x03", b"\x08\x20\x00\x40\x00\x03"),
        "16383 × 16383": webp[:26] + b"\xff\x3f\xff\x3f" + webp[30:],
    }
    for size, error in zip(files, decoded_bytes(tmp_path, files.values()), strict=True):
        assert f"has {size} pixels, and the limit is 67,108,864 in all" in error


def test_another_kind_of_file_is_named_for_what_it_is(tmp_path):
    files = {
        "is empty": b"",
        "Git LFS": b"version https://git-lfs.github.com/spec/v1\n",
        "not a JPEG, PNG or WebP": saved("gif"),
        "is animated": saved("webp", save_all=True, append_images=[noise(64, 64, seed=1)]),
    }
    for words, error in zip(files, decoded_bytes(tmp_path, files.values()), strict=True):
        assert words in error
