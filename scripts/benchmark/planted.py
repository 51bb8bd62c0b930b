"""Writes random models whose activations outgrow fp16, for `scripts/bench NAME --models FOLDER`.

As in trained models, a few channels of the MLPs' outputs are very large. transformers then runs
each model, and this fails unless it finds an activation beyond fp16's range.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from workloads import WORKLOADS, Shape

CHANNELS = [7, 19, 41]
LARGE_WEIGHT = 8000.0  # The bound of the weights that write to them.
MXFP4_BLOCK, MXFP4_ONE = 32, 127  # The weights that share a scale, and the scale that means 1.
LAYERS_TO_CHECK = 2  # Of an MXFP4 model, which transformers widens to 16 bits.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def draw(name: str, like: torch.Tensor) -> torch.Tensor:
    weight = torch.empty_like(like, device=DEVICE).normal_(std=0.02)
    if name.endswith("down_proj.weight"):
        weight[CHANNELS] = torch.empty_like(weight[CHANNELS]).uniform_(-LARGE_WEIGHT, LARGE_WEIGHT)
    return weight.cpu()


def draw_mxfp4(name: str, like: torch.Tensor) -> dict[str, torch.Tensor]:
    experts, inputs, outputs = like.shape
    blocks = (experts, outputs, inputs // MXFP4_BLOCK)
    codes = torch.randint(256, (*blocks, MXFP4_BLOCK // 2), dtype=torch.uint8, device=DEVICE)
    scales = torch.full(blocks, MXFP4_ONE - 7, dtype=torch.uint8)
    if name.endswith("down_proj"):
        scales[:, CHANNELS] = MXFP4_ONE + 10
    return {f"{name}_blocks": codes.cpu(), f"{name}_scales": scales}


def neutral(name: str, like: torch.Tensor, family: str) -> torch.Tensor:
    """Norms, biases and scalars that change little, but for Gemma 3's norm of the MLP's output."""
    adds_one = family in ("gemma3_text", "qwen3_5_text") and "linear_attn" not in name
    scales = ("norm" in name and not adds_one) or name.endswith("scalar")
    weight = torch.full_like(like, scales, device="cpu")
    if family == "gemma3_text" and "post_feedforward" in name:
        weight[CHANNELS] = LARGE_WEIGHT
    if family == "gemma4_text" and name.endswith("k_norm.weight"):
        weight /= len(weight) ** 0.5  # Its attention has no other scale.
    return weight


def save(shape: Shape, folder: Path) -> None:
    config: Any = AutoConfig.for_model(**shape.config(), dtype="bfloat16")
    config.save_pretrained(folder)
    with torch.device("meta"):
        meta_model: Any = AutoModelForCausalLM.from_config(config)
    weights: dict[str, torch.Tensor] = {}
    for name, like in meta_model.state_dict().items():
        if "quantization_config" in shape.more and like.dim() == 3:
            weights |= draw_mxfp4(name, like)
        elif like.dim() == 1:
            weights[name] = neutral(name, like, shape.model_type)
        elif name != "lm_head.weight" or not shape.tie_word_embeddings:
            weights[name] = draw(name, like)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def largest_activation(shape: Shape, folder: Path) -> float:
    keys = shape.config()
    if "quantization_config" in keys:
        keys["num_hidden_layers"] = LAYERS_TO_CHECK
        keys["quantization_config"] = keys["quantization_config"] | {"dequantize": True}
    model: Any = AutoModelForCausalLM.from_pretrained(
        folder, config=AutoConfig.for_model(**keys), dtype=torch.bfloat16, device_map=DEVICE
    )
    peaks = []

    def look(_module: Any, _inputs: Any, output: Any) -> None:
        if isinstance(output, torch.Tensor):
            peaks.append(output.abs().max().item())

    for module in model.modules():
        module.register_forward_hook(look)
    with torch.no_grad():
        model(input_ids=torch.randint(shape.vocab_size, (1, 64), device=DEVICE))
    return float(max(peaks))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="+", choices=[name for name in WORKLOADS if "t4" in name])
    options = parser.parse_args()
    for name in options.names:
        torch.manual_seed(0)
        save(WORKLOADS[name].shape, options.folder / name)
        largest = largest_activation(WORKLOADS[name].shape, options.folder / name)
        print(f"{name}: activations reach {largest:,.0f}", flush=True)
        if not largest > torch.finfo(torch.float16).max:
            sys.exit("error: that is within fp16's range")


if __name__ == "__main__":
    main()
