"""unsloth_peer.py FOLDER: trains the recipe that compare.py left there with SFTTrainer on Unsloth.

It logs and prints as peer.py does. Unsloth keeps its defaults, but recomputes only where the recipe
has a memory budget, and packs only rows that differ in length.
"""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

os.environ.update(HF_HUB_OFFLINE="1", UNSLOTH_DISABLE_STATISTICS="1")

from unsloth import FastLanguageModel  # isort: skip  # It patches the others as they load.

import torch
from datasets import Dataset
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, TrainerCallback
from trl import SFTConfig, SFTTrainer


def save_random_base(folder: Path) -> Path:
    """Unsloth loads a model and a tokenizer from files, although the rows are tokens already."""
    base = folder / "base"
    with torch.device("cuda"):
        config = AutoConfig.from_pretrained(folder, max_position_embeddings=2**17)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(base)
    special = {f"{name}_token": f"<{name}>" for name in ("pad", "bos", "eos", "unk")}
    vocabulary = WordLevel({token: i for i, token in enumerate(special.values())}, "<unk>")
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(vocabulary), **special).save_pretrained(base)
    return base


class Meter(TrainerCallback):  # type: ignore[misc]
    """Times whole steps, and counts the tokens of their rows, without any padding."""

    def __init__(self, tokens_by_step: list[int]) -> None:
        self._tokens_by_step = tokens_by_step
        self._last = time.perf_counter()

    def on_step_end(self, _arguments: Any, state: Any, _control: Any, **_: Any) -> None:
        torch.cuda.synchronize()
        started, self._last = self._last, time.perf_counter()
        speed = self._tokens_by_step[state.global_step - 1] / (self._last - started)
        memory = torch.cuda.max_memory_allocated()
        print(f"step {state.global_step}/{state.max_steps}", file=sys.stderr, flush=True)
        print(json.dumps({"tokens_per_s": speed, "peak_memory_bytes": memory}))


class InOrder(SFTTrainer):  # type: ignore[misc]
    def _get_train_sampler(self, *_: Any) -> Any:
        return torch.utils.data.SequentialSampler(self.train_dataset)


def settings(recipe: dict[str, Any], folder: Path) -> dict[str, Any]:
    """For SFTConfig."""
    return {
        "output_dir": str(folder / "unsloth"),
        "per_device_train_batch_size": recipe["step_scheduler"]["global_batch_size"],
        "gradient_accumulation_steps": 1,
        "num_train_epochs": 1,
        "learning_rate": recipe["optimizer"]["lr"],
        "optim": "adamw_torch_fused",
        "max_length": recipe["model"]["max_seq_length"],
        "bf16": True,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "logging_strategy": "no",
    }


def train(folder: Path) -> None:
    recipe = json.loads((folder / "recipe.yaml").read_text())
    rows = [json.loads(line) for line in (folder / "train.jsonl").read_text().splitlines()]
    lengths = [len(row["input_ids"]) for row in rows]
    each = recipe["step_scheduler"]["global_batch_size"]
    length, rank = recipe["model"]["max_seq_length"], recipe["lora"]["rank"]
    recomputes = "unsloth" if recipe["memory"]["budget"] != "auto" else False
    model, tokenizer = FastLanguageModel.from_pretrained(
        str(save_random_base(folder)),
        max_seq_length=length,
        load_in_4bit=recipe["model"]["quantization"] == "nf4",
        fix_tokenizer=False,
        use_gradient_checkpointing=recomputes,
    )
    model = FastLanguageModel.get_peft_model(
        model, r=rank, lora_alpha=2 * rank, use_gradient_checkpointing=recomputes
    )
    arguments = SFTConfig(
        **settings(recipe, folder),
        gradient_checkpointing=bool(recomputes),
        padding_free=False if len(set(lengths)) == 1 else None,
    )
    meter = Meter([sum(lengths[first : first + each]) for first in range(0, len(rows), each)])
    dataset = Dataset.from_list([{"labels": row["input_ids"]} | row for row in rows])
    torch.cuda.reset_peak_memory_stats()
    InOrder(
        model, args=arguments, train_dataset=dataset, processing_class=tokenizer, callbacks=[meter]
    ).train()


if __name__ == "__main__":
    train(Path(sys.argv[1]))
