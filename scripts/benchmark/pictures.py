"""Times LoRA on pictures at Qwen3.5-4B's shape, in ftune and in PEFT, with decoding included.

An example has one JPEG of 896 x 896 and 256 tokens of text. The weights are random.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from peft import LoraConfig, get_peft_model
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from workloads import QWEN3_5_4B, RATE, USUAL_TARGETS

ROWS, SIDE, TEXT, RANK = 8, 896, 256, 16
WARM_UP, TIMED = 3, 10
PICTURE = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
TOWER = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16}
TEMPLATE = (
    "{% for message in messages %}{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}{% if part.type == 'image' %}"
    + "".join(PICTURE)
    + "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<|end|>{% endfor %}"
)
# A token for each letter. The marks around the picture and the two ends of turns make up the rest.
QUESTION, REPLY = "q" * (TEXT // 2 - 3), "r" * (TEXT // 2 - 1)


def write_model(folder: Path) -> None:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    letters = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    letters.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    letters.decoder = decoders.ByteLevel()
    letters.add_special_tokens([*PICTURE, "<|end|>"])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=letters, eos_token="<|end|>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    transformers.AutoConfig.for_model(
        "qwen3_5",
        text_config=QWEN3_5_4B.config(),
        vision_config=TOWER | {"out_hidden_size": QWEN3_5_4B.hidden_size},
        image_token_id=letters.token_to_id(PICTURE[1]),
        tie_word_embeddings=True,
    ).save_pretrained(folder)
    transformers.Qwen2VLImageProcessorPil(
        patch_size=16, size={"shortest_edge": SIDE**2, "longest_edge": SIDE**2}
    ).save_pretrained(folder)


def write_rows(folder: Path) -> list[Path]:
    draw = np.random.default_rng(0)
    paths = [folder / f"{number}.jpg" for number in range(ROWS * (WARM_UP + TIMED))]
    for path in paths:
        coarse = Image.fromarray(draw.integers(0, 256, (SIDE // 8, SIDE // 8, 3), np.uint8))
        coarse.resize((SIDE, SIDE)).save(path, quality=90)
    rows = [{"images": [path.name], "prompt": QUESTION, "completion": REPLY} for path in paths]
    (folder / "train.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return paths


def time_ftune(ftune: Path, folder: Path) -> tuple[float, int]:
    """Examples a second, and the most bytes in tensors."""
    recipe = {
        "output_dir": str(folder / "run"),
        "device": "cuda",
        "model": {"name": str(folder), "random_weights": True, "precision": "bf16"},
        "lora": {"rank": RANK, "targets": USUAL_TARGETS},
        "dataset": {"path": str(folder / "train.jsonl")},
        "step_scheduler": {"global_batch_size": ROWS},
        "optimizer": {"lr": RATE},
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    subprocess.run([ftune, "sft", folder / "recipe.yaml"], check=True)
    lines = (folder / "run/metrics.jsonl").read_text().splitlines()
    steps = [json.loads(line) for line in lines if '"tokens_per_s"' in line][WARM_UP:]
    speed = statistics.median(step["tokens_per_s"] for step in steps)
    return speed / ((SIDE // 32) ** 2 + TEXT), steps[-1]["peak_memory_bytes"]


def time_peer(folder: Path, paths: list[Path], checkpointing: bool) -> tuple[float, int]:
    config = transformers.AutoConfig.from_pretrained(folder)
    processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
    picture = PICTURE[0] + PICTURE[1] * (SIDE // 32) ** 2 + PICTURE[2]
    text = f"{picture}{QUESTION}<|end|>{REPLY}<|end|>"
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    ids = torch.tensor([tokenizer.encode(text).ids] * ROWS)
    labels = ids.clone()
    labels[:, : -len(REPLY) - 1] = -100
    kept = len(REPLY) + 2  # Only these rows' logits are needed.

    def collate(some: list[Path]) -> dict[str, Any]:
        pixels = processor([Image.open(path) for path in some], return_tensors="pt")
        kinds = (ids == config.image_token_id).long()
        return dict(pixels, input_ids=ids, labels=labels[:, -kept:], mm_token_type_ids=kinds)

    with torch.device("cuda"):
        base = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    if checkpointing:
        base.gradient_checkpointing_enable()
    model = get_peft_model(base, LoraConfig(r=RANK, target_modules=list(USUAL_TARGETS))).train()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=RATE, fused=True)
    ends = []
    for batch in torch.utils.data.DataLoader(
        paths, ROWS, collate_fn=collate, num_workers=8, pin_memory=True
    ):
        inputs = {name: tensor.cuda(non_blocking=True) for name, tensor in batch.items()}
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(**inputs, logits_to_keep=kept, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        ends.append(time.perf_counter())
    return ROWS / float(np.median(np.diff(ends[WARM_UP - 1 :]))), torch.cuda.max_memory_allocated()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ftune", type=Path, required=True, help="the program to time")
    parser.add_argument("--checkpointing", action="store_true", help="the peer recomputes layers")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_model(folder)
        paths = write_rows(folder)
        ours = time_ftune(options.ftune, folder)
        theirs = time_peer(folder, paths, options.checkpointing)
    for trainer, (speed, memory) in {"ftune": ours, "peft": theirs}.items():
        print(f"{trainer:6}{speed:8.2f} examples/s{memory / 2**30:8.2f} GiB")
    print(f"{'ratio':6}{ours[0] / theirs[0]:8.2f}x{ours[1] / theirs[1]:18.2f}x")


if __name__ == "__main__":
    main()
