"""Small models and a plain training loop, from transformers, PEFT and torch."""

import copy

import torch
from peft import PeftModel
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    get_scheduler,
)

VOCABULARY = 131
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
GEMMA3 = {
    "num_hidden_layers": 3,
    "head_dim": 32,
    "query_pre_attn_scalar": 20,
    "sliding_window": 6,
    "sliding_window_pattern": 2,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    "rope_theta": 900.0,
    "rope_local_base_freq": 50.0,
    "final_logit_softcapping": 3.0,
}
MINISTRAL3 = {
    "head_dim": 32,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 500.0,
        "factor": 16.0,
        "original_max_position_embeddings": 12,
        "beta_fast": 1.5,
        "beta_slow": 0.1,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.3,
    },
    "max_position_embeddings": 192,
}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 2,
}
QWEN3_5 = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 90.0, "mrope_section": [3, 3, 2]},
}
QWEN3_5_MOE = QWEN3_5 | {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 48,
}
QWEN4 = {
    "layer_types": ["linear_attention", "indexed_attention", "linear_attention"],
    "rope_parameters": QWEN3_5["rope_parameters"] | {"partial_rotary_factor": 0.25},
    "hc_count": 3,
    "hc_lowrank": 64,
    "indexer_n_heads": 2,
    "indexer_head_dim": 32,
    "indexer_budget": 128,
}
QWEN4_MOE = QWEN3_5_MOE | QWEN4 | {"output_gate_type": "sigmoid", "norm_topk_prob": False}
QWEN3_VL = {"head_dim": 16, "rope_parameters": QWEN3_5["rope_parameters"]}
# Its gate_up_proj is square, and its down_proj is not.
QWEN3_VL_MOE = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.1,
    "logits_scaling": 2.0,
    "attention_bias": True,
}
PHI3 = {
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "sliding_window": 9,
    "max_position_embeddings": 1024,
    "original_max_position_embeddings": 128,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 90.0,
        "partial_rotary_factor": 0.5,
        "short_factor": [1.0 + i / 4 for i in range(8)],
        "long_factor": [9.0] * 8,
    },
}
QWEN_VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "patch_size": 2,
    "out_hidden_size": 64,
    "num_position_embeddings": 16,
    "deepstack_visual_indexes": [],
}
GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 6,
    "final_logit_softcapping": 3.0,
}
GEMMA4_SMALL = GEMMA4 | {
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size_per_layer_input": 8,
}
GEMMA4_LARGE = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_MOE = GEMMA4_LARGE | {
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
}
# Its wrapper needs an id for padding, which no row has.
GEMMA4_PADDING = {
    "vocab_size": VOCABULARY + 1,
    "vocab_size_per_layer_input": VOCABULARY + 1,
    "pad_token_id": VOCABULARY,
}
GEMMA4_VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "patch_size": 2,
    "position_embedding_size": 16,
}
MUSE_GLIMMER = {"head_dim": 16, "sliding_window": 6, "post_norm_eps": 0.01}
# Each has what sets its family apart switched on, at sizes where it shows.
FAMILIES = {
    "llama": {"tie_word_embeddings": True, "rope_parameters": LLAMA3_ROPE},
    "mistral": {"sliding_window": 7, "head_dim": 32},
    "qwen2": {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    "qwen3": {"head_dim": 32, "tie_word_embeddings": True},
    "granite": GRANITE | {"mlp_bias": True},
    "gemma3_text": GEMMA3,
    "gemma3": {"text_config": SIZES | GEMMA3, "vision_config": VISION, "mm_tokens_per_image": 4},
    "mistral3": {
        "text_config": SIZES | MINISTRAL3 | {"model_type": "ministral3"},
        "vision_config": VISION | {"model_type": "pixtral", "head_dim": 8},
        "image_token_index": VOCABULARY,
    },
    "qwen3_moe": {
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "norm_topk_prob": True,
    },
    "qwen3_vl": {"text_config": SIZES | QWEN3_VL, "vision_config": QWEN_VISION},
    "qwen3_vl_moe": {"text_config": SIZES | QWEN3_VL | QWEN3_VL_MOE, "vision_config": QWEN_VISION},
    "smollm3": {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 7},
    "phi3": PHI3,
    "granitemoehybrid": GRANITE
    | {
        "layer_types": ["mamba", "attention"],
        "num_local_experts": 6,
        "shared_intermediate_size": 80,
        "mamba_n_heads": 8,
        "mamba_d_state": 8,
        "mamba_chunk_size": 16,
    },
    "qwen3_5_text": QWEN3_5 | {"tie_word_embeddings": True},
    "qwen3_5_moe": {"text_config": SIZES | QWEN3_5_MOE, "vision_config": QWEN_VISION},
    "qwen4_text": QWEN3_5 | QWEN4,
    "qwen4_moe": {"text_config": SIZES | QWEN4_MOE, "vision_config": QWEN_VISION},
    "gemma4_text": GEMMA4_SMALL,
    "gemma4": {"text_config": SIZES | GEMMA4_MOE | GEMMA4_PADDING, "vision_config": GEMMA4_VISION},
    "gemma4_unified_text": GEMMA4_LARGE,
    "gpt_oss": {
        "head_dim": 16,
        "sliding_window": 7,  # With 6, two experts nearly tie in the tests of five steps.
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
    },
    "olmo3": {
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 6,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 4.0,
            "original_max_position_embeddings": 512,
        },
    },
    "muse_glimmer": {
        "text_config": SIZES | MUSE_GLIMMER,
        "vision_config": {
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "patch_size": 2,
        },
        "out_hidden_size": 64,
        "projector_hidden_size": 16,
    },
    "lfm2": {
        "num_hidden_layers": 3,
        "full_attn_idxs": [1],
        "conv_bias": True,
        "block_multiple_of": 24,
    },
    "nemotron_h": {
        "num_hidden_layers": 5,
        "hybrid_override_pattern": "ME*-M",
        "head_dim": 16,
        "mamba_num_heads": 6,
        "mamba_head_dim": 8,
        "n_groups": 2,
        "ssm_state_size": 5,
        "chunk_size": 16,
        "n_routed_experts": 12,
        "num_experts_per_tok": 3,
        "n_group": 3,
        "topk_group": 2,
        "routed_scaling_factor": 2.5,
        "moe_intermediate_size": 32,
        "moe_shared_expert_intermediate_size": 48,
        "moe_latent_size": 40,
    },
}


def loader_for(config):
    return AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM


def save_random_model(folder, family="llama", shard_size="1GB", **settings):
    torch.manual_seed(0)
    keys = copy.deepcopy(FAMILIES.get(family, {}) | settings)
    config = AutoConfig.for_model(family, **keys if "text_config" in keys else SIZES | keys)
    model = loader_for(config).from_config(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            adds_one = family.startswith(("gemma3", "qwen3_5", "qwen4"))
            adds_one &= not any(part in name for part in ("linear_attn.norm", "visual", "tower"))
            adds_one |= family == "muse_glimmer" and "layernorm" in name
            scales = ("norm" in name and not adds_one) or name.endswith("scale")
            weight.normal_(1.0 if scales else 0.0, 0.1)
            if family.startswith("gemma4") and name.endswith("k_norm.weight"):
                weight.div_(len(weight) ** 0.5)  # Its attention has no other scale.
            if name.endswith(("sinks", "gate_up_proj_bias")):  # Some go past SwiGLU's limit.
                weight.normal_(0.0, 4.0)
            if name.endswith("linear_attn.A_log"):  # From heads that forget to heads that don't.
                weight.copy_(torch.linspace(1.5, -4.0, len(weight)))
        for name, buffer in model.named_buffers():
            if name.endswith("correction_bias"):
                buffer.normal_(0.0, 0.1)
            if name.endswith("layer_scalar"):
                buffer.uniform_(0.5, 1.2)
            if name.endswith(("std_bias", "std_scale")):
                buffer.uniform_(0.5, 1.5)
            if name.endswith(("put_min", "put_max")):  # Near enough to clamp some values.
                buffer.uniform_(0.8, 1.5).mul_(-1.0 if name.endswith("min") else 1.0)
    model.save_pretrained(folder, max_shard_size=shard_size)
    return folder


def load(model, adapter=None, trainable=False):
    config = AutoConfig.from_pretrained(model)
    if getattr(config, "quantization_config", {}).get("quant_method") == "mxfp4":
        config.quantization_config["dequantize"] = True  # Beside a GPU it would fetch kernels.
    loaded, report = loader_for(config).from_pretrained(
        model, config=config, dtype=torch.float32, output_loading_info=True
    )
    loaded = loaded.float()  # It widens MXFP4 to bf16.
    assert not any(report.values()), report
    for module in loaded.modules():
        if hasattr(module, "time_step_limit"):  # See docs/models.md.
            module.time_step_limit = tuple(loaded.config.time_step_limit)
    return PeftModel.from_pretrained(loaded, adapter, is_trainable=trainable) if adapter else loaded


@torch.no_grad()
def logits(model, ids):
    return model.eval()(input_ids=torch.tensor([ids])).logits[0]


def losses(model, rows):
    """Each row's share of the mean loss over all their targets."""
    counts = [sum(label != -100 for label in row["labels"][1:]) for row in rows]
    for row, count in zip(rows, counts, strict=True):
        ids, labels = torch.tensor([row["input_ids"]]), torch.tensor([row["labels"]])
        yield model(input_ids=ids, labels=labels).loss * count / sum(counts)


@torch.no_grad()
def mean_loss(model, rows):
    return sum(loss.item() for loss in losses(model.eval(), rows))


def train(model, batches, rate, weight_decay=0.0, max_norm=1.0, total_steps=None):
    """AdamW on a linear schedule, as in Trainer. Returns the losses and the gradient norms."""
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    groups = [
        {"params": [p], "weight_decay": 0.0 if "norm" in name or "bias" in name else weight_decay}
        for name, p in trained.items()
    ]
    optimizer = torch.optim.AdamW(groups, lr=rate)
    schedule = get_scheduler("linear", optimizer, 0, total_steps or len(batches))
    step_losses, norms = [], []
    for rows in batches:
        step_losses.append(0.0)
        for loss in losses(model.train(), rows):
            loss.backward()
            step_losses[-1] += loss.item()
        norms.append(torch.nn.utils.clip_grad_norm_(trained.values(), max_norm).item())
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return step_losses, norms


def in_batches(rows, size):
    return [rows[first : first + size] for first in range(0, len(rows), size)]
