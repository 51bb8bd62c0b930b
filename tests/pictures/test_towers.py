"""Training on pictures, against transformers on small random models."""

import json

import pytest
import torch
from transformers import AutoTokenizer

import peer
from data.probed_model import chat
from pictures.seeing_models import FAMILIES, noise, seeing_model
from runs import Run, ftune, outcome, read_rows

SIZES = {"hidden_size": 32, "intermediate_size": 48, "patch_size": 4}
LAYERS = {"num_hidden_layers": 2, "num_attention_heads": 2}
TOWERS = {
    "qwen3_5": SIZES | {"depth": 2, "num_heads": 2, "num_position_embeddings": 36},
    "gemma3": SIZES | LAYERS | {"image_size": 32, "vision_use_head": False},
    "gemma4": SIZES
    | LAYERS
    | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 64},
    "idefics3": SIZES | LAYERS | {"image_size": 32},
}
TEXTS = {
    "qwen3_5": peer.SIZES | peer.QWEN3_5,
    "gemma3": peer.FAMILIES["gemma3"]["text_config"],
    "gemma4": peer.FAMILIES["gemma4"]["text_config"] | {"use_bidirectional_attention": "vision"},
    "idefics3": peer.SIZES,
}
ROOTS = {
    "qwen3_5": "visual",
    "gemma3": "vision_tower",
    "gemma4": "vision_tower",
    "idefics3": "vision_model",
}
ROWS = [
    {"messages": chat("<image>What?", "yes"), "images": ["a.png"]},
    {"messages": chat("What?", "no")},
    {"messages": chat("<image><image>What?", "yes"), "images": ["b.png", "a.png"]},
]


class Case:
    """A random model with a processor, and runs of it on ROWS."""

    def __init__(self, folder, family):
        self.folder, self.family = folder, family
        self.model = folder / "model"
        self.model.mkdir()
        self.probed = seeing_model(self.model, family)
        tokenizer = AutoTokenizer.from_pretrained(self.model)
        self.placeholder = tokenizer.convert_tokens_to_ids(FAMILIES[family]["marks"][1])
        text = dict(TEXTS[family])
        text |= {"vocab_size": len(tokenizer), "pad_token_id": 0}
        own = {
            "qwen3_5": {"image_token_id": self.placeholder},
            "gemma3": {"image_token_index": self.placeholder, "mm_tokens_per_image": 4},
            "gemma4": {"image_token_id": self.placeholder, "audio_config": None},
            "idefics3": {"image_token_id": self.placeholder, "scale_factor": 4},
        }[family]
        tower = TOWERS[family]
        if family == "qwen3_5":
            tower = tower | {"out_hidden_size": text["hidden_size"]}
        peer.save_random_model(self.model, family, text_config=text, vision_config=tower, **own)

    def run(self, name, targets):
        run = Run(
            self.folder / name,
            self.model,
            ROWS,
            model={"precision": "fp32"},
            lora={"rank": 4, "targets": targets},
            optimizer={"lr": 1e-2},
            step_scheduler={"global_batch_size": len(ROWS), "max_steps": 2, "ckpt_every_steps": 1},
        )
        noise(40, 56).save(run.data.parent / "a.png")
        noise(48, 32, seed=1).save(run.data.parent / "b.png")
        return run

    def inputs(self, row, example):
        ids = torch.tensor([example["input_ids"]])
        given = {"input_ids": ids, "labels": torch.tensor([example["labels"]])}
        if "images" not in row:
            return given
        sizes = {"a.png": (40, 56, 0), "b.png": (48, 32, 1)}
        pictures = [noise(*sizes[name]) for name in row["images"]]
        given |= self.probed.images([pictures], return_tensors="pt")
        for spare in ("num_crops", "num_soft_tokens_per_image"):
            given.pop(spare, None)
        kinds = {"gemma3": "token_type_ids", "idefics3": None}.get(self.family, "mm_token_type_ids")
        return given | ({kinds: (ids == self.placeholder).long()} if kinds else {})

    def loss_and_gradient_norm(self, run, adapter):
        shown = read_rows(ftune("inspect", run.recipe, "--json").stdout)
        model = peer.load(self.model, adapter, trainable=True)
        batches = [self.inputs(*each) for each in zip(ROWS, shown, strict=True)]
        counts = [(batch["labels"][0, 1:] != -100).sum() for batch in batches]
        loss = sum(model(**b).loss * n for b, n in zip(batches, counts, strict=True)) / sum(counts)
        loss.backward()
        gradients = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
        return loss.item(), torch.cat(gradients).norm().item()


@pytest.fixture(params=FAMILIES)
def case(request, tmp_path, monkeypatch):
    monkeypatch.setenv("FTUNE_CACHE", str(tmp_path / "cache"))
    return Case(tmp_path, request.param)


@pytest.mark.parametrize("trains_tower", [False, True])
def test_a_second_step_has_the_loss_and_gradient_norm_of_peft(case, trains_tower):
    targets = ["up_proj", *([ROOTS[case.family]] if trains_tower else [])]
    run = case.run("run", targets).train()
    loss, norm = case.loss_and_gradient_norm(run, run.checkpoint(1))
    assert run.metrics("loss")[1] == pytest.approx(loss, rel=1e-4)
    assert run.metrics("grad_norm")[1] == pytest.approx(norm, rel=1e-4)
    config = json.loads((run.final / "adapter_config.json").read_text())
    assert any(ROOTS[case.family] in name for name in config["target_modules"]) == trains_tower


def test_a_resumed_run_is_the_same_run(case):
    run = case.run("run", ["up_proj", ROOTS[case.family]])
    whole = outcome(run.train().path)
    branch = case.folder / "branch"
    ftune("resume", "--ckpt", run.checkpoint(1), "--output_dir", branch)
    assert outcome(branch)["files"] == whole["files"]
