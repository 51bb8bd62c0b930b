"""A tiny GRPO task: a model that writes the letters a to j, and is rewarded for writing a."""

import json
import random

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from runs import Run, read_rows

LETTERS = "abcdefghij"
TOKENS = ["<pad>", "<s>", "</s>", "<end>", *LETTERS, "ab"]
EOS, END, A, B, AB = (TOKENS.index(token) for token in ["</s>", "<end>", "a", "b", "ab"])

# Of a GRPOConfig whose steps are three groups of four, in order, in fp32.
TRL_SETTINGS = {
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
    "use_bias_correction_kl": False,
    "per_device_train_batch_size": 12,
    "num_generations": 4,
    "shuffle_dataset": False,
    "logging_steps": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
}
REWARDS = """
def share_of_a(completions, completion_ids, log_extra, **rest):
    log_extra("ids", completion_ids)
    return [text.count("a") / len(ids) for text, ids in zip(completions, completion_ids)]


def brevity(completions, **rest):
    return [None if text.startswith("c") else 1 / (1 + len(text)) for text in completions]
"""


def save_model(folder, **settings):
    """A small Llama's config and tokenizer, for model.random_weights or weights to be added."""
    folder.mkdir(exist_ok=True)
    tokenizer = Tokenizer(models.BPE({t: i for i, t in enumerate(TOKENS)}, [("a", "b")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(TOKENS[:4])
    tokenizer.save(str(folder / "tokenizer.json"))
    names = {"tokenizer_class": "TokenizersBackend", "eos_token": "</s>", "pad_token": "<pad>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(names))
    config = {
        "model_type": "llama",
        "vocab_size": len(TOKENS),
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "eos_token_id": EOS,
    }
    (folder / "config.json").write_text(json.dumps(config | settings))
    return folder


def prompts(count, seed=0):
    draw = random.Random(seed)
    texts = ("".join(draw.choices(LETTERS, k=draw.randint(1, 20))) for _ in range(count))
    return [{"prompt": text} for text in texts]


def run(folder, model, /, rewards=REWARDS, functions=("share_of_a",), rows=None, **sections):
    """Sections add to the defaults, key by key."""
    folder.mkdir(parents=True, exist_ok=True)
    file = folder / "rewards.py"
    file.write_text(rewards)
    defaults = {
        "model": {"random_weights": not any(model.glob("*.safetensors"))},
        "step_scheduler": {"global_batch_size": 12, "max_steps": 6},
        "optimizer": {"lr": 3e-3},
        "grpo": {
            "num_generations": 4,
            "max_completion_length": 12,
            "rewards": [{"type": "python", "file": str(file), "function": f} for f in functions],
        },
    }
    merged = {name: keys | sections.get(name, {}) for name, keys in defaults.items()}
    return Run(folder, model, rows or prompts(24), **sections | merged)


def completions(run):
    return read_rows((run.path / "completions.jsonl").read_text())
