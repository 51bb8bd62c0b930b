"""`--profile` says where a step's time goes, and changes nothing."""

import re

import pytest

import letters
from runs import DEVICES, Run, outcome, token_rows


def tables(log):
    """The profiled step, its milliseconds, and by kind and by name the milliseconds and calls."""
    ((step, whole, text),) = re.findall(
        r"Profile of step (\d+)\. It took (\S+) ms.\n((?: .*\n)+)", log
    )
    kinds, names = (
        {
            name: (float(ms), calls)
            for ms, calls, name in re.findall(r"(\S+) +\S+% +(\S+)  (.*)", part)
        }
        for part in re.split(r".* calls  .*\n", text)[1:]
    )
    return int(step), float(whole), kinds, names


def sft(folder, model, steps, device="cpu"):
    schedule = {"global_batch_size": 4, "max_steps": steps}
    return Run(folder, model, token_rows(30, 50), device=device, lora={}, step_scheduler=schedule)


@pytest.mark.parametrize("device", DEVICES)
def test_the_kinds_add_up_to_the_step_and_no_bit_changes(model, device, tmp_path):
    plain = sft(tmp_path / "plain", model, 5, device).train()
    profiled = sft(tmp_path / "profiled", model, 5, device).train("--profile")
    assert outcome(profiled.path) == outcome(plain.path)
    assert "Profile" not in plain.log

    step, whole, kinds, names = tables(profiled.log)
    assert step == 3
    assert sum(ms for ms, _ in kinds.values()) == pytest.approx(whole, abs=0.1)
    assert kinds["matrix products"][0] > 0
    assert [ms for ms, _ in names.values()] == sorted(
        (ms for ms, _ in names.values()), reverse=True
    )
    if device == "cpu":
        assert "outside ATen" in kinds
        assert {"aten::addmm_", "ftune::blocked_product"} & set(names)  # It depends on the CPU.
    else:
        assert {"attention", "rotary positions", "loss", "optimizer", "the device idle"} < set(
            kinds
        )
        # Each of two layers, there and back; the last norm too.
        assert kinds["norms"][1] == "10"
        # In a layer: four projections forward, and four backward, each of those with its sums.
        assert kinds["adapters, and gates with them"][1] == "24"


def test_a_short_run_profiles_its_last_step(model, tmp_path):
    assert tables(sft(tmp_path, model, 2).train("--profile").log)[0] == 2


def test_a_resumed_run_warms_up_again(model, tmp_path):
    run = sft(tmp_path, model, 4).train()
    assert tables(run.train("--resume", "--profile", "--step_scheduler.max_steps=9").log)[0] == 7


@pytest.mark.parametrize("device", DEVICES)
def test_grpo_profiles_a_step_that_draws_rollouts(device, tmp_path):
    model = letters.save_model(tmp_path / "model")
    plain, profiled = (
        letters.run(tmp_path / name, model, device=device).train(
            "--step_scheduler.max_steps=6", "--grpo.num_iterations=3", *flags
        )
        for name, flags in [("plain", []), ("profiled", ["--profile"])]
    )
    assert outcome(profiled.path) == outcome(plain.path)
    step, _, kinds, _ = tables(profiled.log)
    assert step == 4
    assert device == "cpu" or "sampling" in kinds
