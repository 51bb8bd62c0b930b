"""objectives_unsloth.py RECIPE: trains as objectives_peer.py does, on Unsloth's models."""

import sys
from pathlib import Path
from typing import Any

from unsloth_peer import save_random_base  # isort: skip  # Unsloth patches TRL as that loads.

import torch
from unsloth import FastLanguageModel, FastModel

from objectives_peer import OnRows, Recipe, train


def load(folder: str, recipe: Recipe) -> Any:
    base = str(save_random_base(Path(folder)))
    settings = {"load_in_4bit": False, "fix_tokenizer": False, "use_gradient_checkpointing": False}
    if "lora" not in recipe:
        is_student = folder == recipe["model"]["name"]
        return FastModel.from_pretrained(base, full_finetuning=is_student, **settings)[0]
    return FastLanguageModel.get_peft_model(
        FastLanguageModel.from_pretrained(base, **settings)[0],
        r=recipe["lora"]["rank"],
        lora_alpha=recipe["lora"]["alpha"],
        use_gradient_checkpointing=False,
    )


if __name__ == "__main__":
    # Unsloth keeps a student's norms in fp32, and TRL calls its layers outside the usual autocast.
    in_bf16 = torch.autocast("cuda", torch.bfloat16)
    OnRows._get_last_hidden_state = in_bf16(OnRows._get_last_hidden_state)
    train("Unsloth", Path(sys.argv[1]), load)
