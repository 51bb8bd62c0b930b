"""pictures_peer.py FOLDER plain|compiled: trains the recipe with pictures that compare.py left.

It logs and prints as peer.py does. Eight worker processes decode the pictures and run the model's
processor ahead of the GPU, and the output layer gets only the rows of the replies. With `save`, it
only writes the model to FOLDER/base.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor
from transformers.models.qwen3_5 import modeling_qwen3_5

from peer import wait_for_peak

Recipe = dict[str, Any]


def read_recipe(folder: Path) -> Recipe:
    recipe: Recipe = json.loads((folder / "recipe.yaml").read_text())
    return recipe


def random_model(folder: Path) -> Any:
    with torch.device(read_recipe(folder)["device"]):
        config = AutoConfig.from_pretrained(folder)
        return AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)


def with_peft(folder: Path, compiled: bool) -> Any:
    lora = read_recipe(folder)["lora"]
    model = random_model(folder)
    config = LoraConfig(r=lora["rank"], lora_alpha=2 * lora["rank"], target_modules=lora["targets"])
    get_peft_model(model, config)
    if compiled:
        # Traced, it takes itself to be exported, and unrolls its reference in place of calling fla.
        rule: Any = modeling_qwen3_5.torch_chunk_gated_delta_rule
        modeling_qwen3_5.torch_chunk_gated_delta_rule = torch.compiler.disable(rule.forward)
        for layer in (*model.model.visual.blocks, *model.model.language_model.layers):
            layer.compile(dynamic=False)
    return model


def batches(folder: Path) -> Any:
    processor = AutoProcessor.from_pretrained(folder)
    rows = [json.loads(line) for line in (folder / "train.jsonl").read_text().splitlines()]

    def collate(some: list[Any]) -> dict[str, Any]:
        chats = [row["messages"] for row in some]
        batch = processor.apply_chat_template(
            chats, tokenize=True, return_dict=True, return_tensors="pt"
        )
        del batch["attention_mask"]  # The rows are equally long.
        targets = len(chats[0][-1]["content"][0]["text"]) + 1
        labels = batch["input_ids"][:, -targets - 1 :].clone()
        return dict(batch, labels=labels, logits_to_keep=targets + 1)

    each = read_recipe(folder)["step_scheduler"]["global_batch_size"]
    examples: Any = rows
    return torch.utils.data.DataLoader(
        examples, each, collate_fn=collate, num_workers=8, pin_memory=True
    )


def train(model: Any, folder: Path) -> None:
    weights = [weight for weight in model.train().parameters() if weight.requires_grad]
    print(f"{sum(weight.numel() for weight in weights):,} trained weights", file=sys.stderr)
    recipe = read_recipe(folder)
    device, rate = recipe["device"], recipe["optimizer"]["lr"]
    optimizer = torch.optim.AdamW(weights, lr=rate, weight_decay=0, fused=True)
    loader = batches(folder)
    ended = time.perf_counter()
    for step, batch in enumerate(loader, start=1):
        kept = batch.pop("logits_to_keep")
        inputs = {name: tensor.to(device, non_blocking=True) for name, tensor in batch.items()}
        with torch.autocast(device, torch.bfloat16):
            loss = model(**inputs, logits_to_keep=kept, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, max_norm=1)
        optimizer.step()
        model.zero_grad()
        memory = wait_for_peak(device)
        started, ended = ended, time.perf_counter()
        speed = inputs["input_ids"].numel() / (ended - started)
        print(f"step {step}/{len(loader)}", file=sys.stderr, flush=True)
        print(json.dumps({"tokens_per_s": speed, "peak_memory_bytes": memory}), flush=True)


if __name__ == "__main__":
    given = Path(sys.argv[1])
    if sys.argv[2] == "save":
        random_model(given).save_pretrained(given / "base")
        AutoProcessor.from_pretrained(given).save_pretrained(given / "base")
    else:
        train(with_peft(given, sys.argv[2] == "compiled"), given)
