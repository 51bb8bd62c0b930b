import pytest

from rewards.probed_rewards import Rewards, command_reward, python_reward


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


@pytest.fixture(autouse=True)
def keep_to_the_test_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))


@pytest.fixture
def python(start, tmp_path):
    return lambda source, **keys: start(python_reward(tmp_path, source, **keys))


@pytest.fixture
def command(start, tmp_path):
    return lambda *words, **keys: start(command_reward(tmp_path, *words, **keys))
