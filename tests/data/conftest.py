import pytest

from data.small_model import make_model


@pytest.fixture
def model(tmp_path):
    return make_model(tmp_path)


@pytest.fixture(autouse=True)
def keep_to_the_test_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FTUNE_CACHE", str(tmp_path / "cache"))
