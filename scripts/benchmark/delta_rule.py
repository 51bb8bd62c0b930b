"""Times flash-linear-attention's Gated DeltaNet between its projections, forward and backward.

The shape is that of `FTUNE_CASES=delta_net ops_test [speed]`: Qwen3.5-4B on 4 x 2,048 tokens, with
frozen weights. ftune's op always has the convolution, the gates and the norm.
"""

import time
from collections.abc import Callable
from typing import Any

import torch
from fla.modules.causal_conv1d import causal_conv1d
from fla.modules.norm.fused_norm_gate import rms_norm_gated
from fla.ops.gated_delta_rule import chunk_gated_delta_rule

ROWS, LENGTH, KEY_HEADS, VALUE_HEADS, SIZE, TAPS = 4, 2048, 16, 32, 128, 4
HEADS = (KEY_HEADS, KEY_HEADS, VALUE_HEADS)  # Of q, k and v.
REPEATS = 20


def draw(*shape: int) -> Any:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def milliseconds(forward: Callable[..., Any], inputs: list[Any]) -> float:
    gradient = draw(ROWS, LENGTH, VALUE_HEADS, SIZE)

    def repeat(count: int) -> float:
        started = time.perf_counter()
        for _ in range(count):
            torch.autograd.grad(forward(*inputs), inputs, gradient)
        torch.cuda.synchronize()
        return 1e3 * (time.perf_counter() - started) / count

    repeat(3)  # It compiles and tunes its kernels.
    return repeat(REPEATS)


def rule(q: Any, k: Any, v: Any, b: Any, a: Any) -> Any:
    decay = -torch.nn.functional.softplus(a.float())
    return chunk_gated_delta_rule(q, k, v, g=decay, beta=b.sigmoid(), use_qk_l2norm_in_kernel=True)[
        0
    ]


def main() -> None:
    filters = [draw(heads * SIZE, TAPS) for heads in HEADS]
    norm = draw(SIZE)

    def mixer(q: Any, k: Any, v: Any, b: Any, a: Any, z: Any) -> Any:
        q, k, v = (
            causal_conv1d(x.flatten(2), own, activation="silu")[0].view_as(x)
            for x, own in zip((q, k, v), filters, strict=True)
        )
        return rms_norm_gated(rule(q, k, v, b, a), z, norm, None)

    by_head = [(heads, SIZE) for heads in HEADS] + [(VALUE_HEADS,)] * 2 + [(VALUE_HEADS, SIZE)]
    inputs = [draw(ROWS, LENGTH, *shape).requires_grad_() for shape in by_head]
    print(f"{milliseconds(rule, inputs[:-1]):9.3f} ms  the delta rule alone", flush=True)
    print(f"{milliseconds(mixer, inputs):9.3f} ms  with the convolution and the norm")


if __name__ == "__main__":
    main()
