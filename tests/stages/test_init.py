"""`ftune init`, and the examples in --help."""

import json
import re
import shlex

import pytest
import yaml

import letters
from data.small_model import TEMPLATE, make_model
from runs import ftune, token_rows, write_rows


def init(folder, *words, status=0):
    done = ftune("init", *words, cwd=folder, status=status)
    (folder / "recipe.yaml").write_text(done.stdout)
    return yaml.safe_load(done.stdout), done


def rows_of_lengths(lengths):
    return [{"input_ids": [n % 7, n % 11, n % 13] + [1] * (k - 3)} for n, k in enumerate(lengths)]


def test_the_recipe_runs_as_printed_without_a_warning(model, tmp_path):
    write_rows(tmp_path / "my ${rows}: #1.jsonl", token_rows(40, 50))
    recipe, done = init(tmp_path, "--model", model, "--data", "my ${rows}: #1.jsonl")
    assert recipe["lora"]["rank"] == 16
    assert "This is 54 steps on 36 examples" in done.stdout
    assert [file.name for file in tmp_path.iterdir() if file.is_dir()] == []
    log = ftune("sft", "recipe.yaml", cwd=tmp_path).stderr
    assert "54 steps" in log and "no effect" not in log and "val loss" in log

    again, _ = init(tmp_path, "--model", "runs/recipe/final", "--data", "my*.jsonl")
    assert "lora" not in again and again["optimizer"]["lr"] == 2e-4
    ftune("plan", "recipe.yaml", cwd=tmp_path)


@pytest.mark.parametrize(
    ("lengths", "context", "length", "batch", "epochs", "fraction"),
    [
        ([5], 8192, 256, 1, 3, None),
        ([10] * 99 + [300], 8192, 512, 4, 3, 0.1),
        ([10] * 5999 + [7000], 8192, 4096, 16, 1, 0.05),
        ([5000] * 4, 8192, 5120, 1, 3, None),
        ([500] * 4, 100, 100, 1, 3, None),
    ],
    ids=["one row", "few", "an outlier", "all long", "a short context"],
)
def test_the_settings_suit_the_data(tmp_path, lengths, context, length, batch, epochs, fraction):
    letters.save_model(tmp_path / "model", max_position_embeddings=context)
    write_rows(tmp_path / "train.jsonl", rows_of_lengths(lengths))
    recipe, done = init(tmp_path, "--model=model", "--data=train.jsonl", "--model.random_weights")
    steps = recipe["step_scheduler"]
    assert recipe["model"] == {"name": "model", "max_seq_length": length, "random_weights": True}
    assert (steps["global_batch_size"], steps["num_epochs"]) == (batch, epochs)
    assert recipe.get("validation_dataset", {}).get("fraction") == fraction
    assert ("are cut" in done.stdout.replace("\n  #", "")) == (max(lengths) > length)


def test_overrides_win_and_are_written_down(tmp_path):
    letters.save_model(tmp_path / "model")
    (tmp_path / "faq.csv").write_text("left,right\n" + "abc,def\n" * 40)
    words = ["--model=model", "--data=faq.csv", "--model.random_weights"]
    assert "Say which is which" in init(tmp_path, *words, status=2)[1].stderr
    words += ["--dataset.columns={prompt: left, completion: right}", "--lora=false", "--verify"]
    words += ["--validation_dataset.path=faq.csv", "--step_scheduler.max_steps=2", "--seed=1"]
    recipe, _ = init(tmp_path, *words)
    assert recipe["dataset"]["columns"] == {"prompt": "left", "completion": "right"}
    assert (recipe["seed"], recipe["verify"], recipe["optimizer"]["lr"]) == (1, {}, 2e-5)
    assert list(recipe["validation_dataset"]) == ["path"] and "lora" not in recipe
    assert "no effect" not in ftune("plan", "recipe.yaml", cwd=tmp_path).stderr


MESSAGES = [(["ham", "ham", "spam"][n % 3], f"This is message number {n}.") for n in range(40)]


@pytest.mark.parametrize("template", [TEMPLATE, None], ids=["chat", "plain"])
def test_a_table_of_labels_without_a_header_gives_a_classifier(tmp_path, template):
    make_model(tmp_path / "model", template=template)
    (tmp_path / "Messages").write_text("".join(f"{a}\t{b}\n" for a, b in MESSAGES))
    words = ["--model=model", "--data=Messages", "--model.random_weights"]
    recipe, _ = init(tmp_path, *words, "--step_scheduler.max_steps=2")
    assert recipe["evaluation"]["metrics"] == [{"type": "exact_match"}]
    data = recipe["dataset"]
    assert data["column_names"] == ["label", "text"] and data["columns"]["completion"] == "label"
    assert "ham or spam" in data["system_prompt" if template else "prompt_pattern"]
    log = ftune("sft", "recipe.yaml", cwd=tmp_path).stderr
    assert "36 examples" in log and "with a val_exact_match" in log and "warning" not in log


@pytest.mark.parametrize(
    ("row", "columns", "pattern"),
    [
        (lambda a, b, n: {"v1": a, "v2": b}, {"prompt": "v2", "completion": "v1"}, None),
        (
            lambda a, b, n: {"id": n, "text": b, "label": int(a == "ham"), "label_text": a},
            {"prompt": "text", "completion": "label_text", "unused": "label"},
            None,
        ),
        (
            lambda a, b, n: {"claim": b, "source": "web", "proof": b + b, "verdict": "${" + a},
            {"completion": "verdict"},
            "claim: {claim}\nproof: {proof}",
        ),
        (lambda a, b, n: {"text": b, "source": a}, None, None),
    ],
    ids=["any names", "names and numbers", "two texts", "no label"],
)
def test_a_label_column_is_recognised(tmp_path, row, columns, pattern):
    make_model(tmp_path / "model")
    write_rows(tmp_path / "rows.jsonl", [row(a, b, n) for n, (a, b) in enumerate(MESSAGES)])
    recipe, _ = init(tmp_path, "--model=model", "--data=rows.jsonl", "--model.random_weights")
    data = recipe["dataset"]
    assert (data.get("columns"), data.get("prompt_pattern")) == (columns, pattern)
    assert ("evaluation" in recipe) == (columns is not None)
    ftune("plan", "recipe.yaml", cwd=tmp_path)


@pytest.mark.parametrize(
    ("objective", "rows"),
    [
        ("dpo", [{"prompt": "a", "chosen": "b", "rejected": "c"}] * 4),
        ("kto", [{"prompt": "a", "completion": "b", "label": n < 3} for n in range(4)]),
    ],
)
def test_rows_that_judge_their_replies_choose_the_objective(tmp_path, objective, rows):
    letters.save_model(tmp_path / "model")
    write_rows(tmp_path / "train.jsonl", rows)
    words = ["--model=model", "--data=train.jsonl", "--model.random_weights"]
    assert (
        f"ftune {objective}" in init(tmp_path, *words, f"--{objective}=false", status=2)[1].stderr
    )
    recipe, done = init(tmp_path, *words)
    assert objective in recipe and f"ftune {objective} recipe.yaml" in done.stdout
    ftune(objective, "recipe.yaml", "--step_scheduler.max_steps=1", cwd=tmp_path)


def test_rewards_make_it_a_grpo_recipe(tmp_path):
    letters.save_model(tmp_path / "model")
    write_rows(tmp_path / "train.jsonl", letters.prompts(4))
    words = ["--grpo.rewards=[{type: regex, pattern: a}]", "--grpo.max_completion_length=4"]
    _, done = init(
        tmp_path, "--model=model", "--data=train.jsonl", "--model.random_weights", *words
    )
    assert "ftune grpo recipe.yaml" in done.stdout
    ftune("grpo", "recipe.yaml", cwd=tmp_path)


def test_four_bits_are_chosen_only_if_needed(tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 8}
    letters.save_model(tmp_path / "model", **sizes, num_attention_heads=32)
    write_rows(tmp_path / "train.jsonl", rows_of_lengths([10] * 4))
    words = ["--model=model", "--data=train.jsonl", "--model.random_weights", "--memory.budget"]
    assert "quantization" not in init(tmp_path, *words, "12GiB")[0]["model"]
    for host, reason in [("3GiB", "fit otherwise"), ("16GiB", "for speed")]:
        recipe, done = init(tmp_path, *words, "3GiB", f"--memory.host_budget={host}")
        assert recipe["model"]["quantization"] == "nf4"
        assert reason in " ".join(done.stdout.replace("#", "").split())
    assert json.loads(ftune("plan", "recipe.yaml", "--json", cwd=tmp_path).stdout)
    recipe, done = init(tmp_path, *words, "0.5GiB", status=2)
    assert "doesn't fit" in done.stderr and recipe["memory"]["budget"] == "0.5GiB"


def test_without_arguments_it_prints_a_template(model, tmp_path):
    recipe, done = init(tmp_path)
    assert (recipe["dataset"]["path"], done.stderr) == ("train.jsonl", "")
    write_rows(tmp_path / "train.jsonl", token_rows(4, 50))
    ftune("plan", "recipe.yaml", "--model.name", model, cwd=tmp_path)
    assert "no such file" in init(tmp_path, "--data=absent.jsonl", status=2)[1].stderr


def test_every_command_has_examples_of_options_that_exist():
    top = ftune("--help").stdout
    commands = re.findall(r"^  (\w+) ", top.split("SUBCOMMANDS:")[1].split("Examples:")[0], re.M)
    helps = {command: ftune(command, "--help").stdout for command in commands}
    assert {"init", "sft", "report"} < set(helps)
    keys = ftune("keys").stdout + "--lora"
    for command, text in [("", top), *helps.items()]:
        examples = text.split("Examples:")[1]
        assert max(map(len, examples.splitlines())) <= 80
        lines = re.findall(r"^  ftune (.*)", examples.replace("\\\n", ""), re.M)
        assert lines, command
        for name, *words in map(shlex.split, lines):
            assert command in ("", name)
            known = helps[name] + (keys if "overridden" in helps[name] else "")
            for option in (word.split("=")[0] for word in words if word.startswith("--")):
                assert option in re.findall(r"--[\w.]+", known), option
