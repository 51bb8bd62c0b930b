"""peer.py WORKLOAD STEPS plain|compiled: trains with transformers and PEFT.

Like ftune, it logs "step N" as each step ends. Then it prints each step's metrics as JSON.
`compiled` adds torch.compile on every layer and Liger's fused output layer and loss.
"""

import json
import resource
import sys
import time
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora.layer import ParamWrapper
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations import moe

from workloads import RATE, WORKLOADS, Workload

Loss = Callable[[Any], Any]  # Of a step's ids.


def lora_for(model: Any, rank: int) -> LoraConfig:
    """On the same weights as ftune's: all but routers, the head, and Mamba's last projection."""
    linear = [name for name, part in model.named_modules() if isinstance(part, torch.nn.Linear)]
    unadapted = ("lm_head", "mixer.out_proj", "router.proj", "shared_expert_gate")
    stacked = [name for name, weight in model.named_parameters() if weight.dim() == 3]
    return LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        target_modules=[name for name in linear if not name.endswith(unadapted)],
        target_parameters=[name for name in stacked if ".experts." in name],
    )


def keep_mamba_kernels_whole() -> None:
    """torch.compile leaves mamba_ssm's scan alone. Its fused form would need causal_conv1d too."""
    family: Any = sys.modules.get("transformers.models.nemotron_h.modeling_nemotron_h")
    if family is None or find_spec("mamba_ssm") is None:
        return
    family.mamba2_chunk_scan = torch.compiler.disable(family.mamba2_chunk_scan)
    if find_spec("causal_conv1d") is None:
        family.mamba2_split_conv1d_scan_combined = lambda *_, **__: None


class PlainExperts:
    """A layer's experts with their adapters folded in, as an object whose class never changes."""

    def __init__(self, experts: Any) -> None:
        names = ["num_experts", "has_gate", "has_bias", "is_transposed", "act_fn", "alpha", "limit"]
        for weight in ("gate_up_proj", "up_proj", "down_proj"):
            names += [weight, f"{weight}_bias"]
        for name in names:
            setattr(self, name, getattr(experts, name, None))
        self.gate = type(experts)._apply_gate

    def _apply_gate(self, gate_up: Any) -> Any:
        return self.gate(self, gate_up)


def compile_experts_apart() -> None:
    """PEFT gives adapted experts a new class at each call, which would be compiled anew."""
    wrapper: Any = ParamWrapper
    wrapper.forward = torch.compiler.disable(wrapper.forward)
    forward: Any = torch.compile(moe.grouped_mm_experts_forward)
    moe.ALL_EXPERTS_FUNCTIONS["grouped_mm"] = lambda experts, *routed: forward(
        PlainExperts(experts), *routed
    )


def build(workload: Workload, compiled: bool) -> tuple[Any, Loss]:
    config = AutoConfig.for_model(**workload.shape.config(), use_cache=False)
    dtype = torch.float32 if workload.precision == "fp32" else torch.bfloat16
    with torch.device(workload.device):
        model: Any = AutoModelForCausalLM.from_config(config, dtype=dtype)
    keep_mamba_kernels_whole()
    if workload.rank:
        get_peft_model(model, lora_for(model, workload.rank))
    model.train()
    if not compiled:
        return model, lambda ids: model(input_ids=ids, labels=ids).loss

    from liger_kernel.transformers.model.loss_utils import LigerForCausalLMLoss

    compile_experts_apart()
    for layer in model.model.layers:
        layer.compile()

    def fused_loss(ids: Any) -> Any:
        hidden = model.model(input_ids=ids).last_hidden_state
        cap = getattr(config, "final_logit_softcapping", None)
        return LigerForCausalLMLoss(
            hidden, model.lm_head.weight, ids, config.hidden_size, final_logit_softcapping=cap
        )

    return model, fused_loss


def wait_for_peak(device: str) -> int:
    """As in ftune's metrics: on a GPU of tensors, and on the CPU of the process."""
    if device == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    torch.cuda.synchronize()
    return int(torch.cuda.max_memory_allocated())


def train(model: Any, loss_of: Loss, workload: Workload, steps: int) -> None:
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=RATE, weight_decay=0, fused=True)
    size = (steps, workload.rows, workload.length)
    batches = torch.randint(workload.shape.vocab_size, size, device=workload.device)
    for step, ids in enumerate(batches, start=1):
        started = time.perf_counter()
        with torch.autocast(workload.device, torch.bfloat16, enabled=workload.precision == "bf16"):
            loss = loss_of(ids)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, max_norm=1)
        optimizer.step()
        model.zero_grad()
        memory = wait_for_peak(workload.device)
        speed = ids.numel() / (time.perf_counter() - started)
        print(f"step {step}/{steps}", file=sys.stderr, flush=True)
        print(json.dumps({"tokens_per_s": speed, "peak_memory_bytes": memory}))


if __name__ == "__main__":
    name, step_count, kind = sys.argv[1:]
    train(*build(WORKLOADS[name], kind == "compiled"), WORKLOADS[name], int(step_count))
