"""A slice of a split has the rows that the `datasets` library gives it."""

import datasets
import pytest

from runs import write_rows

SIZES = [13, 30, 7]  # With 50 rows, an odd percentage is half a row.


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "set").mkdir()
    for shard, size in enumerate(SIZES):
        rows = [{"prompt": f"{shard}.{n}", "completion": "yes"} for n in range(size)]
        write_rows(tmp_path / f"set/train-0000{shard}-of-00003.jsonl", rows)
    return tmp_path / "set"


def theirs(folder, split):
    files = sorted(map(str, folder.iterdir()))
    return datasets.load_dataset("json", data_files=files, split=split, cache_dir=folder / "../hf")


def prompts(model, examples):
    return [model.text(example).split("user\n")[1].split("<")[0] for example in examples]


def test_slices_across_files(model, folder):
    counts = [":5", "13:", "10:45", "43:44", "-9:", ":-40", "-99:2", "40:1_000", ":"]
    for bounds in [*counts, ":10%", "1%:3%", "5%:75%", "-25%:", "20:30%"]:
        split = f"train[{bounds}]"
        ours = prompts(model, model.lines("inspect", folder, split=split))
        assert ours == list(theirs(folder, split)["prompt"]), split


@pytest.mark.parametrize("seed", [0, 42, 2**31 - 1])
def test_a_seed_makes_samples_that_do_not_overlap(model, folder, seed):
    shuffled = list(theirs(folder, "train").shuffle(seed=seed)["prompt"])
    settings = {"split": "train[:20]", "slice_seed": seed}
    settings["sections"] = {"validation_dataset": {"path": str(folder), "split": "train[20:26]"}}
    for side, expected in [([], shuffled[:20]), (["--validation"], shuffled[20:26])]:
        ours = prompts(model, model.lines("inspect", folder, *side, **settings))
        assert sorted(ours) == sorted(expected)


def test_prompts_for_rollouts_are_sliced_too(model, folder):
    grpo = {"grpo": {"rewards": [{"type": "length", "target": 5}]}}
    examples = model.lines("inspect", folder, split="train[12:]", limit=2, sections=grpo)
    assert prompts(model, examples) == ["0.12", "1.0"]


def test_rows_outside_the_slice_are_not_judged(model):
    rows = [{"what": 1}, {"text": "yes"}, {"text": []}]
    assert len(model.inspect(rows, split="train[1:2]")) == 1


def test_a_stray_line_does_not_shift_a_slice(model, folder):
    first = min(folder.iterdir())
    first.write_text("# exported on Monday\n" + first.read_text())
    assert f"{first.name}:1" in model.refusal(folder, split="train[1:3]")
    examples = model.lines("inspect", folder, split="train[1:3]", bad_rows="skip")
    assert prompts(model, examples) == ["0.1", "0.2"]


@pytest.mark.parametrize("split", ["train[5]", "train[:101%]", "train[1:2:3]", "a[:1]+b[:1]"])
def test_a_malformed_slice_is_refused(model, folder, split):
    assert f'dataset.split is "{split}"; expected one split' in model.refusal(folder, split=split)


def test_an_empty_slice_is_refused_and_an_idle_seed_mentioned(model, folder):
    assert "takes nothing of 50 rows" in model.refusal(folder, split="train[60:]")
    assert len(model.inspect(folder, slice_seed=1)) == 50
    assert "dataset.slice_seed has no effect" in model.log
