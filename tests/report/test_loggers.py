"""logging.report_to. W&B is only ever run offline."""

import shutil

import pytest

from loggers import tensorboard_scalars, values_of, wandb_history, wandb_sessions

TENSORBOARD = "--logging.report_to=tensorboard"
WANDB = "--logging.report_to=wandb"


def test_tensorboard_reads_every_finite_number(stand_in, steps):
    lines = steps(1, 200, **{"né/ward": -2})
    lines[4] |= {"loss": None, "skipped": True}
    lines[199] |= {"val_loss": 0.25}
    scalars = tensorboard_scalars(stand_in().follow(lines, TENSORBOARD).path)
    assert scalars.pop("val/loss") == [(200, 0.25)]
    assert set(scalars) == {f"train/{name}" for name in lines[0] if name != "step"}
    for tag, points in scalars.items():
        given = {line["step"]: line[tag.removeprefix("train/")] for line in lines}
        finite = {step: float(value) for step, value in given.items() if value is not None}
        assert dict(points) == pytest.approx(finite, rel=2**-24)


def test_tensorboard_has_each_step_once_after_a_resume(stand_in, steps):
    run = stand_in().follow(steps(1, 7, loss=1), TENSORBOARD, end="failed")
    run.follow(steps(5, 6, loss=2), TENSORBOARD, step=4)
    expected = [(1, 1), (2, 1), (3, 1), (4, 1), (5, 2), (6, 2)]
    assert tensorboard_scalars(run.path)["train/loss"] == expected


def test_tensorboard_catches_up_and_starts_afresh(stand_in, steps):
    run = stand_in().follow(steps(1, 9, loss=9), TENSORBOARD)
    (run.path / "tensorboard/notes.txt").touch()
    run.follow(steps(1, 2, loss=1)).follow(steps(3, 3, loss=2), TENSORBOARD, step=2)
    assert tensorboard_scalars(run.path)["train/loss"] == [(1, 1), (2, 1), (3, 2)]
    assert (run.path / "tensorboard/notes.txt").exists()


def test_wandb_gets_the_run_and_a_resume_goes_on_in_it(stand_in, steps, tmp_path):
    run = stand_in()
    run.recipe["logging"] = {"report_to": ["wandb"], "wandb": {"project": "tests"}}
    run.follow(steps(1, 4), end="failed")
    assert "W&B: offline, in" in run.log
    run.follow(steps(4, 5, val_loss=0.1), step=3).follow(steps(1, 1))
    assert "warning" not in run.log

    sessions = wandb_sessions(run.path)
    first, resumed, overwritten = (session["run"][0] for session in sessions)
    assert (first.project, first.display_name) == ("tests", "run")
    assert first.run_id == resumed.run_id != overwritten.run_id
    assert [session["exit"][0].exit_code for session in sessions] == [1, 0, 0]
    logged = [[(row["step"], row["train/loss"]) for row in wandb_history(s)] for s in sessions]
    assert logged == [[(n, 8 / n) for n in part] for part in [(1, 2, 3, 4), (4, 5), (1,)]]
    assert wandb_history(sessions[1])[-1]["val/loss"] == 0.1
    config = values_of(item for record in sessions[0]["config"] for item in record.update)
    assert config["optimizer"]["lr"] == 2e-5
    assert str(tmp_path) not in str(config)


def test_wandb_takes_a_given_id_and_catches_up(stand_in, steps):
    run = stand_in().follow(steps(1, 600))
    run.follow(steps(601, 601), WANDB, "--logging.wandb={id: mine, name: Try 2}", step=600)
    (session,) = wandb_sessions(run.path)
    assert (session["run"][0].run_id, session["run"][0].display_name) == ("mine", "Try 2")
    assert [row["step"] for row in wandb_history(session)] == list(range(1, 602))


@pytest.mark.parametrize(
    ("python", "reason"),
    [
        ("no-such-python", "can't run no-such-python"),
        (shutil.which("false"), "exited with status 1"),
        ("without wandb", "Install wandb"),
        ("bad project", "Invalid project name"),
    ],
    ids=["no python", "it exits", "no wandb", "bad project"],
)
def test_a_failing_wandb_is_one_warning(stand_in, steps, tmp_path, python, reason):
    run = stand_in()
    if python == "without wandb":
        (tmp_path / "wandb.py").write_text("raise ImportError('No module named wandb')")
        run.environment["PYTHONPATH"] = str(tmp_path)
    elif python == "bad project":
        run.recipe["logging"] = {"wandb": {"project": "a/b"}}
    else:
        run.environment["FTUNE_PYTHON"] = python
    run.follow(steps(1, 20), "--logging.report_to=wandb,tensorboard")
    assert run.log.count("warning") == 1
    assert reason in run.log
    assert len(tensorboard_scalars(run.path)["train/loss"]) == 20


def test_a_wandb_that_hangs_holds_no_step_up(stand_in, steps, tmp_path):
    (tmp_path / "wandb.py").write_text("import time\ntime.sleep(3600)")
    run = stand_in()
    run.environment["PYTHONPATH"] = str(tmp_path)
    run.follow(steps(1, 2000), WANDB, end="failed")  # Far more than a pipe holds.
    assert "it didn't finish in 10s" in run.log


def test_a_failing_tensorboard_is_one_warning(stand_in, steps):
    run = stand_in()
    run.path.mkdir()
    (run.path / "tensorboard").touch()
    assert run.follow(steps(1, 3), TENSORBOARD).log.count("logging to TensorBoard failed") == 1
