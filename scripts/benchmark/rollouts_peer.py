"""rollouts_peer.py JOBS RESULT: times vLLM on workloads of one model, with a random LoRA adapter.

JOBS is JSON from rollouts.py. The file RESULT gets a list of their completion tokens a second.
"""

import json
import os
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from workloads import USUAL_TARGETS

# In this process and offline. Its own sampler needs no compiler, as FlashInfer's would.
SETTINGS = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
}


def save_model(folder: Path, job: dict[str, Any]) -> bool:
    """Writes a config and an adapter. Returns whether the model has a vision tower."""
    config: Any = AutoConfig.for_model(**job["config"], dtype="bfloat16")
    wrapped = config.model_type.endswith("_text")  # vLLM knows these only as they are published.
    if wrapped:
        family = config.model_type.removesuffix("_text")
        config = AutoConfig.for_model(
            family,
            text_config=config.to_dict(),
            tie_word_embeddings=config.tie_word_embeddings,
            dtype="bfloat16",
        )
    loader: Any = AutoModelForImageTextToText if wrapped else AutoModelForCausalLM
    lora = LoraConfig(r=job["rank"], lora_alpha=2 * job["rank"], target_modules=list(USUAL_TARGETS))
    with torch.device("meta"):
        model = loader.from_config(config)
        config.architectures = [type(model).__name__]
        adapted = get_peft_model(model, lora)
    config.save_pretrained(folder / "base")
    lora.save_pretrained(str(folder / "adapter"))
    weights = {
        name.replace(".default", ""): torch.randn(weight.shape).mul(0.01).bfloat16()
        for name, weight in adapted.named_parameters()
        if ".lora_" in name
    }
    save_file(weights, folder / "adapter/adapter_model.safetensors")
    return bool(wrapped)


def time_jobs(folder: Path, jobs: list[dict[str, Any]]) -> list[float]:
    os.environ.update(SETTINGS)
    from vllm import LLM, SamplingParams
    from vllm.lora.request import LoRARequest

    wrapped = save_model(folder, jobs[0])
    engine = LLM(
        str(folder / "base"),
        load_format="dummy",
        skip_tokenizer_init=True,
        enable_lora=True,
        max_lora_rank=jobs[0]["rank"],
        max_model_len=4096,
        max_num_seqs=256,
        gpu_memory_utilization=0.6,
        compilation_config={"cudagraph_capture_sizes": [8, 16, 32, 64, 128, 256]},
        **({"language_model_only": True, "gdn_prefill_backend": "triton"} if wrapped else {}),
    )
    adapter = LoRARequest("adapter", 1, str(folder / "adapter"))

    def speed(job: dict[str, Any], length: int) -> float:
        ids = range(100, 100_000)
        prompts = [
            {"prompt_token_ids": random.choices(ids, k=job["prompt_length"])}
            for _ in range(job["prompts"])
        ]
        sampling = SamplingParams(
            n=job["group"], max_tokens=length, ignore_eos=True, logprobs=0, detokenize=False
        )
        started = time.perf_counter()
        groups = engine.generate(prompts, sampling, lora_request=adapter, use_tqdm=False)
        seconds = time.perf_counter() - started
        return sum(len(one.token_ids) for group in groups for one in group.outputs) / seconds

    speeds = []
    for job in jobs:
        speed(job, 16)  # To warm up.
        speeds.append(speed(job, job["length"]))
    return speeds


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        Path(sys.argv[2]).write_text(json.dumps(time_jobs(Path(scratch), json.loads(sys.argv[1]))))
