import functools

import pytest

from pictures.seeing_runs import Seeing


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """Gives a family's small model."""
    return functools.cache(lambda family: Seeing(tmp_path_factory.mktemp(family), family))
