"""What is timed: published model shapes with random weights, on random tokens."""

from dataclasses import dataclass

LORA_RANK = 16
RATE = 1e-4
WARM_UP_STEPS = 3


@dataclass(frozen=True)
class Shape:
    """Named as in config.json."""

    model_type: str
    num_hidden_layers: int
    hidden_size: int
    intermediate_size: int
    head_dim: int
    vocab_size: int
    tie_word_embeddings: bool
    num_attention_heads: int = 32
    num_key_value_heads: int = 8


@dataclass(frozen=True)
class Workload:
    """A step is `rows` examples of `length` tokens, all of them targets."""

    shape: Shape
    lora: bool = True
    rows: int = 4
    length: int = 2048


@dataclass(frozen=True)
class Result:
    tokens_per_s: float  # The median over the steps after the warm-up.
    peak_bytes: int  # Allocated for tensors.
    first_step_s: float  # From the start of the process to the end of step 1.


LLAMA_1B = Shape("llama", 16, 2048, 8192, 64, 128_256, tie_word_embeddings=True)
QWEN3_4B = Shape("qwen3", 36, 2560, 9728, 128, 151_936, tie_word_embeddings=True)
LLAMA_8B = Shape("llama", 32, 4096, 14_336, 128, 128_256, tie_word_embeddings=False)

WORKLOADS = {
    "llama-1b-lora": Workload(LLAMA_1B),
    "qwen3-4b-lora": Workload(QWEN3_4B),
    "llama-8b-lora": Workload(LLAMA_8B),
    "llama-1b-lora-short": Workload(LLAMA_1B, rows=1, length=512),
    "llama-1b-full": Workload(LLAMA_1B, lora=False),
}
