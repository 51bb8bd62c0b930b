"""For `ftune verify`: the probe's logits in transformers and PEFT, before and after training.

The one argument is a JSON request. The build puts this file's text into the program.
"""

import inspect
import io
import json
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    BitsAndBytesConfig,
    Mxfp4Config,
)

TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def load(folder: str, request: dict[str, Any]) -> Any:
    dtype = TYPES[request["precision"]]
    settings: dict[str, Any] = {"dtype": dtype, "device_map": request["device"]}
    if request["quantize"]:
        unquantized = request["vision_modules"]
        settings["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
            llm_int8_skip_modules=[*unquantized, "lm_head"] if unquantized else None,
        )
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if (getattr(config, "quantization_config", None) or {}).get("quant_method") == "mxfp4":
        settings["quantization_config"] = Mxfp4Config(dequantize=True)
    sees = hasattr(config, "vision_config")
    loader = AutoModelForImageTextToText if sees else AutoModelForCausalLM
    # On a GPU it would otherwise download kernels from the Hub, and fail without a network.
    model = loader.from_pretrained(folder, trust_remote_code=False, use_kernels=False, **settings)
    for module in model.modules():
        # On some CPUs bitsandbytes has a shortcut, which computes in bf16 whatever the precision,
        # and fails unless a layer's widths are multiples of its blocks.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
        # ftune follows the config's limits on Mamba's time step, where transformers adds a floor.
        if hasattr(module, "time_step_limit"):
            module.time_step_limit = tuple(model.config.time_step_limit)
    return model


def inputs_for(model: Any, probe: dict[str, Any], request: dict[str, Any]) -> dict[str, Any]:
    """A picture goes through the result's own processor, which is checked that way too."""
    ids = probe["ids"][None]
    if "picture" not in probe:
        return {"input_ids": ids}
    from PIL import Image

    picture = Image.open(io.BytesIO(probe["picture"].cpu().numpy().tobytes())).convert("RGB")
    processor = AutoProcessor.from_pretrained(request["processor"], trust_remote_code=False)
    pixels = processor.image_processor([[picture]], return_tensors="pt")
    in_picture = (ids == model.config.image_token_id).long()
    inputs = {"input_ids": ids, "token_type_ids": in_picture, "mm_token_type_ids": in_picture}
    inputs |= pixels.to(ids.device, dtype=TYPES[request["precision"]])
    taken = inspect.signature(model.forward).parameters
    return {name: value for name, value in inputs.items() if name in taken}


def logits(model: Any, probe: dict[str, Any], inputs: dict[str, Any]) -> Any:
    with torch.no_grad():
        everywhere = model.eval()(**inputs).logits[0]
    return everywhere[:-1][probe["is_target"][1:] == 1].float().cpu()


def take_resized_tables(model: Any, adapter: Path) -> None:
    """An adapter with a vocabulary of its own is compared on its own embedding and head."""
    names = {module: name for name, module in model.named_modules()}
    modules = [names[model.get_input_embeddings()], names[model.get_output_embeddings()]]
    with safe_open(adapter, "pt") as file:
        stored = file.keys()
        tables = {
            module: file.get_tensor(name)
            for module in modules
            for place in (".base_layer", "")
            if (name := f"base_model.model.{module}{place}.weight") in stored
        }
    vocabulary = model.get_input_embeddings().num_embeddings
    for module, table in tables.items():
        if len(table) != vocabulary:
            model.resize_token_embeddings(len(table))
            model.get_submodule(module).weight.data.copy_(table)


def add_tokens(model: Any, request: dict[str, Any]) -> None:
    """As ftune does before step 1: new rows are the means of their pieces' rows, or else zero."""
    known = model.get_input_embeddings().num_embeddings
    if known < request["vocabulary"]:
        model.resize_token_embeddings(request["vocabulary"], mean_resizing=False)
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        table.weight.data[known:] = 0
        for token in request["new_tokens"]:
            table.weight.data[token["id"]] = table.weight.data[token["pieces"]].float().mean(0)


def main(request: dict[str, Any]) -> None:
    model = load(request["base"], request)
    adapter = Path(request["trained"]) / "adapter_model.safetensors"
    if adapter.exists() and not request["new_tokens"]:
        take_resized_tables(model, adapter)
    add_tokens(model, request)
    probe = load_file(request["probe"], device=request["device"])
    inputs = inputs_for(model, probe, request)
    untrained = logits(model, probe, inputs)
    if adapter.exists():
        from peft import PeftModel

        model = PeftModel.from_pretrained(model, request["trained"])
    else:
        del model
        model = load(request["trained"], request)
    save_file({"trained": logits(model, probe, inputs), "untrained": untrained}, request["output"])


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
