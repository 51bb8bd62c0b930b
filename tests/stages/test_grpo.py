"""`ftune grpo` as a user meets it: it learns, resumes exactly, and stops safely."""

import itertools
import json
import shutil
import signal
import time
from statistics import mean

import pytest
import torch
from safetensors.torch import load_file, save_file

import letters
import peer
from runs import DEVICES, ftune, outcome

METHODS = {
    "full": {},
    "lora": {"lora": {}},
    "qlora": {"lora": {}, "model": {"quantization": "nf4"}},
}
VALIDATED = {"validation_dataset": {"fraction": 0.25}}

# It does some mischief once, at the step or the validation that the file `trouble` names.
TROUBLED = """
import pathlib, time

def share_of_a(completions, trainer_state, **rest):
    trouble = pathlib.Path(__file__).with_name("trouble")
    now = f"{{trainer_state.global_step}} {{'step' if len(completions) > 1 else 'validation'}}"
    if trouble.exists() and trouble.read_text() == now:
        trouble.unlink()
        {mischief}
    return [text.count("a") for text in completions]
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return letters.save_model(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("method", METHODS)
def test_it_learns_and_the_sampler_keeps_up(model, method, tmp_path):
    run = letters.run(
        tmp_path,
        model,
        rows=letters.prompts(96),
        step_scheduler={"global_batch_size": 32, "max_steps": 25},
        optimizer={"lr": 1e-3 if method == "full" else 5e-3},
        grpo={"temperature": 0.6},
        **VALIDATED | METHODS[method],
    )
    before = json.loads(ftune("eval", run.recipe, "--json").stdout)["val_reward"]
    run.train()
    after = json.loads(ftune("eval", run.recipe, "--ckpt", run.path, "--json").stdout)["val_reward"]
    print(before, after, max(filter(None, run.metrics("logprob_gap"))))
    assert before < 0.3 and after > 0.8
    assert run.metrics("val_reward") == [after]
    assert 0 < max(filter(None, run.metrics("logprob_gap"))) < 1e-4
    assert run.metrics("share_of_a") == run.metrics("reward")


def test_a_loss_of_zero_is_neither_shown_nor_taken_for_a_fault(model, tmp_path):
    """Every completion weighs the same in this loss, so a group's advantages cancel."""
    run = letters.run(tmp_path, model, grpo={"loss_type": "grpo"}).train()
    assert run.metrics("loss") == pytest.approx([0] * 6, abs=1e-6)
    first = run.metrics()[0]
    assert first["grad_norm"] > 0 and not any(run.metrics("skipped"))
    lead = f"step 1/6  reward {first['reward']:.3f}  grad norm {first['grad_norm']:.3g}  "
    assert lead in run.log
    assert "warning" not in run.log and "loss" not in run.log.replace(str(tmp_path), "")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", METHODS)
def test_a_resumed_run_is_the_same_run(model, method, device, tmp_path):
    """From the middle of a round of reused rollouts, and from its end, with a reference policy."""
    run = letters.run(
        tmp_path,
        model,
        device=device,
        step_scheduler={"ckpt_every_steps": 1, "val_every_steps": 2},
        checkpoint={"keep_last": "all"},
        grpo={"beta": 0.1, "num_iterations": 2},
        **VALIDATED | METHODS[method],
    ).train()
    unbroken = outcome(run.path)
    assert run.metrics("kl")[0] == 0 and run.metrics("kl")[-1] > 0
    assert [line["step"] for line in letters.completions(run)] == [1] * 12 + [3] * 12 + [5] * 12

    ftune("resume", "--ckpt", run.checkpoint(3), "--output_dir", tmp_path / "branch")
    assert outcome(tmp_path / "branch") == unbroken
    ftune("resume", "--ckpt", run.checkpoint(2), "--overwrite")
    assert outcome(run.path) == unbroken


def test_verify_and_plan(model, tmp_path):
    run = letters.run(tmp_path, model, lora={"dropout": 0.1}, grpo={"num_iterations": 4}).train()
    assert "dropout is off" in run.log
    checks = json.loads(ftune("verify", "--ckpt", run.path, "--json", status=3).stdout)
    assert checks["reload"]["result"] == checks["resume"]["result"] == "passed"
    assert "random_weights" in checks["transformers"]["note"]

    plan, with_reference = (
        json.loads(ftune("plan", run.recipe, "--json", *words).stdout)
        for words in ([], ["--grpo.beta=0.1"])
    )
    assert plan["phases"]["loading"] < plan["phases"]["rollouts"] <= plan["peak_bytes"]
    adapter = sum(tensor.nbytes for tensor in run.weights().values())
    assert with_reference["parts"]["training_state"] - plan["parts"]["training_state"] == adapter

    run.resume("--step_scheduler.max_steps=8", "--grpo.beta=0.1", status=2)
    assert "need the model as the run began" in run.log


@pytest.mark.parametrize(
    ("trouble", "stop"),
    [
        ("3 step", "error"),
        ("3 step", "signal"),
        ("4 validation", "error"),
        ("6 validation", "signal"),
    ],
)
def test_a_step_or_a_validation_that_is_cut_short(model, trouble, stop, tmp_path):
    mischief = "raise ValueError('no grader')" if stop == "error" else "time.sleep(60)"
    run = letters.run(
        tmp_path,
        model,
        TROUBLED.format(mischief=mischief),
        step_scheduler={"val_every_steps": 2},
        **VALIDATED,
    )
    unbroken = outcome(run.train().path)
    shutil.rmtree(run.path)

    (tmp_path / "trouble").write_text(trouble)
    if stop == "error":
        run.train(status=1)
        assert "share_of_a" in run.log and "ValueError: no grader" in run.log
    else:
        process = run.start()
        while (tmp_path / "trouble").exists():
            assert process.poll() is None, process.communicate()
            time.sleep(0.01)
        process.terminate()
        assert process.wait(timeout=20) == 128 + signal.SIGTERM
    assert run.saved_steps()[-1] == int(trouble[0]) and not run.final.exists()
    assert outcome(run.resume().path) == unbroken


def test_a_signal_abandons_a_long_rollout(tmp_path):
    endless = letters.save_model(tmp_path / "model", eos_token_id=None)
    (endless / "tokenizer_config.json").write_text("{}")
    run = letters.run(tmp_path, endless, grpo={"max_completion_length": 3000})
    process = run.start()
    run.wait_for_step(process, 0)
    time.sleep(0.5)
    process.terminate()
    assert process.wait(timeout=5) == 128 + signal.SIGTERM
    assert run.metrics() == []


def test_a_broken_reward_is_found_before_anything_is_written(model, tmp_path):
    run = letters.run(tmp_path, model, "def share_of_a(answer, **rest): return []").train(status=2)
    assert "share_of_a" in run.log and not run.path.exists()


def test_an_edited_reward_file_is_reported(model, tmp_path):
    run = letters.run(tmp_path, model).train()
    (tmp_path / "rewards.py").write_text(letters.REWARDS + "# Edited.\n")
    log = run.train("--resume", "--step_scheduler.max_steps=7").log
    assert "reward file rewards.py changed" in log
    assert run.metrics("step") == list(range(1, 8))


def test_max_kl_saves_and_stops(model, tmp_path):
    run = letters.run(
        tmp_path, model, grpo={"max_kl": 1e-3}, step_scheduler={"max_steps": 9}
    ).train()
    *earlier, last = run.metrics("kl")
    assert max(earlier) <= 1e-3 < last and "grpo.max_kl" in run.log
    assert run.saved_steps() == [len(earlier) + 1] and not run.final.exists()
    assert run.resume().metrics("kl") == [*earlier, last] and "grpo.max_kl" in run.log
    assert len(run.resume("--grpo.max_kl=1000").metrics()) == 9


def test_flat_groups_are_counted_and_warned_of(model, tmp_path):
    """Rewards differ between groups, so their spread over the batch looks healthy."""
    by_prompt = "def share_of_a(prompts, **rest): return [0.1 * len(text) for text in prompts]"
    run = letters.run(
        tmp_path,
        model,
        by_prompt,
        step_scheduler={"max_steps": 11},
        grpo={"num_generations": 3, "scale_rewards": "batch"},
    ).train()
    assert {line["advantage"] for line in letters.completions(run)} == {0}
    assert set(run.metrics("flat_group_share")) == {1} and set(run.metrics("grad_norm")) == {0}
    assert set(run.metrics("logprob_gap")) == {None}  # No pass was run.
    assert not any(run.metrics("skipped"))
    assert run.log.count("equal rewards") == 1


def test_every_stop_id_ends_a_completion_and_sampled_ids_are_trained(tmp_path):
    """The config, the generation config and the tokenizer each name ids that the others don't."""
    model = letters.save_model(tmp_path / "model", eos_token_id=0)
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, letters.END]}))
    steps = {"global_batch_size": 384, "max_steps": 1}
    run = letters.run(tmp_path, model, step_scheduler=steps, grpo={"num_generations": 32}, lora={})
    lines = letters.completions(run.train())
    drawn = [line["extras"]["ids"] for line in lines]
    stops = {0, 1, letters.EOS, letters.END}
    assert [line["finished"] for line in lines] == [ids[-1] in stops for ids in drawn]
    assert stops <= {ids[-1] for ids in drawn} and not any(stops & set(ids[:-1]) for ids in drawn)

    # Encoded again, these two would be one token.
    assert any((letters.A, letters.B) in itertools.pairwise(ids) for ids in drawn)
    (metrics,) = run.metrics()
    assert metrics["target_tokens"] == sum(map(len, drawn)) and metrics["logprob_gap"] < 1e-4
    assert metrics["truncated_share"] == pytest.approx(mean(not x["finished"] for x in lines))


@pytest.mark.parametrize("only_the_likeliest", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}])
def test_each_of_the_recipes_filters_reaches_the_sampler(model, only_the_likeliest, tmp_path):
    run = letters.run(tmp_path, model, step_scheduler={"max_steps": 1}, grpo=only_the_likeliest)
    lines = letters.completions(run.train())
    assert len({(line["source"], *line["extras"]["ids"]) for line in lines}) == 3  # One a prompt.


@pytest.mark.parametrize("include_stop", [False, True])
def test_a_stop_string_cuts_the_text_and_leaves_the_ids(model, include_stop, tmp_path):
    steps = {"global_batch_size": 96, "max_steps": 1}
    settings = {"stop": "a", "include_stop": include_stop}
    run = letters.run(tmp_path, model, step_scheduler=steps, grpo=settings).train()
    lines, stops = letters.completions(run), {letters.A, letters.AB}
    assert stops <= {line["extras"]["ids"][-1] for line in lines}
    for line in lines:
        ids = line["extras"]["ids"]
        assert not stops & set(ids[:-1])
        assert line["finished"] == (ids[-1] in stops | {letters.EOS})
        text = "".join(letters.TOKENS[i] for i in ids if i >= letters.A)
        before, stop, _ = text.partition("a")
        assert line["completion"] == before + stop * include_stop


def test_the_share_of_replies_without_a_number_is_a_metric(model, tmp_path):
    rows = [row | {"answer": "#### 42"} for row in letters.prompts(3)]
    rewards = [{"type": "number_match", "name": "right"}]
    run = letters.run(
        tmp_path, model, rows=rows, step_scheduler={"max_steps": 1}, grpo={"rewards": rewards}
    ).train()
    assert run.metrics("right") == [0] and run.metrics("right/unparsed_share") == [1]


def test_the_guard_keeps_a_bad_step_from_the_weights(model, tmp_path):
    huge = "def share_of_a(completions, **rest): return [1e38 * len(c) for c in completions]"
    run = letters.run(tmp_path, model, huge, grpo={"scale_rewards": "none"}).train(status=1)
    assert run.metrics("skipped") == [True] * 5 and "train.jsonl:" in run.log


def test_a_prompt_that_is_not_finite_skips_its_round_once(tmp_path):
    model = peer.save_random_model(tmp_path / "model", "qwen2", vocab_size=len(letters.TOKENS))
    for file in letters.save_model(tmp_path / "letters").glob("tokenizer*"):
        shutil.copy(file, model)
    weights = load_file(model / "model.safetensors")
    weights["model.embed_tokens.weight"][letters.TOKENS.index("j")] = torch.nan
    weights["lm_head.weight"][letters.TOKENS.index("j")] = 0  # So it is never the likeliest.
    save_file(weights, model / "model.safetensors")
    run = letters.run(
        tmp_path,
        model,
        rows=[{"prompt": text} for text in ["cd", "cj", "de"]],
        dataset={"shuffle": False},
        step_scheduler={"global_batch_size": 4, "max_steps": 9},
        grpo={"num_iterations": 3, "top_k": 1, "temperature": 1.0},
        guard={"max_consecutive_skips": 2},
        lora={},
    ).train()
    assert run.metrics("skipped") == [False] * 3 + [True] * 3 + [False] * 3
    assert "embedding (forward), for train.jsonl:2" in run.log


def test_a_run_whose_completions_are_all_masked_is_warned_of(tmp_path):
    model = letters.save_model(tmp_path / "model")
    grpo = {"mask_truncated_completions": True, "max_completion_length": 1, "top_k": 2}
    rewards = "def share_of_a(completions, **rest): return list(range(len(completions)))"
    rows = [{"prompt": "cd"}] * 3
    run = letters.run(
        tmp_path, model, rewards, rows=rows, step_scheduler={"max_steps": 11}, grpo=grpo
    )
    assert set(run.train().metrics("truncated_share")) == {1}
    assert "were masked" in run.log


def test_a_request_to_save_may_reach_the_reward_program_too(model, tmp_path):
    rewards = (
        "import os, signal\n"
        "def share_of_a(completions, **rest):\n"
        "    os.kill(os.getpid(), signal.SIGUSR1)\n"
        "    return [len(text) for text in completions]\n"
    )
    assert len(letters.run(tmp_path, model, rewards).train().metrics()) == 6


def test_reward_files_of_one_name_are_told_apart(model, tmp_path):
    rewards = []
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "r.py").write_text(
            f"def {name}(prompts, **_): return [0] * len(prompts)"
        )
        rewards.append({"type": "python", "file": str(tmp_path / name / "r.py"), "function": name})
    run = letters.run(tmp_path, model, grpo={"rewards": rewards}).train()
    assert "changed" not in run.resume("--step_scheduler.max_steps=7").log


def test_a_row_that_is_in_a_step_twice_gets_other_completions(model, tmp_path):
    steps = {"global_batch_size": 8, "max_steps": 1}
    run = letters.run(tmp_path, model, rows=letters.prompts(1), step_scheduler=steps)
    run.train("--dataset", json.dumps({"sources": [{"path": str(run.data), "weight": 2}]}))
    texts = [line["completion"] for line in letters.completions(run)]
    assert len(texts) == 8 and texts[:4] != texts[4:]
