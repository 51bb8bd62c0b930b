"""Drives rewards_probe."""

import json
import subprocess
import sys
import textwrap

from harness import probe

ROW = {"prompt": "What is 6 times 7?", "answer": "42"}


class Rewards:
    """A running probe with these rewards. Its log is in `log`."""

    def __init__(self, folder, rewards, **options):
        (folder / "train.jsonl").touch()
        recipe = {
            "model": {"name": "owner/model"},
            "dataset": {"path": "train.jsonl"},
            "grpo": {"num_generations": 2, "max_completion_length": 20, "rewards": rewards},
        }
        (folder / "recipe.yaml").write_text(json.dumps(recipe, ensure_ascii=False))
        self.log_file = folder / "log.txt"
        with self.log_file.open("w") as log:
            self.process = subprocess.Popen(
                [probe("rewards"), folder / "recipe.yaml"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,
                **options,
            )

    @property
    def log(self):
        return self.log_file.read_text()

    def send(self, pairs, step=0):
        """Each pair is a row and a completion, whose bytes stand in for its ids."""
        attempts = []
        for row, text in pairs:
            data = list(text if isinstance(text, bytes) else text.encode())
            attempts.append({"row": json.dumps(row), "bytes": data, "ids": data})
        print(json.dumps({"attempts": attempts, "step": step}), file=self.process.stdin, flush=True)

    def receive(self):
        line = self.process.stdout.readline()
        assert line, self.log
        return json.loads(line)

    def ask(self, pairs, step=0):
        self.send(pairs, step)
        return self.receive()

    def scores(self, *texts, row=ROW):
        """Those of the first reward."""
        reply = self.ask([(row, text) for text in texts])
        assert "scores" in reply, reply
        return reply["scores"][0]

    def error(self, *texts):
        return self.ask([(ROW, text) for text in texts or ["a", "b"]])["reward_error"]

    def try_on(self, *rows):
        print(json.dumps({"try": list(map(json.dumps, rows))}), file=self.process.stdin, flush=True)
        return self.receive()

    def close(self):
        self.process.communicate(timeout=20)


def python_reward(folder, source, **keys):
    """The function `score` of `source`."""
    (folder / "scoring.py").write_text(textwrap.dedent(source))
    usual = {"file": "scoring.py", "function": "score", "python": sys.executable}
    return {"type": "python", **usual, **keys}


def command_reward(folder, source, *arguments, **keys):
    (folder / "grader.py").write_text(textwrap.dedent(source))
    return {"type": "command", "run": [sys.executable, "grader.py", *arguments], **keys}
