"""Fixtures for the tests that compare ftune with transformers, PEFT and tokenizers."""

import os
from pathlib import Path

import pytest

from harness import SMOLLM


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def smollm():
    """The folder of SmolLM2-135M-Instruct, from the Hugging Face cache or the Hub."""
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(SMOLLM, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


@pytest.fixture(scope="session")
def samples():
    """A folder of other people's tokenizers, templates and data; see docs/development.md."""
    if "FTUNE_SAMPLES" not in os.environ:
        pytest.skip("FTUNE_SAMPLES is not set")
    return Path(os.environ["FTUNE_SAMPLES"])
