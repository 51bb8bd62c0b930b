#!/usr/bin/env python3
"""The installed `ftune`: starts the program on a LibTorch of the release that it was built against.

That is the one inside this Python's PyTorch, or else a copy of ftune's own, fetched on first use.
"""

import ctypes
import fcntl
import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

PROGRAMS = Path(__file__).resolve().parent.parent / "libexec/ftune"


class Interface(NamedTuple):
    """What the binary interface of a PyTorch depends on."""

    release: str
    cuda_major: str | None

    @staticmethod
    def of(version: str, cuda: str | None) -> "Interface":
        return Interface(".".join(version.split(".")[:2]), cuda.split(".")[0] if cuda else None)

    def runs_on(self, other: "Interface") -> bool:
        return self.release == other.release and self.cuda_major in (None, other.cuda_major)


def interface_of(torch: Path) -> Interface:
    """Without importing it, which would take seconds."""
    versions = runpy.run_path(str(torch / "version.py"))
    return Interface.of(versions["__version__"], versions["cuda"])


def environments_torch() -> Path | None:
    spec = find_spec("torch")
    folder = Path(spec.origin).parent if spec and spec.origin else None
    return folder if folder and (folder / "lib/libtorch_cpu.so").exists() else None


def cache_folder() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("FTUNE_CACHE") or caches / "ftune").absolute()


def pip_install(requirement: str, target: Path) -> bool:
    # Only native libraries are used, so the wheels needn't be for this Python.
    command = [sys.executable, "-m", "pip", "install", requirement, f"--target={target}"]
    command += ["--python-version=3.11", "--only-binary=:all:", "--no-user", "--no-compile"]
    command += ["--no-cache-dir", "--no-warn-conflicts"]
    # The environment's constraints are not this copy's, and /tmp may be too small for it.
    variables = os.environ | {"PIP_CONSTRAINT": os.devnull, "TMPDIR": str(target.parent)}
    variables |= {"PIP_REQUIRE_VIRTUALENV": "false", "PIP_ROOT_USER_ACTION": "ignore"}
    done = subprocess.run(
        command, env=variables, cwd=target.parent, stdin=subprocess.DEVNULL, stdout=sys.stderr
    )
    return done.returncode == 0


def own_copy(package: str, version: str) -> Path:
    """The folder of a package in ftune's cache, where no environment sees it."""
    folder = cache_folder() / "packages" / f"{package}-{version}"
    if folder.exists():
        return folder / package
    unfinished = folder.with_name(f"{folder.name}.unfinished")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_name(f"{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # The ranks of a job start together.
        if not folder.exists():
            print(f"Fetching ftune's own {package} {version}, once, to {folder}", file=sys.stderr)
            shutil.rmtree(unfinished, ignore_errors=True)
            unfinished.mkdir()
            try:
                if not pip_install(f"{package}=={version}", unfinished / "site"):
                    raise OSError(f"pip can't fetch {package} {version}")
                (unfinished / "site").rename(folder)
            finally:
                shutil.rmtree(unfinished)
    return folder / package


def find_torch() -> Path:
    built = json.loads((PROGRAMS / "built_for.json").read_text())
    needed = Interface.of(built["torch"], built["cuda"])
    torch = environments_torch()
    if torch and needed.runs_on(interface_of(torch)):
        return torch
    try:
        torch = own_copy("torch", built["torch"].partition("+")[0])
        if needed.runs_on(interface_of(torch)):
            return torch
        reason = "the package index has it only for another CUDA"
    except OSError as error:
        reason = str(error)
    sys.exit(
        f"error: this ftune was built against PyTorch {built['torch']}, which {sys.executable} "
        f"doesn't have, and it can't get its own copy: {reason}. Install that PyTorch, or build "
        "ftune from source against yours"
    )


def expect_libcurl() -> None:
    try:
        ctypes.CDLL("libcurl.so.4")
    except OSError:
        sys.exit(
            "error: ftune needs the system's libcurl. On Debian or Ubuntu: apt install libcurl4"
        )


def main() -> None:
    expect_libcurl()
    torch = find_torch()
    # The program restores the user's path, lest a reward's Python load this LibTorch for its own.
    users = os.environ["FTUNE_USER_LIBRARY_PATH"] = os.environ.get("LD_LIBRARY_PATH", "")
    folders = [torch / "lib", *sorted(torch.parent.glob("nvidia/*/lib")), users]
    os.environ["LD_LIBRARY_PATH"] = ":".join(str(folder) for folder in folders if folder)
    # What uv tool or pipx makes for ftune alone is not the user's Python.
    if not any(
        Path(sys.prefix, mark).exists() for mark in ("uv-receipt.toml", "pipx_metadata.json")
    ):
        os.environ.setdefault("FTUNE_PYTHON", sys.executable)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(PROGRAMS / "ftune", sys.argv)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
