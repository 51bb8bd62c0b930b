"""A file of each kind that ftune reads."""

import struct
import zlib

import numpy as np
from PIL import Image, ImageOps

from pictures.seeing_models import noise

KINDS = [
    *[("jpg", mode, {}) for mode in ["RGB", "L", "CMYK"]],
    ("jpg", "RGB", {"progressive": True, "subsampling": 1}),
    ("jpg", "RGB", {"keep_rgb": True, "restart_marker_rows": 1}),
    *[("png", mode, {}) for mode in ["RGB", "RGBA", "L", "LA", "P", "1"]],
    ("png", "P", {"transparency": bytes(range(0, 250, 2))}),
    ("png", "L", {"transparency": 128}),
    *[("webp", mode, {"lossless": exact}) for mode in ["RGB", "RGBA"] for exact in [False, True]],
]


def png(height, width, depth, colour_type, rows, interlace=0):
    """For the kinds that Pillow doesn't write."""

    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, interlace)
    data = b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    return b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(data) + chunk(b"IEND")


def interlaced_png(levels):
    passes = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2)]
    parts = [levels[y::down, x::across] for y, x, down, across in [*passes, (1, 0, 2, 1)]]
    return png(*levels.shape[:2], 8, 2, [row for part in parts for row in part], interlace=1)


def every_kind(folder, height=37, width=53):
    paths = []

    def path(name):
        paths.append(folder / f"{len(paths)}_{name}")
        return paths[-1]

    for ending, mode, options in KINDS:
        picture = noise(height, width, channels=4)
        if mode == "CMYK":
            picture = Image.frombytes(mode, picture.size, picture.tobytes())
        picture = picture if "A" in mode or mode == "CMYK" else picture.convert("RGB")
        picture.convert(mode).save(path(f"{mode}.{ending}"), **options)
    for colour_type, channels in [(2, 3), (6, 4)]:
        deep = np.random.default_rng(0).integers(0, 65536, (height, width, channels)).astype(">u2")
        path("deep.png").write_bytes(png(height, width, 16, colour_type, deep))
    path("interlaced.png").write_bytes(interlaced_png(np.asarray(noise(height, width))))
    for ending in ["jpg", "png", "webp"]:
        for orientation in range(2, 9):
            exif = Image.Exif()
            exif.endian = "<" if orientation % 2 else ">"
            exif[0x112] = orientation
            noise(height, width).save(path(f"turned{orientation}.{ending}"), exif=exif)
    return paths


def opened(path):
    """As the datasets library gives it to a processor."""
    return ImageOps.exif_transpose(Image.open(path))
