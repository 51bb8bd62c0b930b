"""ftune loads and exports the tensors of published checkpoints, under their names. Each model here
has a release's layers and names, at small widths. ftune refuses any tensor that is missing, unknown
or misshapen, so to load is to agree on them all."""

import json
import re
from math import prod

import pytest
import torch
from safetensors.torch import load_file, save_file

from runs import Run, ftune, token_rows
from stages.published import RELEASES, expand

# No two sizes that could be mistaken for each other are equal.
SMALL = {
    "vocab_size": 131,
    "vocab_size_per_layer_input": 131,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_global_key_value_heads": 1,
    "head_dim": 16,
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 8,
    "intermediate_size": 96,
    "block_ff_dim": 384,
    "num_experts": 3,
    "num_local_experts": 3,
    "num_experts_per_tok": 2,
    "top_k_experts": 2,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 40,
    "shared_intermediate_size": 40,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "mamba_n_heads": 8,
    "mamba_d_head": 16,
    "mamba_d_state": 4,
}


def random_tensor(name, shape):
    if name.endswith(("_blocks", "_scales")):
        return torch.randint(120, 124, shape, dtype=torch.uint8)
    if name.startswith("model.visual."):
        shape = [min(size, 3) for size in shape]
    is_wide = name.endswith(("linear_attn.A_log", "linear_attn.norm.weight"))  # As in Qwen3.5.
    return torch.randn(shape).mul(0.05).to(torch.float32 if is_wide else torch.bfloat16)


def save_small(folder, release):
    torch.manual_seed(0)
    config = {key: value and SMALL.get(key, value) for key, value in release.config.items()}
    shapes = release.shapes(config)
    for name in (name for pattern in release.towers for name in expand(pattern)):
        shapes[name] = [] if name.endswith(("_min", "_max")) else [3]
    weights = {name: random_tensor(name, shape) for name, shape in shapes.items()}
    if release.text_type:
        text = config | {"model_type": release.text_type} | release.in_text_config
        config = {"text_config": text, "tie_word_embeddings": config["tie_word_embeddings"]}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config | {"model_type": release.model_type}))
    save_file(weights, folder / "model.safetensors")
    return weights


def as_exported(weights):
    """Their shapes, but that MXFP4 is widened."""
    shapes = {}
    for name, weight in weights.items():
        if name.endswith("_blocks"):
            experts, outputs, blocks, _ = weight.shape
            shapes[name.removesuffix("_blocks")] = (experts, 32 * blocks, outputs)
        elif not name.endswith("_scales"):
            shapes[name] = weight.shape
    return shapes


@pytest.mark.parametrize("name", RELEASES)
def test_a_layout_adds_up_to_the_published_totals(name):
    release = RELEASES[name]
    shapes = release.shapes(release.config)
    assert len(shapes) == release.tensors
    total = sum(map(prod, shapes.values()))
    is_rounded = isinstance(release.parameters, float)
    assert (round(total, -7) if is_rounded else total) == release.parameters


@pytest.mark.parametrize("name", RELEASES)
def test_a_merge_has_the_published_tensors_and_changes_only_the_targets(name, tmp_path):
    stored = save_small(tmp_path / "model", RELEASES[name])
    rows = token_rows(1, SMALL["vocab_size"], longest=6)
    run = Run(tmp_path, tmp_path / "model", rows, lora={"rank": 2}, model={"precision": "bf16"})
    run.train()
    ftune("export", "--ckpt", run.path, "--merge", "--to", tmp_path / "merged")
    merged = load_file(tmp_path / "merged/model.safetensors")

    shapes = {key: weight.shape for key, weight in merged.items()}
    assert shapes == as_exported(stored)
    kept = stored.keys() & merged.keys()
    changed = [key for key in kept if (stored[key].to(merged[key].dtype) != merged[key]).any()]
    assert changed
    for key in changed:
        assert re.match(r"(model|language_model.model)\.(language_model\.)?(layers|per_layer)", key)
        assert stored[key].dim() >= 2, key
