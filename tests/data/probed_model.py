"""Drives ftune and data_probe, beside transformers on the same tokenizer."""

import itertools
import json
import re
import subprocess
from datetime import UTC, datetime
from unittest import mock

from transformers import AutoTokenizer
from transformers.utils import chat_template_utils

from harness import BUILD, probe

NOW = datetime.fromtimestamp(1_700_000_000, UTC)  # As in data_probe.cpp.
SHAPE = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 100_000,
}


def chat(*contents):
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": next(roles), "content": content} for content in contents]


class Model:
    """A folder with a tokenizer, as ftune and transformers each see it."""

    def __init__(self, folder, stop_tokens=()):
        self.folder = folder
        self.peer = AutoTokenizer.from_pretrained(folder)
        stop_ids = self.peer.convert_tokens_to_ids(list(stop_tokens))
        config = SHAPE | {"vocab_size": len(self.peer), "eos_token_id": stop_ids}
        (folder / "config.json").write_text(json.dumps(config))

    def run(
        self, command, rows, *words, max_seq_length=100_000, cores=None, sections=None, **dataset
    ):
        """`rows` is a list, or the path of data that is already written. The command "inspect" is
        ftune's own, and the others are the probe's."""
        data = rows
        if isinstance(rows, list):
            data = self.folder / "train.jsonl"
            data.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
        recipe = self.folder / "recipe.yaml"
        model = {"name": str(self.folder), "max_seq_length": max_seq_length}
        dataset = {"path": str(data), **dataset}
        recipe.write_text(json.dumps({"model": model, "dataset": dataset} | (sections or {})))
        pinned = ["taskset", "--cpu-list", cores] if cores else []
        program = [probe("data"), command, recipe]
        if command == "inspect":
            program = [BUILD / "ftune", command, recipe, "--json"]
        result = subprocess.run([*pinned, *program, *words], capture_output=True, text=True)
        self.log = result.stderr
        return result

    def lines(self, *arguments, **settings):
        result = self.run(*arguments, **settings)
        assert result.returncode == 0, result.stderr
        return [json.loads(line) for line in result.stdout.split("\n") if line]

    def examples(self, rows, **settings):
        return self.lines("examples", rows, **settings)

    def example(self, row, **settings):
        (example,) = self.examples([row], **settings)
        return example

    def prompts(self, rows, **settings):
        return self.lines("prompts", rows, self.folder / "train.jsonl", **settings)

    def refusal(self, rows, **settings):
        result = self.run("inspect", rows, **settings)
        assert result.returncode == 2, result.stderr
        return result.stderr

    def chat_ids(self, messages, **options):
        with mock.patch.object(chat_template_utils, "datetime", mock.Mock(now=lambda: NOW)):
            return self.peer.apply_chat_template(messages, return_dict=False, **options)

    def text(self, example):
        """With its targets between brackets."""
        text = ""
        pairs = zip(example["input_ids"], example["labels"], strict=True)
        for is_target, run in itertools.groupby(pairs, lambda pair: pair[1] != -100):
            part = self.peer.decode([token for token, _ in run])
            text += f"⟦{part}⟧" if is_target else part
        return text

    def texts(self, rows, **settings):
        return [self.text(example) for example in self.examples(rows, **settings)]

    def inspect(self, rows, *words, **settings):
        """The texts that `ftune inspect` finds."""
        return [self.text(example) for example in self.lines("inspect", rows, *words, **settings)]

    def replies(self, examples):
        """For each run of targets in `examples`, the ids before it and its text."""
        found = []
        for example in examples:
            start = 0
            for is_target, run in itertools.groupby(example["labels"], lambda label: label != -100):
                ids = list(run)
                if is_target:
                    found.append((example["input_ids"][:start], self.peer.decode(ids)))
                start += len(ids)
        return found

    def follows(self, ids, prompt):
        """Whether `ids` are those of `prompt`, and perhaps an empty thought's as context."""
        rest = self.peer.decode(ids[len(prompt) :])
        return ids[: len(prompt)] == prompt and re.fullmatch(r"(\n?</think>\n*)?", rest) is not None

    def targets(self, example):
        """The text of each run of targets."""
        runs = itertools.groupby(example["labels"], lambda label: label != -100)
        return [self.peer.decode(list(ids)) for is_target, ids in runs if is_target]
