"""Drives pictures_probe."""

import json
import subprocess
from pathlib import Path

import numpy as np

from harness import probe


def run(*words):
    return subprocess.run([probe("pictures"), *map(str, words)], capture_output=True, text=True)


def lines(*words):
    result = run(*words)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def decoded(paths):
    """For each file, its levels or its error."""
    return [
        line.get("error")
        or np.fromfile(f"{path}.raw", np.uint8).reshape(line["height"], line["width"], 3)
        for path, line in zip(paths, lines("pixels", *paths), strict=True)
    ]


def patches(folder, paths, processor_args=None):
    """For each file, its patches' values and each view's rows and columns of patches."""
    found = lines("patches", folder, json.dumps(processor_args or {}), *paths)
    for path, line in zip(paths, found, strict=True):
        raw = Path(f"{path}.raw")
        yield np.fromfile(raw, np.float32), line["grids"]
        raw.unlink()
