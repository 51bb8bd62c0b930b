#!/usr/bin/env python3
"""The installed `ftune`: starts the program on the LibTorch inside this Python's PyTorch."""

import json
import os
import runpy
import signal
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

PROGRAMS = Path(__file__).resolve().parent.parent / "libexec/ftune"


def folder_of(package: str) -> Path | None:
    """Without importing it, which would take seconds."""
    spec = find_spec(package)
    return Path(spec.origin).parent if spec and spec.origin else None


def name_of(torch_version: str, cuda_version: str | None) -> str:
    """As far as the binary interface depends on them."""
    release = ".".join(torch_version.split(".")[:2])
    return f"PyTorch {release}" + (
        f" for CUDA {cuda_version.split('.')[0]}" if cuda_version else ""
    )


def refuse(needed: str, found: str) -> NoReturn:
    sys.exit(
        f"error: this ftune was built against {needed}, but {sys.executable} has {found}. "
        "Install that PyTorch, or build ftune from source against yours"
    )


def find_torch() -> Path:
    built = json.loads((PROGRAMS / "built_for.json").read_text())
    needed = name_of(built["torch"], built["cuda"])
    torch = folder_of("torch")
    if torch is None:
        refuse(needed, "none")
    versions = runpy.run_path(str(torch / "version.py"))
    # A build for the CPU runs on either kind.
    if name_of(versions["__version__"], built["cuda"] and versions["cuda"]) != needed:
        refuse(needed, f"PyTorch {versions['__version__']}")
    return torch


def main() -> None:
    torch = find_torch()
    nvidia = sorted(torch.parent.glob("nvidia/*/lib"))
    folders = [torch / "lib", *nvidia, folder_of("pyarrow"), os.environ.get("LD_LIBRARY_PATH")]
    os.environ["LD_LIBRARY_PATH"] = ":".join(str(folder) for folder in folders if folder)
    os.environ.setdefault("FTUNE_PYTHON", sys.executable)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(PROGRAMS / "ftune", sys.argv)


if __name__ == "__main__":
    main()
