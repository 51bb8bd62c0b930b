"""Running ftune as a user would, and reading what it leaves."""

import json
import random
import subprocess

import yaml
from safetensors.torch import load_file

from harness import BUILD, probe


def ftune(*words, status=0, **options):
    done = subprocess.run(
        [BUILD / "ftune", *map(str, words)], capture_output=True, text=True, check=False, **options
    )
    assert done.returncode == status, done.stderr
    return done


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(text):
    return [json.loads(line) for line in text.split("\n") if line]


def token_rows(count, vocabulary, seed=0, longest=40):
    """Random `tokens` rows of uneven length, whose first few ids are not targets."""
    draw = random.Random(seed)
    rows = []
    for _ in range(count):
        ids = [draw.randrange(vocabulary) for _ in range(draw.randint(2, longest))]
        prompt = draw.randrange(1, len(ids))
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return rows


def logits(model, ids, scratch, device="cpu"):
    output = scratch / "logits.safetensors"
    subprocess.run([probe("logits"), model, device, output, *map(str, ids)], check=True)
    return load_file(output)["logits"]


class Run:
    """A recipe in `folder`. Sections given as keywords add to the few defaults."""

    def __init__(self, folder, model, rows, /, **sections):
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / "run"
        self.final = self.path / "final"
        self.recipe = folder / "recipe.yaml"
        self.data = write_rows(folder / "train.jsonl", rows)
        recipe = {"output_dir": str(self.path), "device": "cpu"} | sections
        recipe["model"] = {"name": str(model)} | sections.get("model", {})
        recipe["dataset"] = {"path": str(self.data)} | sections.get("dataset", {})
        self.recipe.write_text(yaml.safe_dump(recipe))

    def train(self, *words, **options):
        self.log = ftune("sft", self.recipe, *words, **options).stderr
        return self

    def metrics(self, field=None):
        lines = read_rows((self.path / "metrics.jsonl").read_text())
        return [line[field] for line in lines if field in line] if field else lines

    def weights_file(self):
        (file,) = self.final.glob("*.safetensors")
        return file

    def weights(self):
        return load_file(self.weights_file())
