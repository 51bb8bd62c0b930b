import sys

import pytest

from rewards.probed_rewards import ROW, Rewards, command_reward, python_reward
from rewards.real_runs import short_run


@pytest.fixture
def start(tmp_path):
    """Starts a probe with the rewards that it is given."""
    started = []

    def start(*rewards, **options):
        started.append(Rewards(tmp_path, rewards, **options))
        return started[-1]

    yield start
    for rewards in started:
        rewards.process.kill()
        rewards.process.wait()


@pytest.fixture
def refusal(tmp_path):
    """What ftune says as it refuses a reward, before it has written anything."""

    def refusal(reward, rows=(ROW,), **options):
        run = short_run(tmp_path, reward, rows=[row | {"prompt": "a"} for row in rows])
        run.train(status=2, **options)
        assert not run.path.exists()
        return run.log

    return refusal


@pytest.fixture(autouse=True)
def keep_to_the_test_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("FTUNE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("FTUNE_PYTHON", sys.executable)


@pytest.fixture
def python(start, tmp_path):
    return lambda source, **keys: start(python_reward(tmp_path, source, **keys))


@pytest.fixture
def command(start, tmp_path):
    return lambda *words, **keys: start(command_reward(tmp_path, *words, **keys))
