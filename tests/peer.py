"""Small models and a plain training loop, from transformers, PEFT and torch."""

import torch
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM, get_scheduler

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
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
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
}


def save_random_model(folder, family="llama", shard_size="1GB", **settings):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SIZES | FAMILIES[family] | settings)
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.normal_(1.0 if "norm" in name else 0.0, 0.1)
    model.save_pretrained(folder, max_shard_size=shard_size)
    return folder


def load(model, adapter=None, trainable=False):
    loaded, report = AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return PeftModel.from_pretrained(loaded, adapter, is_trainable=trainable) if adapter else loaded


@torch.no_grad()
def logits(model, ids):
    return model.eval()(torch.tensor([ids])).logits[0]


def losses(model, rows):
    """Each row's share of the mean loss over all their targets."""
    targets = sum(label != -100 for row in rows for label in row["labels"][1:])
    for row in rows:
        ids, labels = torch.tensor([row["input_ids"]]), torch.tensor([row["labels"]])
        yield model(ids, labels=labels, num_items_in_batch=targets).loss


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
