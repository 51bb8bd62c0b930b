"""Distillation's losses and gradients against TRL's, its teachers, and its runs."""

import json
import math
import shutil
from pathlib import Path
from typing import Any

import pytest
import torch
import yaml
from datasets import Dataset
from safetensors.torch import load_file, save_file
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer
from trl import DistillationConfig, DistillationTrainer

import peer
import preferences
from preferences import LAST_ROWS, LAST_STEP, TRL_SETTINGS, Row, make_run, pairs
from ranks import STRATEGIES, assert_same_steps, layout
from runs import DEVICES, Run, ftune, outcome, read_rows, token_rows, write_rows

LARGER = {"hidden_size": 128, "num_hidden_layers": 3}
SAMPLING = {"max_completion_length": 6}


@pytest.fixture(scope="module")
def model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return preferences.save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def teacher(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return preferences.save_model(tmp_path_factory.mktemp("teacher"), "qwen3", **LARGER)


def replies() -> list[Row]:
    return [{"prompt": row["prompt"], "completion": row["chosen"]} for row in pairs()]


def six_steps(
    folder: Path, model: Path, teacher: Path, rows: list[Row] | None = None, /, **sections: Any
) -> Run:
    sections["distill"] = {"teacher": str(teacher)} | sections.get("distill", {})
    return make_run("distill", folder, model, rows or replies(), **sections)


def trls_loss(policy: Any, run: Run, examples: list[Row], tokenizer: Path) -> Any:
    """Its trainer takes the targets as what a sample has between the results of tools."""
    distill = yaml.safe_load(run.recipe.read_text())["distill"]
    settings = {"beta": distill.get("beta", 0), "temperature": distill.get("temperature", 1)}
    trainer = DistillationTrainer(
        policy,
        peer.load(distill["teacher"]),
        DistillationConfig(run.path.with_name("trl"), **TRL_SETTINGS | settings),
        train_dataset=Dataset.from_list([{"prompt": "unused"}]),
        processing_class=AutoTokenizer.from_pretrained(tokenizer),
    )

    def padded(key: str, filler: int) -> Any:
        rows = [torch.tensor(example[key]) for example in examples]
        return pad_sequence(rows, batch_first=True, padding_value=filler)

    ids, mask = padded("input_ids", 0), (padded("input_ids", -1) >= 0).long()
    inputs = {
        "prompt_ids": ids[:, :1],
        "prompt_mask": mask[:, :1],
        "completion_ids": ids[:, 1:],
        "completion_mask": mask[:, 1:],
        "tool_mask": (padded("labels", -100) >= 0).long()[:, 1:],
    }
    return trainer.compute_loss(policy, inputs)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("beta", "temperature"), [(0, 1), (1, 1), (0.3, 2)])
def test_each_divergence_has_trls_value_and_gradient(
    model: Path, teacher: Path, beta: float, temperature: float, device: str, tmp_path: Path
) -> None:
    distill = {"beta": beta, "temperature": temperature}
    run = six_steps(tmp_path, model, teacher, device=device, distill=distill)
    policy = preferences.before_last_step(preferences.train_to_last_step(run))
    examples = preferences.inspect(run)[0][LAST_ROWS.start :]
    preferences.assert_same_last_step(run, policy, trls_loss(policy, run, examples, model))


@pytest.mark.parametrize("device", DEVICES)
def test_a_step_on_samples_has_trls_loss_for_them(model: Path, device: str, tmp_path: Path) -> None:
    """Without a tokenizer, completions.jsonl has ids. The teacher's logits have a cap."""
    student = peer.save_random_model(tmp_path / "student")
    capped = peer.save_random_model(tmp_path / "teacher", "gemma3_text")
    rows = token_rows(12, peer.VOCABULARY)
    distill = {"on_policy": 0.5, "beta": 0.5, "temperature": 0.8} | SAMPLING
    run = six_steps(tmp_path, student, capped, rows, device=device, distill=distill)
    policy = preferences.before_last_step(preferences.train_to_last_step(run))

    samples = read_rows((run.path / "completions.jsonl").read_text())
    assert [sample["step"] for sample in samples] == [1] * 4 + [LAST_STEP] * 4
    examples = []
    for sample, row in zip(samples[4:], rows[LAST_ROWS.start :], strict=True):
        prompt, reply = ([*map(int, sample[key].split())] for key in ["prompt", "completion"])
        assert prompt == row["input_ids"][: row["labels"].count(-100)]
        examples.append({"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply})
    preferences.assert_same_last_step(run, policy, trls_loss(policy, run, examples, model))


def with_padded_tables(model: Path, folder: Path, rows: int) -> Path:
    shutil.copytree(model, folder)
    weights = load_file(folder / "model.safetensors")
    for name in {"model.embed_tokens.weight", "lm_head.weight"} & weights.keys():
        weights[name] = torch.cat([weights[name], weights[name][:rows]])
    save_file(weights, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["vocab_size"] += rows
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_tables_may_be_padded_differently(model: Path, teacher: Path, tmp_path: Path) -> None:
    sections = {"distill": {"beta": 1}}
    expected = six_steps(tmp_path / "even", model, teacher, **sections).train().metrics()
    wide_student = with_padded_tables(model, tmp_path / "student", 200)
    wide_teacher = with_padded_tables(teacher, tmp_path / "teacher", 7)
    for name, both in {"a": (wide_student, teacher), "b": (model, wide_teacher)}.items():
        assert_same_steps(six_steps(tmp_path / name, *both, **sections).train(), expected)

    # It draws many ids that the teacher lacks, and each ends its sample.
    run = six_steps(tmp_path, wide_student, teacher, distill={"on_policy": 1} | SAMPLING).train()
    first = run.metrics()[0]
    assert first["target_tokens"] < 4 * first["completion_length"] and not first["skipped"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("storage", "on_policy"), [("none", 0), ("nf4", 0.5), ("fp8", 1)], ids=str)
def test_a_run_resumes_evaluates_and_says_what_it_was(
    model: Path, teacher: Path, storage: str, on_policy: float, device: str, tmp_path: Path
) -> None:
    sections = {
        "model": {"precision": "auto", "quantization": "nf4" if storage == "nf4" else "none"},
        "lora": {"dropout": 0.1},
        "distill": {"teacher_quantization": storage, "on_policy": on_policy} | SAMPLING,
        "validation_dataset": {"fraction": 0.25},
    }
    run = six_steps(tmp_path, model, teacher, device=device, **sections).train()
    ftune("resume", "--ckpt", run.checkpoint(2), "--output_dir", tmp_path / "branch")
    assert outcome(tmp_path / "branch") == outcome(run.path)
    assert len(run.metrics("completion_length")) == 6 * on_policy
    card = (run.final / "README.md").read_text()
    assert f"- Teacher: `{teacher.name}`" in card and str(teacher) not in card
    score = json.loads(ftune("eval", run.recipe, "--json", "--ckpt", run.path).stdout)
    assert score == {"val_loss": pytest.approx(run.metrics("val_loss")[-1], rel=1e-5)}


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_ranks_and_partitions_take_the_steps_of_one(
    model: Path, teacher: Path, strategy: str, tmp_path: Path
) -> None:
    """Steps of three examples and of one leave the ranks unequal work."""
    sections = {
        "distill": {"on_policy": 0.5, "beta": 0.5} | SAMPLING,
        "step_scheduler": {"global_batch_size": 3, "local_batch_size": 1, "num_epochs": 1},
        "validation_dataset": {"fraction": 0.25},
    }
    rows = [*replies(), {"prompt": "one more", "completion": "yes"}]
    alone = six_steps(tmp_path / "alone", model, teacher, rows, **sections).train()
    layouts = [layout(2, strategy)]
    if strategy == "shard":
        layouts.append(["--distributed.strategy=split_layers", "--distributed.devices=[cpu, cpu]"])
    for number, words in enumerate(layouts):
        spread = six_steps(tmp_path / str(number), model, teacher, rows, **sections).train(*words)
        assert_same_steps(spread, alone.metrics())


def test_rows_of_prompts_alone_are_sampled_from(model: Path, teacher: Path, tmp_path: Path) -> None:
    for key in ["prompt", "messages"]:
        rows = [{key: row["prompt"]} for row in pairs()]
        run = six_steps(tmp_path / key, model, teacher, rows, distill=SAMPLING).train()
        assert "so distill.on_policy is 1" in run.log and len(run.metrics("completion_length")) == 6
    assert "This run finished" in run.train("--resume").log
    assert "Set it to 1" in run.train("--overwrite", "--distill.on_policy=0.5", status=2).log
    words = ["--model", model, "--data", run.data, f"--distill.teacher={teacher}", "--device=cpu"]
    assert yaml.safe_load(ftune("init", *words).stdout)["distill"]["on_policy"] == 1


def test_a_tokenizer_that_differs_is_refused_by_its_first_difference(
    model: Path, teacher: Path, tmp_path: Path
) -> None:
    other = shutil.copytree(teacher, tmp_path / "other")
    run = six_steps(tmp_path, model, other)
    tokenizer = json.loads((other / "tokenizer.json").read_text())

    def refusal() -> str:
        (other / "tokenizer.json").write_text(json.dumps(tokenizer))
        return str(run.train(status=2).log)

    last = "".join(tokenizer["model"]["merges"].pop())
    assert f'the text "{last.replace("Ġ", " ")}" is [' in refusal()
    ids = tokenizer["model"]["vocab"]
    ids["x"], ids["z"] = ids["z"], ids["x"]
    assert f'id {ids["z"]} is "z" to the teacher, and "x" to the student' in refusal()
    (other / "tokenizer.json").unlink()
    assert "has no tokenizer.json" in run.train(status=2).log


def test_new_tokens_are_named_as_what_the_teacher_lacks(
    model: Path, teacher: Path, tmp_path: Path
) -> None:
    run = six_steps(tmp_path, model, teacher).train("--model.add_tokens=<new>", status=2)
    assert "lacks the tokens of model.add_tokens" in run.log


def test_a_row_that_is_in_a_step_twice_is_sampled_twice(
    model: Path, teacher: Path, tmp_path: Path
) -> None:
    run = six_steps(tmp_path, model, teacher, replies()[:1], distill={"on_policy": 1} | SAMPLING)
    twice = {"sources": [{"path": str(run.data), "weight": 2}]}
    run.train("--dataset", json.dumps(twice), "--step_scheduler.max_steps=1")
    first, second = read_rows((run.path / "completions.jsonl").read_text())
    assert first["completion"] != second["completion"]


def test_a_resume_needs_the_same_teacher(model: Path, teacher: Path, tmp_path: Path) -> None:
    run = six_steps(tmp_path, model, teacher).train()
    words = ["resume", "--ckpt", run.checkpoint(4), "--output_dir", tmp_path / "branch"]
    assert "the teacher changed" in ftune(*words, f"--distill.teacher={model}", status=2).stderr
    ftune(*words, "--distill.teacher", shutil.copytree(teacher, tmp_path / "moved"))
    assert outcome(tmp_path / "branch") == outcome(run.path)


def test_a_teacher_that_is_not_finite_is_named(model: Path, tmp_path: Path) -> None:
    broken = preferences.save_model(tmp_path / "broken", tie_word_embeddings=False)
    weights = load_file(broken / "model.safetensors")
    (poison,) = AutoTokenizer.from_pretrained(model).encode("~", add_special_tokens=False)
    weights["model.embed_tokens.weight"][poison] = math.inf
    save_file(weights, broken / "model.safetensors")
    rows = replies()
    rows[5]["completion"] = "~ yes"
    run = six_steps(tmp_path, model, broken, rows).train()
    assert run.metrics("skipped") == [False, True, False] * 2
    assert "in the teacher, last norm (forward), for train.jsonl:6\n" in run.log


def test_the_plan_holds_the_teacher_and_no_logits_of_a_batch(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    def shape(name: str, width: int) -> Path:
        sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": 4}
        config = {"model_type": "llama", "vocab_size": 262_144, "num_attention_heads": 8} | sizes
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))
        return tmp_path / name

    data = write_rows(tmp_path / "long.jsonl", [{"input_ids": [1] * 8192}])
    sections = {
        "device": "auto",
        "model": {"random_weights": True, "max_seq_length": 8192, "precision": "bf16"},
        "lora": {},
        "dataset": {"path": str(data)},
        "distill": {"teacher_random_weights": True},
    }
    run = six_steps(tmp_path, shape("small", 512), shape("large", 4096), **sections)
    monkeypatch.setenv("FTUNE_ON_HOST", "nothing")
    plan = json.loads(ftune("plan", run.recipe, "--json", "--memory.budget=16GiB").stdout)
    weights = 2 * 262_144 * 4096 + 4 * 16 * 4096**2
    assert plan["parts"]["teacher"] == pytest.approx(2 * weights, rel=1e-3)
    assert plan["parts"]["arena"] < 2 * 8192 * 262_144
    refusal = ftune("plan", run.recipe, "--memory.budget=7.5GiB", status=2).stderr
    assert "for the teacher" in refusal and "distill.teacher_quantization: nf4" in refusal


@pytest.mark.parametrize(
    ("rows", "words", "problem"),
    [
        (None, ["--distill.beta=2"], "expected a number from 0 to 1"),
        (None, ["--distill.teacher=/no/such/folder"], "distill.teacher"),
        (None, ["--distill.on_policy=1", "--model.max_seq_length=512"], "no room for a prompt"),
        ([{"text": "one two"}], ["--distill.on_policy=0.5"], "no prompts to sample from"),
    ],
)
def test_what_is_no_distillation_is_refused(
    model: Path, teacher: Path, rows: Any, words: list[str], problem: str, tmp_path: Path
) -> None:
    assert problem in six_steps(tmp_path, model, teacher, rows).train(*words, status=2).log
