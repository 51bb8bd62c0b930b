"""pictures_unsloth.py FOLDER: trains as pictures_peer.py does, with SFTTrainer on Unsloth.

Against Unsloth's defaults, it has eight worker processes, recomputes nothing, leaves the vision
tower frozen, and doesn't shrink the pictures.
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from unsloth_peer import InOrder, Meter, settings  # isort: skip  # Unsloth patches TRL as that loads.

import torch
from transformers import AutoProcessor
from trl import SFTConfig
from unsloth import FastVisionModel
from unsloth.trainer import UnslothVisionDataCollator

from pictures_peer import read_recipe


def with_unsloth(folder: Path) -> Any:
    recipe, base = read_recipe(folder), folder / "base"
    # In a process of its own, so that Unsloth finds transformers as a user's script leaves it.
    peer = Path(__file__).with_name("pictures_peer.py")
    subprocess.run([sys.executable, peer, folder, "save"], check=True)
    model, _ = FastVisionModel.from_pretrained(
        str(base),
        max_seq_length=recipe["model"]["max_seq_length"],
        load_in_4bit=False,
        use_gradient_checkpointing=False,
    )
    return FastVisionModel.get_peft_model(
        model,
        r=recipe["lora"]["rank"],
        lora_alpha=2 * recipe["lora"]["rank"],
        target_modules=recipe["lora"]["targets"],
        finetune_vision_layers=False,
        use_gradient_checkpointing=False,
    )


def train(model: Any, folder: Path) -> None:
    recipe, processor = read_recipe(folder), AutoProcessor.from_pretrained(folder)
    rows = []
    for line in (folder / "train.jsonl").read_text().splitlines():
        asked, answered = json.loads(line)["messages"]
        pictures = [asked["content"][0].pop("path")]
        rows.append({"images": pictures, "prompt": [asked], "completion": [answered]})
    arguments = SFTConfig(
        **settings(recipe, folder),
        gradient_checkpointing=False,
        dataloader_num_workers=8,
        remove_unused_columns=False,
        dataset_kwargs={"skip_prepare_dataset": True},
    )
    each = arguments.per_device_train_batch_size
    meter = Meter([each * recipe["model"]["max_seq_length"]] * (len(rows) // each))
    torch.cuda.reset_peak_memory_stats()
    InOrder(
        model,
        args=arguments,
        train_dataset=rows,
        processing_class=processor,
        data_collator=UnslothVisionDataCollator(model, processor, resize="max"),
        callbacks=[meter],
    ).train()


if __name__ == "__main__":
    given = Path(sys.argv[1])
    train(with_unsloth(given), given)
