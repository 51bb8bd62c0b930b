import pytest

import peer


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A small Llama with random weights, which tests must leave as it is."""
    return peer.save_random_model(tmp_path_factory.mktemp("model"))
