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
# Each has what sets its family apart switched on, at sizes where it shows.
FAMILIES = {
    "llama": {"tie_word_embeddings": True, "rope_parameters": LLAMA3_ROPE},
    "mistral": {"sliding_window": 7, "head_dim": 32},
    "qwen2": {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    "qwen3": {"head_dim": 32, "tie_word_embeddings": True},
    "granite": {
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.4,
        "attention_multiplier": 0.1,
        "logits_scaling": 2.0,
        "attention_bias": True,
        "mlp_bias": True,
    },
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
    keys = copy.deepcopy(FAMILIES[family] | settings)
    config = AutoConfig.for_model(family, **keys if "text_config" in keys else SIZES | keys)
    model = loader_for(config).from_config(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.normal_(1.0 if "norm" in name and "gemma" not in family else 0.0, 0.1)
        for name, buffer in model.named_buffers():
            if name.endswith("correction_bias"):
                buffer.normal_(0.0, 0.1)
    model.save_pretrained(folder, max_shard_size=shard_size)
    return folder


def load(model, adapter=None, trainable=False):
    loaded, report = loader_for(AutoConfig.from_pretrained(model)).from_pretrained(
        model, dtype=torch.float32, output_loading_info=True
    )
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
