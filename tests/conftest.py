"""Fixtures for the tests that compare ftune with transformers, PEFT and tokenizers."""

import os
from pathlib import Path

import pytest

from harness import SMOLLM

# Tests run side by side, and the threads of the peers' PyTorch would spin while they wait.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")


def pytest_runtest_setup(item):
    wanted = item.get_closest_marker("gpu") is not None
    if wanted or item.get_closest_marker("without_gpu"):
        import torch

        if torch.cuda.is_available() != wanted:
            pytest.skip("needs a CUDA device" if wanted else "plans for a GPU that is absent")


@pytest.fixture(scope="session")
def smollm():
    """The folder of SmolLM2-135M-Instruct, from the Hugging Face cache or the Hub."""
    from huggingface_hub import hf_hub_download

    # By name, since a mirror of the Hub may serve a repository's files but not list them.
    folder = Path(hf_hub_download(SMOLLM, "config.json")).parent
    for name in (
        "generation_config.json",
        "merges.txt",
        "model.safetensors",
        "special_tokens_map.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "vocab.json",
    ):
        hf_hub_download(SMOLLM, name)
    return folder


@pytest.fixture(scope="session")
def samples():
    """A folder of other people's tokenizers, templates and data; see docs/development.md."""
    if "FTUNE_SAMPLES" not in os.environ:
        pytest.skip("FTUNE_SAMPLES is not set")
    return Path(os.environ["FTUNE_SAMPLES"])
