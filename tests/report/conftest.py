import json
import subprocess

import pytest
import yaml

from harness import probe
from loggers import offline_environment


class StandIn:
    """A run whose steps are given, for all that follows a run."""

    def __init__(self, folder, name="run"):
        self.path = folder / name
        self.environment = offline_environment(folder)
        self.file = folder / "recipe.yaml"
        (folder / "train.jsonl").touch()
        self.recipe = {
            "output_dir": str(self.path),
            "model": {"name": "owner/model"},
            "dataset": {"path": "train.jsonl"},
        }

    def start(self, *words, step=0, end="finished"):
        self.file.write_text(yaml.safe_dump(self.recipe))
        command = [probe("report"), "follow", str(step), end, self.file, *words]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        self.process = subprocess.Popen(command, text=True, env=self.environment, **pipes)
        return self

    def add(self, lines):
        for line in lines:
            print(json.dumps(line), file=self.process.stdin, flush=True)
            assert self.process.stdout.readline() == "\n", self.process.communicate()
        return self

    def end(self):
        self.log = self.process.communicate()[1]
        assert self.process.returncode == 0, self.log
        return self

    def follow(self, lines, *words, **options):
        return self.start(*words, **options).add(lines).end()


@pytest.fixture
def stand_in(tmp_path):
    return lambda name="run": StandIn(tmp_path, name)


@pytest.fixture
def steps():
    def make(first, last, **fields):
        usual = {"grad_norm": 1.5, "lr": 1e-4, "tokens": 100, "tokens_per_s": 50.0}
        usual |= {"peak_memory_bytes": 3 << 30, "skipped": False}
        return [{"step": n, "loss": 8 / n} | usual | fields for n in range(first, last + 1)]

    return make
