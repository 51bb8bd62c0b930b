"""pictures_unsloth.py FOLDER: as pictures_peer.py, with Unsloth's model and no recomputation."""

import os
import sys
from pathlib import Path
from typing import Any

os.environ.update(HF_HUB_OFFLINE="1", UNSLOTH_DISABLE_STATISTICS="1")

from unsloth import FastVisionModel  # isort: skip  # It patches the others as they load.

from transformers import AutoProcessor

from pictures_peer import random_model, read_recipe, train


def with_unsloth(folder: Path) -> Any:
    recipe, base = read_recipe(folder), folder / "base"
    random_model(folder).save_pretrained(base)
    AutoProcessor.from_pretrained(folder).save_pretrained(base)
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


if __name__ == "__main__":
    given = Path(sys.argv[1])
    train(with_unsloth(given), given)
