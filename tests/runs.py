"""Running ftune as a user would, and reading what it leaves."""

import json
import random
import subprocess
import time
from hashlib import sha256

import pytest
import yaml
from safetensors.torch import load_file

from harness import BUILD, probe

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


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


def outcome(folder):
    """All that a run in `folder` must give again when it is repeated or resumed."""
    measured = ("tokens_per_s", "peak_memory_bytes")
    lines = read_rows((folder / "metrics.jsonl").read_text())
    last = max(folder.glob("checkpoints/step_??????"))
    files = [*folder.glob("final/*.safetensors"), *last.glob("*.safetensors")]
    files += [*folder.glob("completions.jsonl"), *last.glob("*.cbor")]
    return {
        "metrics": [{key: line[key] for key in line if key not in measured} for line in lines],
        "files": {
            str(file.relative_to(folder)): sha256(file.read_bytes()).digest() for file in files
        },
    }


def reseal(checkpoint):
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    for name in manifest["files"]:
        content = (checkpoint / name).read_bytes()
        manifest["files"][name] = {"bytes": len(content), "sha256": sha256(content).hexdigest()}
    del manifest["sha256"]
    manifest["sha256"] = sha256(json.dumps(manifest, indent=2).encode()).hexdigest()
    (checkpoint / "manifest.json").write_text(json.dumps(manifest, indent=2) + "\n")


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
        self.method = "grpo" if "grpo" in sections else "sft"
        self.recipe.write_text(yaml.safe_dump(recipe))

    def train(self, *words, **options):
        self.log = ftune(self.method, self.recipe, *words, **options).stderr
        return self

    def resume(self, *words, **options):
        self.log = ftune("resume", "--ckpt", self.path, *words, **options).stderr
        return self

    def start(self, *words, **options):
        """Starts training in the background."""
        command = [BUILD / "ftune", self.method, self.recipe, *words]
        return subprocess.Popen(command, text=True, **{"stderr": subprocess.PIPE} | options)

    def wait_for_step(self, process, step):
        file = self.path / "metrics.jsonl"
        while not (file.exists() and file.read_text().count("\n") >= step):
            assert process.poll() is None, process.communicate()
            time.sleep(0.002)

    def checkpoint(self, step):
        return self.path / f"checkpoints/step_{step:06}"

    def saved_steps(self):
        return sorted(int(path.name[5:]) for path in self.path.glob("checkpoints/step_??????"))

    def checks(self):
        return json.loads((self.path / "verify.json").read_text())

    def metrics(self, field=None):
        lines = read_rows((self.path / "metrics.jsonl").read_text())
        return [line[field] for line in lines if field in line] if field else lines

    def weights_file(self):
        (file,) = self.final.glob("*.safetensors")
        return file

    def weights(self):
        return load_file(self.weights_file())
