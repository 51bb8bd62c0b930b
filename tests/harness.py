"""Where the Python tests find the programs under test."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = Path(os.environ.get("FTUNE_BUILD", ROOT / "build"))
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def probe(name):
    """The program built from tests/*/NAME_probe.cpp."""
    return BUILD / "tests" / f"{name}_probe"
