"""The speed of a LoRA step that did nothing but the frozen weights' products and cuDNN's attention.

python scripts/benchmark/upper_bound.py llama-1b-lora qwen3-4b-lora llama-8b-lora
"""

import argparse
import statistics
import time

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from workloads import WORKLOADS, Workload


def noise(*shape: int, deviation: float = 1) -> torch.Tensor:
    return deviation * torch.randn(shape, device="cuda", dtype=torch.bfloat16)


class Products:
    """Of one frozen matrix: the output, and the input's gradient."""

    def __init__(self, tokens: int, inputs: int, outputs: int) -> None:
        self.weight = noise(outputs, inputs, deviation=0.02)
        self.input, self.gradient = noise(tokens, inputs), noise(tokens, outputs)

    def run(self) -> None:
        torch.mm(self.input, self.weight.T)
        torch.mm(self.gradient, self.weight)


class Attention:
    def __init__(self, workload: Workload) -> None:
        shape = workload.shape

        def heads(count: int) -> torch.Tensor:
            return noise(workload.rows, workload.length, count, shape.head_dim).transpose(1, 2)

        counts = shape.num_attention_heads, shape.num_key_value_heads, shape.num_key_value_heads
        self.inputs = [heads(count).requires_grad_() for count in counts]
        self.gradient = heads(shape.num_attention_heads)

    def run(self) -> None:
        query, key, value = self.inputs
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            output = scaled_dot_product_attention(
                query, key, value, is_causal=True, enable_gqa=True
            )
        torch.autograd.grad(output, self.inputs, self.gradient)


def tokens_per_s(workload: Workload) -> float:
    """Whole steps run one after another, so that the card's clock falls as it does in training."""
    shape, tokens = workload.shape, workload.rows * workload.length
    width, inner = shape.hidden_size, shape.intermediate_size
    queries = shape.num_attention_heads * shape.head_dim
    keys = shape.num_key_value_heads * shape.head_dim
    sizes = [(width, queries + 2 * keys), (queries, width), (width, 2 * inner), (inner, width)]
    layer: list[Attention | Products] = [Attention(workload)]
    layer += [Products(tokens, *size) for size in sizes]
    step = [*layer * shape.num_hidden_layers, Products(tokens, width, shape.vocab_size)]

    seconds = []
    for _ in range(workload.steps):
        torch.cuda.synchronize()
        started = time.perf_counter()
        for part in step:
            part.run()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    return tokens / statistics.median(seconds[workload.warm_up :])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    dense = [name for name, workload in WORKLOADS.items() if not workload.shape.more]
    parser.add_argument("workloads", nargs="+", choices=dense, metavar="workload")
    for name in parser.parse_args().workloads:
        print(f"{name:22}{tokens_per_s(WORKLOADS[name]):9,.0f} tokens/s", flush=True)


if __name__ == "__main__":
    main()
