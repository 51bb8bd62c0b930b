"""4-bit checkpoints, written by transformers and bitsandbytes."""

import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig


def save_four_bit(model, folder, kind="nf4", nested=True, skip=()):
    """Saves the model in the folder `model` to `folder`. `skip` names modules to leave alone."""
    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=kind,
        bnb_4bit_use_double_quant=nested,
        bnb_4bit_compute_dtype=torch.float32,
        llm_int8_skip_modules=["lm_head", *skip],
    )
    quantized = AutoModelForCausalLM.from_pretrained(
        model, quantization_config=config, device_map="cpu"
    )
    quantized.save_pretrained(folder)
    return folder


def without_cpu_shortcuts(monkeypatch):
    """On a CPU, bitsandbytes multiplies in bf16 if it can, and rounds a scale to 16 bits before it
    looks for its code. This makes it take its own plain paths instead."""
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)
    op = torch.ops.bitsandbytes.quantize_blockwise
    with_kernel = op.default  # It has none for fp64.
    monkeypatch.setattr(op, "default", lambda values, *rest: with_kernel(values.double(), *rest))
