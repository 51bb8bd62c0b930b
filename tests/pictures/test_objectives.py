"""DPO, KTO and GRPO on pictures, against TRL and transformers."""

import json
import re

import pytest
import torch
from datasets import Dataset
from safetensors.torch import load_file, save_file
from trl import DPOConfig, DPOTrainer, KTOConfig, KTOTrainer

import peer
from data.probed_model import chat
from pictures.seeing_models import FAMILIES
from pictures.seeing_runs import (
    GROUP,
    QUESTIONS,
    Seeing,
    gradient_norm,
    picture,
    reference_scores,
    rows_for,
)
from preferences import TRL_SETTINGS
from runs import ftune, read_rows

# The reference policy of a trained tower is the untrained one, which a frozen tower is too.
CASES = [(family, number % 2 == 0) for number, family in enumerate(FAMILIES)]
CASES += [("qwen3_vl", True)]
TWO_STEPS = {"max_steps": 2}


def as_trl_reads(row):
    def with_parts(message):
        pieces = [piece for piece in re.split("(<image>)", message["content"]) if piece]
        parts = [
            {"type": "image"} if p == "<image>" else {"type": "text", "text": p} for p in pieces
        ]
        return message | {"content": parts}

    prompt = [with_parts(message) for message in row["prompt"]]
    return row | {"prompt": prompt, "images": [picture(name) for name in row["images"]]}


def trainer_for(kind, config, model, policy, rows):
    """It takes the rows as they are when it collates them, so the data set only shows it a kind."""
    sample = Dataset.from_list([rows[0] | {"images": [picture("a.png")]}] * 2)
    return kind(
        policy,
        peer.load(model.folder),
        config,
        train_dataset=sample,
        processing_class=model.processor,
    )


@pytest.mark.parametrize(("family", "trains_tower"), CASES)
def test_dpo_has_trls_loss_and_gradient_norm(seeing, family, trains_tower, tmp_path):
    model = seeing(family)
    run = model.run("dpo", tmp_path, trains_tower=trains_tower, step_scheduler=TWO_STEPS).train()
    policy, rows = peer.load(model.folder, run.checkpoint(1), trainable=True), rows_for("dpo")
    config = DPOConfig(tmp_path / "trl", max_length=None, **TRL_SETTINGS)
    trainer = trainer_for(DPOTrainer, config, model, policy, rows)
    losses = [trainer.compute_loss(policy, trainer.data_collator([as_trl_reads(r)])) for r in rows]
    loss = sum(losses) / len(losses)
    assert run.metrics("reward_margin")[0] == 0
    assert run.metrics("loss")[1] == pytest.approx(loss.item(), rel=1e-4)
    assert run.metrics("grad_norm")[1] == pytest.approx(gradient_norm(policy, loss), rel=1e-4)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_orpo_learns_a_prompts_text_but_not_its_pictures(seeing, family, tmp_path):
    """Without its odds ratio, it is SFT on all of the chosen examples."""
    model, one_step = seeing(family), {"max_steps": 1}
    for name in ["orpo", "sft"]:
        (tmp_path / name).mkdir()
    dpo = {"loss_type": "orpo", "beta": 1e-9}
    orpo = model.run("dpo", tmp_path / "orpo", dpo=dpo, step_scheduler=one_step).train()
    sft = model.run("sft", tmp_path / "sft", dataset={"train_on": "all"}, step_scheduler=one_step)
    sft.train()
    for field in ["loss", "grad_norm"]:
        assert orpo.metrics(field) == pytest.approx(sft.metrics(field), rel=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_kto_has_trls_loss_and_baseline(seeing, family, tmp_path):
    model = seeing(family)
    rows = [row for row in rows_for("kto") if row["images"]]  # TRL mixes in no rows without.
    run = model.run("kto", tmp_path, rows, step_scheduler=TWO_STEPS).train()
    policy = peer.load(model.folder, run.checkpoint(1), trainable=True)
    config = KTOConfig(tmp_path / "trl", max_length=None, **TRL_SETTINGS)
    trainer = trainer_for(KTOTrainer, config, model, policy, rows)
    batch = trainer.data_collator([as_trl_reads(row) for row in rows])
    loss = trainer.compute_loss(policy.train(), batch)
    assert run.metrics("kl")[1] > 0
    assert run.metrics("kl")[1] == pytest.approx(trainer._metrics["train"]["kl"][-1], abs=1e-4)
    assert run.metrics("loss")[1] == pytest.approx(loss.item(), rel=1e-4)
    assert run.metrics("grad_norm")[1] == pytest.approx(gradient_norm(policy, loss), rel=1e-4)


def with_pictures(text, *names):
    parts = [{"type": "image", "path": name} for name in names]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_each_side_of_a_pair_sees_its_own_picture(seeing, family, tmp_path):
    """The two begin with the same ids."""
    model, opening = seeing(family), [{"role": "system", "content": "Look."}]
    sides = {"chosen": ("a.png", "yes"), "rejected": ("b.png", "no")}
    base, row, expected = peer.load(model.folder), {}, []
    for side, (name, reply) in sides.items():
        answer = {"role": "assistant", "content": reply}
        row[side] = [*opening, with_pictures("What?", name), answer]
        prompt = model.prompt([*opening, *chat("<image>What?")], [name])
        expected.append(model.log_probabilities(base, prompt, model.reply_ids(reply)).sum().item())
    run = model.run("dpo", tmp_path, [row], step_scheduler={"max_steps": 1}).train()
    assert reference_scores(run) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("family", "trains_tower"), CASES)
def test_grpo_has_the_divergence_and_gradient_of_transformers(
    seeing, family, trains_tower, tmp_path
):
    model = seeing(family)
    run = model.run("grpo", tmp_path, trains_tower=trains_tower, step_scheduler=TWO_STEPS).train()
    policy, base = (
        peer.load(model.folder, run.checkpoint(1), trainable=True),
        peer.load(model.folder),
    )
    lines = read_rows((run.path / "completions.jsonl").read_text())[GROUP * len(QUESTIONS) :]
    terms, divergences = [], []
    for number, line in enumerate(lines):
        text, names = QUESTIONS[number // GROUP]
        prompt, ids = model.prompt(chat(text), names), line["extras"]["ids"]
        own = model.log_probabilities(policy, prompt, ids)
        gap = model.log_probabilities(base, prompt, ids).detach() - own
        divergences.append(gap.expm1() - gap)
        terms.append(0.5 * divergences[-1] - line["advantage"] * (own - own.detach()).exp())
    loss, ours = torch.cat(terms).mean(), run.metrics()[1]
    assert ours["kl"] == pytest.approx(torch.cat(divergences).mean().item(), rel=1e-3)
    assert ours["grad_norm"] == pytest.approx(gradient_norm(policy, loss), rel=1e-4)
    assert max(run.metrics("logprob_gap")) < 1e-5  # So the sampler saw what the trainer did.


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4"])
def test_sequences_that_are_preempted_or_sample_a_placeholder_go_on(seeing, family, tmp_path):
    """At the least budget the pages hold one whole sequence, and several start."""
    model = seeing(family)
    sections = {"grpo": {"max_completion_length": 300}, "step_scheduler": {"max_steps": 1}}
    run = model.run("grpo", tmp_path, **sections)
    too_small = json.loads(ftune("plan", run.recipe, "--json").stdout)["phases"]["loading"] >> 20
    refusal = ftune("plan", run.recipe, f"--memory.budget={too_small}MiB", status=2).stderr
    lacking = float(re.search(r"([\d.]+) MiB too little", refusal)[1])
    run.train(f"--memory.budget={too_small + int(lacking) + 2}MiB")
    lines = read_rows((run.path / "completions.jsonl").read_text())
    assert any(model.placeholder in line["extras"]["ids"][:-1] for line in lines)
    assert run.metrics("logprob_gap")[0] < 1e-5


def test_an_untrained_placeholder_stops_no_adapter(tmp_path):
    """The tower's tokens take its place, so no release has trained it."""
    (tmp_path / "model").mkdir()
    model = Seeing(tmp_path / "model", "qwen3_vl")
    before = model.run("sft", tmp_path, step_scheduler={"max_steps": 1}).train().metrics("loss")
    weights = load_file(model.folder / "model.safetensors")
    weights["model.language_model.embed_tokens.weight"][model.placeholder] = 0
    save_file(weights, model.folder / "model.safetensors", {"format": "pt"})
    (tmp_path / "after").mkdir()
    run = model.run("sft", tmp_path / "after", step_scheduler={"max_steps": 1})
    assert run.train().metrics("loss") == before


def test_distillation_refuses_pictures(seeing, tmp_path):
    model = seeing("gemma3")
    run = model.run("distill", tmp_path, rows_for("sft"), distill={"teacher": str(model.folder)})
    assert "no pictures with a teacher" in run.train(status=2).log


def trips(run):
    return int(re.search(r"tower took (\d+) view", run.train("--profile").log)[1])


@pytest.mark.parametrize("method", ["sft", "dpo", "kto", "grpo"])
def test_a_picture_goes_through_a_frozen_tower_once_in_a_step(seeing, method, tmp_path):
    run = seeing("qwen3_vl").run(method, tmp_path, step_scheduler={"max_steps": 1})
    assert trips(run) == 4


def test_rows_without_pictures_cost_no_trip(seeing, tmp_path):
    steps = {"global_batch_size": 1, "local_batch_size": 1, "max_steps": 3}
    assert (
        trips(seeing("gemma3").run("sft", tmp_path, trains_tower=True, step_scheduler=steps)) == 0
    )


def test_later_epochs_of_a_small_data_set_cost_no_trip(seeing, tmp_path):
    assert trips(seeing("idefics3").run("sft", tmp_path)) == 0
