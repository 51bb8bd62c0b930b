"""Reports, loggers and the model card of real runs. tests/report has their details."""

import json
import shutil
import signal

import numpy as np
import pytest
from huggingface_hub import ModelCard

import letters
from browser import Browser
from loggers import offline_environment, tensorboard_scalars, wandb_history, wandb_sessions
from runs import Run, ftune, outcome, token_rows

STEPS = {"global_batch_size": 4, "max_steps": 6, "ckpt_every_steps": 2, "val_every_steps": 3}


def sft(folder, model, **sections):
    usual = {"lora": {}, "step_scheduler": STEPS, "validation_dataset": {"fraction": 0.2}}
    return Run(folder, model, token_rows(30, 50), **usual | sections)


@pytest.fixture
def browser(tmp_path):
    browser = Browser(tmp_path / "profile")
    yield browser
    browser.close()


def test_a_resume_goes_on_in_both_loggers_and_a_branch_starts_anew(model, tmp_path):
    environment = offline_environment(tmp_path)
    run = sft(tmp_path, model, logging={"report_to": ["tensorboard", "wandb"]})
    run.train(env=environment)
    ftune("resume", "--ckpt", run.checkpoint(4), "--overwrite", env=environment)
    branch = tmp_path / "branch"
    ftune("resume", "--ckpt", run.checkpoint(4), "--output_dir", branch, env=environment)

    losses = run.metrics("loss")
    for folder in [run.path, branch]:
        assert tensorboard_scalars(folder)["train/loss"] == list(enumerate(np.float32(losses), 1))
    sessions = wandb_sessions(run.path) + wandb_sessions(branch)
    logged = [
        [row.get("train/loss") or row["val/loss"] for row in wandb_history(session)]
        for session in sessions
    ]
    whole = run.metrics("initial_val_loss") + losses
    assert logged == [whole, losses[4:], whole]
    first, resumed, branched = (session["run"][0].run_id for session in sessions)
    assert first == resumed != branched


def test_failing_loggers_change_nothing(model, tmp_path):
    plain = sft(tmp_path / "plain", model).train()
    run = sft(tmp_path / "run", model, logging={"report_to": ["tensorboard", "wandb"]})
    run.path.mkdir()
    (run.path / "tensorboard").touch()
    run.train(env=offline_environment(tmp_path) | {"FTUNE_PYTHON": "false"})
    assert all(name in run.log for name in ["TensorBoard failed", "W&B failed"])
    assert outcome(run.path) == outcome(plain.path)


def test_a_run_leaves_its_report_and_card(model, tmp_path, browser):
    run = sft(tmp_path, model).train()
    planned = json.loads(ftune("plan", run.recipe, "--json").stdout)["peak_bytes"]
    assert json.loads((run.path / "summary.json").read_text())["planned_bytes"] == planned
    page = browser.open(run.path / "report.html")
    assert page.texts(".badge") == ["finished", "passed"]
    assert any(text.startswith("planned: ") for text in page.texts("svg text"))

    card = (run.final / "README.md").read_text()
    assert f"{run.metrics('val_loss')[-1]:.4g} (step 6)" in card
    assert "24 examples" in card and "| reload | passed |" in card
    assert str(tmp_path.parent) not in card


def exported_card(checkpoint, to, *words):
    log = ftune("export", "--ckpt", checkpoint, "--to", to, *words).stderr
    return ModelCard.load(to / "README.md"), log


def test_an_exports_card_tells_of_the_weights_beside_it(model, tmp_path):
    run = sft(tmp_path, model).train()

    early, _ = exported_card(run.checkpoint(4), tmp_path / "early")
    assert early.data.library_name == "peft"
    assert "Steps: 4 of the run's 6," in early.text and "24 examples" in early.text
    assert f"{run.metrics('loss')[3]:.4g} (step 4)" in early.text
    assert "(step 6)" not in early.text and "ftune verify" not in early.text

    merged, log = exported_card(run.path, tmp_path / "merged", "--merge")
    assert merged.data.library_name == "transformers" and "Peft" not in merged.text
    assert "Steps: 6," in merged.text and "ftune verify" not in merged.text
    assert f"made-up text, is {log.split('the merged one is ')[1].strip()}." in merged.text
    assert str(tmp_path.parent) not in str(merged)


def test_a_checkpoint_alone_gives_a_card_of_what_it_knows(model, tmp_path):
    run = sft(tmp_path, model).train()
    alone = shutil.copytree(run.checkpoint(6), tmp_path / "alone")
    card, _ = exported_card(alone, tmp_path / "exported")
    assert f"- Base model: `{model.name}`\n- Data: examples, from `train.jsonl`\n" in card.text
    assert f"{run.metrics('val_loss')[-1]:.4g} (step 6)" in card.text

    (run.path / "summary.json").write_text("{")
    log = ftune("export", "--ckpt", run.path, "--to", tmp_path / "cardless").stderr
    assert "the model card failed" in log
    assert (tmp_path / "cardless/adapter_model.safetensors").exists()


def test_a_stopped_run_says_so(model, tmp_path, browser):
    run = sft(tmp_path, model)
    process = run.start("--step_scheduler.max_steps=100000")
    run.wait_for_step(process, 3)
    process.send_signal(signal.SIGTERM)
    process.communicate()
    page = browser.open(run.path / "report.html")
    assert page.texts(".badge") == ["stopped"]
    assert page.texts(".tile b")[0] == f"{len(run.metrics()):,} / 100,000"


def test_report_writes_one_run_or_several(model, tmp_path, browser):
    first = sft(tmp_path / "first", model).train()
    second = letters.run(tmp_path / "second", letters.save_model(tmp_path / "letters")).train()
    (second.path / "report.html").unlink()
    assert ftune("report", second.path).stdout == f"{second.path}/report.html\n"
    page = browser.open(second.path / "report.html")
    assert {"Reward", "share_of_a"} < set(page.texts("h3"))
    last = [row["completion"] for row in letters.completions(second) if row["step"] == 6]
    assert page.texts(".sample pre") in [last[:4], last[4:8], last[8:]]

    assert ftune("report", "first/run", "second/run", cwd=tmp_path).stdout == "comparison.html\n"
    assert browser.open(tmp_path / "comparison.html").texts("td .key")[:2] == [
        "first/run",
        "second/run",
    ]
    ftune("report", first.checkpoint(6), status=2)
    ftune("report", first.path, "--to", tmp_path / "absent/report.html", status=2)


def test_only_the_first_rank_reports(model, tmp_path):
    run = sft(tmp_path, model, logging={"report_to": "tensorboard"}, distributed={"ranks": 2})
    run.train()
    assert len(list(run.path.glob("tensorboard/*"))) == 1
    assert [step for step, _ in tensorboard_scalars(run.path)["val/loss"]] == [0, 3, 6]
    assert "replicate over 2 ranks" in (run.final / "README.md").read_text()
