"""grpo_peer.py FOLDER cuda|cpu: trains the recipe that grpo.py left in FOLDER with TRL, in bf16.

Completions come from transformers' `generate`. FOLDER/peer gets the final adapter, and each step's
metrics under ftune's names.
"""

import json
import runpy
import sys
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

MICRO_BATCH = 4  # Few enough completions to need no recomputation, which would slow TRL down.


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


class Recorder:
    """A logits processor that notes the log-probability of each token that is drawn.

    It also keeps the stop token, which TRL can't do without, from being drawn.
    """

    def __init__(self, stop_id: int) -> None:
        self._stop_id = stop_id
        self._latest: Any = None
        self._drawn: list[Any] = []

    def __call__(self, ids: Any, logits: Any) -> Any:
        if self._latest is not None:
            self._drawn.append(self._latest.gather(1, ids[:, -1:]))
        self._latest = logits.float().log_softmax(1)
        logits[:, self._stop_id] = -torch.inf
        return logits

    def log_probabilities(self, ids: Any) -> Any:
        """[sequences, completion], given what `generate` returned."""
        return torch.cat([*self._drawn, self._latest.gather(1, ids[:, -1:])], 1)


def mean_gap(model: Any, ids: Any, sampled: Any) -> float:
    """From the log-probabilities of a full pass. Like `sampled`, they are taken in fp32."""
    length = sampled.size(1)
    total = 0.0
    for rows, cached in zip(ids.split(MICRO_BATCH), sampled.split(MICRO_BATCH), strict=True):
        with torch.no_grad():
            logits = model(rows[:, :-1], use_cache=False, logits_to_keep=length).logits
        full = logits.float().log_softmax(2).gather(2, rows[:, -length:, None]).squeeze(2)
        total += (full - cached).abs().sum().item()
    return total / int(sampled.numel())


class Meter(TrainerCallback):  # type: ignore[misc]
    """Times each step, and measures its gap off the clock."""

    def __init__(self, model: Any, stop_id: int) -> None:
        self.steps: list[dict[str, Any]] = []
        self._base, self._stop_id = model.get_base_model(), stop_id
        self._generate, model.generate = model.generate, self.generate
        self._started = 0.0

    def generate(self, **inputs: Any) -> Any:
        recorder = Recorder(self._stop_id)
        ids = self._generate(**inputs, logits_processor=[recorder])
        paused = now()
        sampled = recorder.log_probabilities(ids)
        self.steps[-1] |= {"tokens": ids.numel(), "logprob_gap": mean_gap(self._base, ids, sampled)}
        self._started += now() - paused
        return ids

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.steps.append({"step": len(self.steps) + 1})
        self._started = now()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        step = self.steps[-1]
        step["tokens_per_s"] = step["tokens"] / (now() - self._started)
        step["peak_memory_bytes"] = torch.cuda.max_memory_allocated()

    def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        if "reward" in logs:
            self.steps[-1] |= {
                "completion_length": logs["completions/mean_length"],
                "flat_group_share": logs["frac_reward_zero_std"],
                "skipped": not 0 < logs["grad_norm"] < torch.inf,
            }


def build(folder: Path, lora: dict[str, int], device: str) -> Any:
    """Its weights have the standard deviation of ftune's random ones, 0.02."""
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(
            AutoConfig.from_pretrained(folder), dtype=torch.bfloat16
        )
    settings = LoraConfig(
        r=lora["rank"], lora_alpha=lora["alpha"], target_modules="all-linear", task_type="CAUSAL_LM"
    )
    return get_peft_model(model, settings)


def train(folder: Path, device: str) -> None:
    recipe = json.loads((folder / "recipe.yaml").read_text())
    steps, output = recipe["step_scheduler"], folder / "peer"
    config = GRPOConfig(
        output_dir=output,
        use_cpu=device == "cpu",
        bf16=True,
        gradient_checkpointing=False,
        per_device_train_batch_size=MICRO_BATCH,
        gradient_accumulation_steps=steps["global_batch_size"] // MICRO_BATCH,
        max_steps=steps["max_steps"],
        learning_rate=recipe["optimizer"]["lr"],
        lr_scheduler_type=recipe["lr_scheduler"]["type"],
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **recipe["grpo"],
    )
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"), eos_token="</s>", pad_token="</s>"
    )
    lines = (folder / "train.jsonl").read_text().splitlines()
    rows = Dataset.from_list([{"prompt": json.loads(line)["question"]} for line in lines])
    reward = runpy.run_path(str(folder / "rewards.py"))["noise"]

    model = build(folder, recipe["lora"], device)
    meter = Meter(model, tokenizer.eos_token_id)
    GRPOTrainer(model, reward, config, rows, processing_class=tokenizer, callbacks=[meter]).train()
    model.save_pretrained(output / "final")
    (output / "metrics.jsonl").write_text("".join(json.dumps(step) + "\n" for step in meter.steps))


if __name__ == "__main__":
    train(Path(sys.argv[1]), sys.argv[2])
