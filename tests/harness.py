"""Where the Python tests find the programs under test."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = Path(os.environ.get("FTUNE_BUILD", ROOT / "build"))
CACHE = Path(os.environ.get("FTUNE_CACHE", Path.home() / ".cache/ftune"))  # Of scripts/setup.
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def probe(name):
    """The program built from tests/*/NAME_probe.cpp."""
    return BUILD / "tests" / f"{name}_probe"


def preload(folder, source):
    """The variable that makes a program call the functions of this C++ in place of others."""
    library = folder / "preloaded.so"
    command = ["g++", "-shared", "-fPIC", "-x", "c++", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)
    return {"LD_PRELOAD": str(library)}
