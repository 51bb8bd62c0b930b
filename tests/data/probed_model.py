"""Drives data_probe, beside transformers on the same tokenizer."""

import itertools
import json
import subprocess
from datetime import UTC, datetime

from transformers import AutoTokenizer

from harness import probe

NOW = datetime.fromtimestamp(1_700_000_000, UTC)  # As in data_probe.cpp.


def chat(*contents):
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": next(roles), "content": content} for content in contents]


class Model:
    """A folder with a tokenizer, as ftune and transformers each see it."""

    def __init__(self, folder, stop_tokens=()):
        self.folder = folder
        self.peer = AutoTokenizer.from_pretrained(folder)
        stop_ids = self.peer.convert_tokens_to_ids(list(stop_tokens))
        config = {"vocab_size": len(self.peer), "eos_token_id": stop_ids}
        (folder / "config.json").write_text(json.dumps(config))

    def run(self, command, rows, *words, max_seq_length=100_000, cores=None, **dataset):
        """`rows` is a list, or the path of data that is already written."""
        data = rows
        if isinstance(rows, list):
            data = self.folder / "train.jsonl"
            data.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
        recipe = self.folder / "recipe.yaml"
        model = {"name": str(self.folder), "max_seq_length": max_seq_length}
        recipe.write_text(json.dumps({"model": model, "dataset": {"path": str(data), **dataset}}))
        pinned = ["taskset", "--cpu-list", cores] if cores else []
        result = subprocess.run(
            [*pinned, probe("data"), command, recipe, *words], capture_output=True, text=True
        )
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
        result = self.run("examples", rows, **settings)
        assert result.returncode == 2, result.stderr
        return result.stderr

    def chat_ids(self, messages, **options):
        return self.peer.apply_chat_template(
            messages, return_dict=False, strftime_now=NOW.strftime, **options
        )

    def texts(self, rows, **settings):
        """Each example's text, with its targets between brackets."""
        texts = []
        for example in self.examples(rows, **settings):
            pairs = zip(example["input_ids"], example["labels"], strict=True)
            texts.append("")
            for is_target, run in itertools.groupby(pairs, lambda pair: pair[1] != -100):
                text = self.peer.decode([token for token, _ in run])
                texts[-1] += f"⟦{text}⟧" if is_target else text
        return texts

    def targets(self, example):
        """The text of each run of targets."""
        runs = itertools.groupby(example["labels"], lambda label: label != -100)
        return [self.peer.decode(list(ids)) for is_target, ids in runs if is_target]
