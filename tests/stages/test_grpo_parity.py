"""GRPO's losses, gradients and whole runs, against TRL's own code on the same completions."""

import itertools
import json
import random
import runpy
import subprocess

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

import letters
import peer
from harness import probe

LOSS_TYPES = ["dapo", "grpo", "dr_grpo", "bnpo", "cispo", "sapo"]
MASKS = [None, "truncated", "results"]
LONGEST = 12


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The window of its second layer is shorter than some prompts."""
    folder = letters.save_model(tmp_path_factory.mktemp("model"))
    return peer.save_random_model(folder, "qwen2", vocab_size=len(letters.TOKENS))


@pytest.fixture(scope="module")
def adapter(model, tmp_path_factory):
    """As if SFT had made it."""
    folder = tmp_path_factory.mktemp("adapter")
    torch.manual_seed(1)
    settings = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    get_peft_model(peer.load(model), settings).save_pretrained(folder)
    return folder


def trl_trainer(policy, model, folder, rows, rewards, **settings):
    config = GRPOConfig(
        output_dir=folder,
        **letters.TRL_SETTINGS,
        **settings,
    )
    tokenizer = AutoTokenizer.from_pretrained(model)
    return GRPOTrainer(policy, rewards, config, Dataset.from_list(rows), processing_class=tokenizer)


def fixed_inputs():
    """Three groups of four, of which the last is flat and the first has a prompt of one token."""
    draw = random.Random(0)

    def padded(rows, side):
        ids = [torch.tensor([draw.randrange(4, 15) for _ in range(size)]) for size in rows]
        ids = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True, padding_side=side)
        return ids, (ids > 0).long()

    prompts = [part.repeat_interleave(4, 0) for part in padded([1, 17, 6], "left")]
    completions = padded([1, 12, 5, 7, 12, 3, 9, 2, 4, 12, 6, 8], "right")
    return {
        "prompt_ids": prompts[0],
        "prompt_mask": prompts[1],
        "completion_ids": completions[0],
        "completion_mask": completions[1],
        "advantages": torch.tensor([1.2, -0.7, 0.4, -0.9, 1.5, -1.0, 0.0, -0.5, 0, 0, 0, 0]),
    }


def groups_of(inputs, lengths):
    def sample(i):
        def of_all(key):
            return inputs[key][i, : lengths[i]].tolist() if key in inputs else []

        def numbers(key):
            return list(itertools.compress(of_all(key), of_all("tool_mask") or itertools.repeat(1)))

        return {
            "ids": of_all("completion_ids"),
            "is_target": of_all("tool_mask"),
            "finished": lengths[i] < LONGEST,
            "advantage": inputs["advantages"][i].item(),
            "sampled": numbers("sampling_per_token_logps"),
            "old": numbers("old_per_token_logps"),
            "reference": numbers("ref_per_token_logps"),
        }

    return [
        {
            "prompt": inputs["prompt_ids"][first][inputs["prompt_mask"][first] > 0].tolist(),
            "samples": [sample(i) for i in range(first, first + 4)],
        }
        for first in range(0, 12, 4)
    ]


@pytest.mark.parametrize("method", ["full", "lora"])
def test_every_loss_and_its_gradients(model, adapter, method, tmp_path):
    policy = peer.load(model, adapter if method == "lora" else None, trainable=True)
    common = {"max_completion_length": LONGEST, "temperature": 0.7}
    common |= {"epsilon": 0.1, "epsilon_high": 0.15}
    trainer = trl_trainer(policy, model, tmp_path, letters.prompts(3), [lambda: 0], **common)
    trainer.current_gradient_accumulation_steps = 1
    policy.train()

    fixed = fixed_inputs()
    lengths = fixed["completion_mask"].sum(1).tolist()
    whole = [
        torch.cat([fixed[f"prompt_{x}"], fixed[f"completion_{x}"]], 1) for x in ["ids", "mask"]
    ]
    with torch.no_grad():
        now = trainer._get_per_token_logps_and_entropies(policy, *whole, LONGEST)[0]
    torch.manual_seed(2)
    # Whole sequences lie beyond each bound, with advantages of either sign, and within them.
    shifts = torch.tensor([0, 0, -0.4, -0.4, 0.4, 0.4, 0, 0, 0, 0, 0, 0])
    old = now + 0.2 * torch.randn_like(now) + shifts[:, None]
    reference = now + 0.5 * torch.randn_like(now)
    fixed["sampling_per_token_logps"] = now + torch.randn_like(now)  # Some ratios are over 3.
    tool_mask = torch.ones_like(fixed["completion_mask"])
    tool_mask[1::2, 2:4] = tool_mask[:, 7:10] = 0  # Some episodes end with a result.

    cases, expected = {}, {}
    choices = [LOSS_TYPES, [0, 0.3], [False, True], ["token", "sequence"], MASKS]
    for loss_type, beta, reused, level, masks in itertools.product(*choices):
        own = {"loss_type": loss_type, "beta": beta, "importance_sampling_level": level}
        own["epsilon_high"] = 1.15 if loss_type == "cispo" else common["epsilon_high"]
        corrects = loss_type in ("dapo", "grpo", "cispo", "sapo") and beta > 0
        vars(trainer).update(own, use_vllm=corrects, vllm_importance_sampling_mode="token_truncate")
        own["importance_sampling_correction"] = corrects
        inputs = fixed | ({"old_per_token_logps": old} if reused else {})
        inputs |= {"ref_per_token_logps": reference} if beta else {}
        inputs |= {"tool_mask": tool_mask} if masks == "results" else {}
        if masks == "truncated":
            finished = torch.tensor(lengths)[:, None] < LONGEST
            inputs["completion_mask"] = fixed["completion_mask"] * finished
        inputs["num_items_in_batch"] = (
            inputs["completion_mask"] * inputs.get("tool_mask", 1)
        ).sum()
        policy.zero_grad()
        loss = trainer._compute_loss(policy, inputs)
        loss.backward()
        if loss_type not in ("cispo", "sapo"):
            assert (trainer._metrics["train"]["clip_ratio/region_mean"][-1] > 0) == reused
        gradients = {
            name.removeprefix("base_model.model.").replace(".default", ""): weight.grad
            for name, weight in policy.named_parameters()
            if weight.requires_grad
        }
        # All at once; with groups split; and with no prompt shared.
        for tokens, examples in [(128, 12), (32, 12), (32, 1)][: 1 if masks else 3]:
            name = f"{loss_type} {beta=} {reused=} {level} {masks=} {tokens} {examples}"
            expected[name] = (loss.item(), gradients)
            cases[name] = {
                "settings": common | own | {"mask_truncated_completions": masks == "truncated"},
                "groups": groups_of(inputs, lengths),
                "most_tokens": tokens,
                "most_examples": examples,
            }

    file, output = tmp_path / "cases.json", tmp_path / "results.safetensors"
    file.write_text(json.dumps(cases))
    folder = adapter if method == "lora" else model
    subprocess.run([probe("policy"), folder, file, output], check=True)
    found = load_file(output)
    worst_loss = worst_gradient = 0
    for name, (loss, gradients) in expected.items():
        ours = torch.cat([found[f"{name}/{weight}"].flatten() for weight in gradients])
        theirs = torch.cat([gradient.flatten() for gradient in gradients.values()])
        loss_error = abs(found[f"{name}/loss"].item() - loss)
        gradient_error = ((ours - theirs).abs().max() / theirs.abs().max()).item()
        assert loss_error < 1e-5 and gradient_error < 1e-5, name
        worst_loss, worst_gradient = (
            max(worst_loss, loss_error),
            max(worst_gradient, gradient_error),
        )
    print(len(expected), "cases; largest errors:", worst_loss, worst_gradient)


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("full", {"beta": 0.2, "num_iterations": 3, "temperature": 0.8, "epsilon": 0.05}),
        ("full", {"scale_rewards": "batch", "loss_type": "grpo", "num_iterations": 2}),
        ("lora", {"beta": 0.5, "scale_rewards": "none", "loss_type": "dr_grpo"}),
        ("lora", {"importance_sampling_level": "sequence", "num_iterations": 3, "epsilon": 0.02}),
    ],
)
def test_trl_retraces_a_run_from_its_completions(model, adapter, method, settings, tmp_path):
    """That covers advantages, reused rollouts, and a trained adapter as the reference."""
    rows, functions = letters.prompts(24), ["share_of_a", "brevity"]
    start = adapter if method == "lora" else None
    run = letters.run(
        tmp_path,
        model,
        rows=rows,
        functions=functions,
        model={"adapter": start and str(start)},
        dataset={"shuffle": False},
        optimizer={"lr": 1e-3, "eps": 1e-4},
        grpo=settings,
    ).train()

    rewards = runpy.run_path(str(tmp_path / "rewards.py"))
    trainer = trl_trainer(
        peer.load(model, start, trainable=True),
        model,
        tmp_path / "trl",
        rows,
        [rewards[name] for name in functions],
        max_steps=6,
        max_completion_length=LONGEST,
        learning_rate=1e-3,
        adam_epsilon=1e-4,
        **settings,
    )
    drawn = (line["extras"]["ids"] for line in letters.completions(run))
    trainer._generate_single_turn = lambda prompts, *_: ([next(drawn) for _ in prompts], None, None)
    trainer.train()
    assert next(drawn, None) is None

    history = trainer.state.log_history[:6]
    for ours, theirs in zip(run.metrics(), history, strict=True):
        for key in {"loss", "grad_norm", "reward", "kl"} & theirs.keys():
            assert ours[key] == pytest.approx(theirs[key], rel=1e-4, abs=1e-5), (ours["step"], key)
    assert (max(run.metrics("clipped_share")) > 0) == ("num_iterations" in settings)
