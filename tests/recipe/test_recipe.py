"""Recipes against PyYAML and transformers, and the files that must keep up with the schema."""

import os

import pytest
import yaml

from harness import ROOT
from recipe.resolving import resolve

STEPS = 23
PEAK = 3e-4


def run(*words):
    result = resolve(*words, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    return result


@pytest.fixture
def recipe(tmp_path):
    (tmp_path / "train.jsonl").touch()
    path = tmp_path / "recipe.yaml"
    path.write_text("model: {name: owner/model}\ndataset: {path: train.jsonl}\n")
    return path


@pytest.mark.parametrize("warmup", [0, 5, 0.1, STEPS + 7])
@pytest.mark.parametrize(
    ("curve", "min_lr", "theirs", "arguments"),
    [
        ("linear", 0, "linear", {}),
        ("cosine", 0, "cosine", {}),
        ("constant", 0, "constant_with_warmup", {}),
        ("linear", 1e-5, "polynomial", {"lr_end": 1e-5}),
        ("cosine", 1e-5, "cosine_with_min_lr", {"min_lr": 1e-5}),
    ],
)
def test_rates_are_those_of_transformers(recipe, curve, min_lr, theirs, arguments, warmup):
    import torch
    from transformers import get_scheduler

    is_ratio = isinstance(warmup, float)
    warmup_steps = 3 if is_ratio else warmup  # Trainer rounds 2.3 up.
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=PEAK)
    scheduler = get_scheduler(theirs, optimizer, warmup_steps, STEPS, arguments)
    expected = []
    for _ in range(STEPS):
        expected += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()

    key = "warmup_ratio" if is_ratio else "warmup_steps"
    schedule = f"--lr_scheduler={{type: {curve}, min_lr: {min_lr}, {key}: {warmup}}}"
    rates = run("rates", STEPS, recipe, f"--optimizer.lr={PEAK}", schedule).stdout.split()
    assert [float(rate) for rate in rates] == pytest.approx(expected, rel=1e-12, abs=0)


@pytest.mark.parametrize(("steps", "warmup"), [(9, 0), (29, 2), (10_500, 1000)])
def test_an_automatic_warm_up_rises_from_start_lr(recipe, steps, warmup):
    schedule = "--lr_scheduler={type: constant, warmup_steps: auto, start_lr: 0.5}"
    rates = run("rates", steps, recipe, "--optimizer.lr=1", schedule).stdout.split()
    expected = [0.5 + 0.5 * done / warmup for done in range(warmup)] + [1] * (steps - warmup)
    assert [float(rate) for rate in rates] == pytest.approx(expected)


@pytest.mark.parametrize("character", ["\u00a0", "\u0085"])
def test_text_reads_as_pyyaml_escaped_it(recipe, character):
    text = f"é{character}🙂{character}"
    keys = yaml.safe_load(recipe.read_text())
    keys["dataset"]["system_prompt"] = text
    recipe.write_text(yaml.safe_dump(keys))
    assert text in run("load", recipe).stdout


def test_python_reads_and_writes_a_resolved_recipe(recipe):
    prompt = 'no: "é"\n\t# yes'
    resolved = run("load", recipe, "--model.revision=on", "--dataset.system_prompt", prompt).stdout
    values = yaml.safe_load(resolved)
    assert values["optimizer"]["lr"] == 2e-5
    assert values["model"]["revision"] == "on"
    assert values["dataset"]["system_prompt"] == prompt
    recipe.write_text(yaml.safe_dump(values))
    again = run("load", recipe)
    assert (again.stdout, again.stderr) == (resolved, "")


@pytest.mark.parametrize(
    ("key", "value", "beside"),
    [
        ("model.revision", "v2", "--model.name=docs"),
        ("step_scheduler.num_epochs", 2, "--step_scheduler.max_steps=5"),
        ("step_scheduler.val_every_steps", 2, "--validation_dataset=null"),
        ("validation_dataset.shuffle", True, "--validation_dataset.path=train.jsonl"),
        ("lr_scheduler.min_lr", 1e-6, "--lr_scheduler.type=constant"),
        ("logging.wandb", "{project: p}", "--logging.report_to=tensorboard"),
    ],
)
def test_an_idle_key_gets_a_notice(recipe, key, value, beside):
    assert run("load", recipe, beside).stderr == ""
    assert f"{key} has no effect" in run("load", recipe, beside, f"--{key}={value}").stderr


@pytest.mark.parametrize("path", sorted(ROOT.glob("recipes/**/*.yaml")), ids=lambda path: path.stem)
def test_a_shipped_recipe_loads_without_a_notice(path):
    assert run("load", path).stderr == ""


def test_help_names_every_key(recipe):
    text = run("help").stdout
    for name, value in yaml.safe_load(run("load", recipe, "--lora").stdout).items():
        for key in [f"{name}.{key}" for key in value] if isinstance(value, dict) else [name]:
            assert f"--{key}" in text
    assert max(map(len, text.splitlines())) <= 80


def test_the_reference_page_is_current():
    page = ROOT / "docs" / "recipes.md"
    heading = "## Keys\n\n"
    current = page.read_text().partition(heading)[0] + heading + run("reference").stdout
    if os.environ.get("FTUNE_UPDATE_DOCS"):
        page.write_text(current)
    assert page.read_text() == current, "regenerate it: FTUNE_UPDATE_DOCS=1 pytest tests/recipe"
