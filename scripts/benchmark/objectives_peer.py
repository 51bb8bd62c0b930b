"""objectives_peer.py RECIPE trl|liger: trains objectives.py's recipe with TRL, in bf16.

It recomputes nothing. With liger, the models have Liger's norms, RoPE and SwiGLU. The run adds a
line to peer.jsonl beside the recipe.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import DistillationConfig, DistillationTrainer, DPOConfig, DPOTrainer

PAIRS_AT_ONCE = 2  # 5,120 tokens, which fill the GPU and need no recomputation.

Recipe = dict[str, Any]
Loader = Callable[[str, Recipe], Any]  # Of the model in a folder.


class Meter(TrainerCallback):  # type: ignore[misc]
    def __init__(self) -> None:
        self.seconds: list[float] = []
        self._last = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        started, self._last = self._last, time.perf_counter()
        self.seconds.append(self._last - started)


class OnRows(DistillationTrainer):  # type: ignore[misc]
    """TRL's chunked loss on the rows' own tokens. GKDTrainer would hold all the logits."""

    def _prepare_inputs(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        ids = torch.tensor([row["ids"] for row in rows], device=self.accelerator.device)
        ones = torch.ones_like(ids)
        return {
            "prompt_ids": ids[:, :1],
            "prompt_mask": ones[:, :1],
            "completion_ids": ids[:, 1:],
            "completion_mask": ones[:, 1:],
        }


def build(folder: str, recipe: Recipe) -> Any:
    with torch.device(recipe["device"]):
        config = AutoConfig.from_pretrained(folder)
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def make_trainer(recipe: Recipe, load: Loader) -> Any:
    device, batch = recipe["device"], recipe["step_scheduler"]["global_batch_size"]
    rows = [json.loads(line) for line in Path(recipe["dataset"]["path"]).read_text().splitlines()]
    tokenizer = AutoTokenizer.from_pretrained(recipe["model"]["name"], pad_token="</s>")
    model = load(recipe["model"]["name"], recipe)
    settings = {
        "output_dir": recipe["output_dir"] + "-peer",
        "use_cpu": device == "cpu",
        "bf16": True,
        "gradient_checkpointing": False,
        "max_steps": len(rows) // batch,
        "logging_strategy": "no",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    if "distill" in recipe:
        return OnRows(
            model,
            load(recipe["distill"]["teacher"], recipe),
            DistillationConfig(
                per_device_train_batch_size=batch,
                gradient_accumulation_steps=1,
                beta=0.0,
                remove_unused_columns=False,
                **settings,
            ),
            train_dataset=Dataset.from_list([{"prompt": "", "ids": r["input_ids"]} for r in rows]),
            processing_class=tokenizer,
        )
    lora = LoraConfig(
        r=recipe["lora"]["rank"],
        lora_alpha=recipe["lora"]["alpha"],
        target_modules="all-linear",
        task_type="CAUSAL_LM",
    )
    return DPOTrainer(
        model,
        args=DPOConfig(
            per_device_train_batch_size=PAIRS_AT_ONCE,
            gradient_accumulation_steps=batch // PAIRS_AT_ONCE,
            max_length=None,
            **settings,
        ),
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        peft_config=None if isinstance(model, PeftModel) else lora,
    )


def train(name: str, file: Path, load: Loader = build) -> None:
    trainer, meter = make_trainer(json.loads(file.read_text()), load), Meter()
    trainer.add_callback(meter)
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
    trainer.train()
    peak = torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else 0
    with file.with_name("peer.jsonl").open("a") as output:
        line = {"name": name, "seconds": meter.seconds, "tensor_bytes": peak}
        print(json.dumps(line), file=output)


def train_with_liger(file: Path) -> None:
    from liger_kernel.transformers import apply_liger_kernel_to_qwen3

    apply_liger_kernel_to_qwen3(fused_linear_cross_entropy=False)
    train("TRL + Liger", file)


if __name__ == "__main__":
    if sys.argv[2] == "liger":
        train_with_liger(Path(sys.argv[1]))
    else:
        train("TRL", Path(sys.argv[1]))
