"""The summary of a data set, and the cache that keeps large ones."""

import json
import os
import subprocess
import time

import pytest

from data.probed_model import chat
from data.small_model import TEMPLATE
from harness import probe

DAY = 24 * 3600
# A column that nothing reads makes the file large enough to be cached, and still quick to read.
ROWS = [{"messages": chat(f"hello {i}", "yes"), "id": "x" * 2**20} for i in range(8)]


class Loads:
    def __init__(self, model):
        model.run("show", [*ROWS, {"messages": chat("no reply")}], limit=1)
        self.recipe = model.folder / "recipe.yaml"
        self.folder = model.folder / "cache/examples"

    def start(self, *words, now=0):
        command = [probe("data"), "totals", self.recipe, str(now), "--dataset.limit=null", *words]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    def finish(self, process):
        totals, self.log = process.communicate()
        assert process.returncode == 0, self.log
        return json.loads(totals)

    def __call__(self, *words, **options):
        return self.finish(self.start(*words, **options))

    def hits(self, *words, **options):
        self(*words, **options)
        return "Using the examples cached" in self.log


@pytest.fixture
def load(model):
    return Loads(model)


def test_the_summary_counts_lengths_duplicates_and_overlap(model, tmp_path):
    rows = [{"input_ids": [1] * length} for length in [*range(2, 101), 7]]
    (tmp_path / "held.jsonl").write_text('{"input_ids": [2, 2]}\n{"input_ids": [1, 1]}')
    model.run("totals", rows, "0", "--validation_dataset.path=held.jsonl")
    assert (
        "dataset: 100 examples from tokens rows; 5,056 tokens, 98% targets; "
        "lengths: median 50, 90% 90, 99% 99, longest 100\n"
    ) in model.log
    assert (
        "1 duplicate of earlier examples, all kept (train.jsonl:100 repeats train.jsonl:6)"
        in model.log
    )
    assert "1 row also in the training set (held.jsonl:2)" in model.log
    assert not (tmp_path / "cache").exists()


def test_special_tokens_are_listed_and_reported_inside_messages(model):
    rows = [{"messages": chat("a", "b")}, {"messages": chat("a <|end|>", "b")}]
    (totals,) = model.lines("totals", rows, "0")
    assert model.peer.convert_ids_to_tokens(totals["special_ids"]) == ["<s>", "<|turn|>", "<|end|>"]
    assert "in 1 row (train.jsonl:2: <|end|>), a message spells out a special token" in model.log


def test_a_second_start_gets_the_same_examples_warnings_and_summary(load):
    held_out = "--validation_dataset.fraction=0.25"
    first, log = load(held_out), load.log
    assert "dropped 1 row with no target" in log
    assert load(held_out) == first
    notice, _, rest = load.log.partition("\n")
    assert notice.startswith("Using the examples cached")
    assert rest == log
    assert not load.hits(held_out, "--seed=1")


def test_only_what_shapes_the_examples_is_in_the_key(load, model):
    load()
    assert load.hits("--seed=1", "--optimizer.lr=1", "--dataset.shuffle=false", now=5 * DAY)
    for word in ["--model.max_seq_length=99", "--dataset.train_on=all"]:
        assert not load.hits(word)
    for name, old, new in [
        ("train.jsonl", "hello 1", "hello 2"),
        ("tokenizer.json", '"add_prefix_space": false', '"add_prefix_space": true'),
        ("tokenizer_config.json", '"bos_token": "<s>"', '"bos_token": "</s>"'),
        ("chat_template.jinja", "<|turn|>", "<|turn|> "),
        ("config.json", "[3]", "[2, 3]"),
    ]:
        path = model.folder / name
        before = path.stat()
        path.write_text(path.read_text().replace(old, new))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert not load.hits(), name


def test_the_day_is_in_the_key_of_a_template_that_reads_it(load, model):
    (model.folder / "chat_template.jinja").write_text("{{ strftime_now('%d %H') }}" + TEMPLATE)
    evening = load(now=DAY - 1)
    assert load.hits(now=1)
    assert load(now=DAY)["train"] != evening["train"]
    assert load("--model.max_seq_length=999", now=1) == evening


def test_runs_at_once_a_damaged_entry_and_an_unwritable_folder_do_no_harm(load, monkeypatch):
    first, *others = map(load.finish, [load.start() for _ in range(3)])
    assert others == [first, first]
    (entry,) = load.folder.iterdir()
    entry.write_bytes(entry.read_bytes()[:-8])
    assert not load.hits()
    assert load.hits()

    monkeypatch.setenv("FTUNE_CACHE", str(load.recipe))
    assert load() == first
    assert "can't be cached" in load.log


def test_the_oldest_entries_and_abandoned_drafts_make_room(load):
    load.folder.mkdir(parents=True)
    ages = {f"{hours}.examples": hours for hours in range(1, 21)}
    ages |= {".killed.examples.1.partial": 2, ".live.examples.1.partial": 0, "other": 99}
    for name, hours in ages.items():
        (load.folder / name).touch()
        os.utime(load.folder / name, (0, time.time() - 3600 * hours))
    load()
    left = {path.name for path in load.folder.iterdir()} & ages.keys()
    assert left == {f"{hours}.examples" for hours in range(1, 16)} | {
        ".live.examples.1.partial",
        "other",
    }

    with (load.folder / "2.examples").open("wb") as sparse:
        sparse.truncate(20 << 30)
    load("--dataset.train_on=all")
    assert not (load.folder / "2.examples").exists()
