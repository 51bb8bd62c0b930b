"""peer.py WORKLOAD STEPS plain|compiled: trains with transformers and PEFT, in bf16.

Like ftune, it logs "step N" as each step ends. Then it prints each step's metrics as JSON.
`compiled` adds torch.compile on every layer and Liger's fused output layer and loss.
"""

import json
import sys
import time
from dataclasses import asdict
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from workloads import RATE, WORKLOADS, Workload


def build(workload: Workload, compiled: bool) -> Any:
    config = AutoConfig.for_model(**asdict(workload.shape), use_cache=False)
    torch.set_default_device("cuda")
    model: Any = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    torch.set_default_device(None)
    decoder = model.model
    if compiled:
        from liger_kernel.transformers import _apply_liger_kernel_to_instance as apply_liger

        apply_liger(model, rms_norm=False, rope=False, swiglu=False)
    if workload.rank:
        lora = LoraConfig(
            r=workload.rank, lora_alpha=2 * workload.rank, target_modules="all-linear"
        )
        model = get_peft_model(model, lora)
    if compiled:
        for layer in decoder.layers:
            layer.compile()
    return model.train()


def train(model: Any, workload: Workload, steps: int) -> None:
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=RATE, weight_decay=0, fused=True)
    size = (steps, workload.rows, workload.length)
    batches = torch.randint(workload.shape.vocab_size, size, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    for step, ids in enumerate(batches, start=1):
        started = time.perf_counter()
        with torch.autocast("cuda", torch.bfloat16):
            output = model(input_ids=ids, labels=ids)
        output.loss.backward()
        del output
        torch.nn.utils.clip_grad_norm_(weights, max_norm=1)
        optimizer.step()
        model.zero_grad()
        torch.cuda.synchronize()
        speed = ids.numel() / (time.perf_counter() - started)
        memory = torch.cuda.max_memory_allocated()
        print(f"step {step}/{steps}", file=sys.stderr, flush=True)
        print(json.dumps({"tokens_per_s": speed, "peak_memory_bytes": memory}))


if __name__ == "__main__":
    name, step_count, kind = sys.argv[1:]
    train(build(WORKLOADS[name], kind == "compiled"), WORKLOADS[name], int(step_count))
