"""What is timed: published model shapes with random weights, on random tokens."""

from dataclasses import dataclass, replace

RATE = 1e-4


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
    rank: int | None = 16  # Of LoRA on every projection; None trains all weights.
    rows: int = 4
    length: int = 2048
    nf4: bool = False
    precision: str = "bf16"
    optimizer: str = "adamw"
    budget_gib: float | None = None  # Ballast then leaves only that much of the card free.
    warm_up: int = 3
    timed: int = 10

    @property
    def steps(self) -> int:
        return self.warm_up + self.timed

    @property
    def has_peer(self) -> bool:
        return not self.nf4 and self.budget_gib is None


LLAMA_1B = Shape("llama", 16, 2048, 8192, 64, 128_256, tie_word_embeddings=True)
QWEN3_4B = Shape("qwen3", 36, 2560, 9728, 128, 151_936, tie_word_embeddings=True)
LLAMA_8B = Shape("llama", 32, 4096, 14_336, 128, 128_256, tie_word_embeddings=False)

ONE_LONG_STEP = Workload(LLAMA_8B, rank=32, rows=1, nf4=True, warm_up=0, timed=1)

WORKLOADS = {
    "llama-1b-lora": Workload(LLAMA_1B),
    "qwen3-4b-lora": Workload(QWEN3_4B),
    "llama-8b-lora": Workload(LLAMA_8B),
    "llama-1b-lora-512": Workload(LLAMA_1B, rows=1, length=512),
    "llama-1b-full": Workload(LLAMA_1B, rank=None),
    "qwen3-4b-qlora": Workload(QWEN3_4B, nf4=True),
    "llama-8b-qlora": Workload(LLAMA_8B, nf4=True),
    # These three budgets leave tensors no more than Unsloth allocates.
    "qwen3-4b-qlora-tight": Workload(QWEN3_4B, nf4=True, budget_gib=5.25),
    "llama-8b-qlora-tight": Workload(LLAMA_8B, nf4=True, budget_gib=11.25),
    "llama-8b-qlora-32k": replace(ONE_LONG_STEP, rank=16, length=32_768, budget_gib=12.9),
    "llama-8b-qlora-48k": replace(ONE_LONG_STEP, length=48_000, budget_gib=14.5),
    "llama-8b-qlora-96k": replace(ONE_LONG_STEP, length=96_000, budget_gib=22),
    "llama-8b-lora-22gib": Workload(LLAMA_8B, budget_gib=22),
    "qwen3-4b-fp16-14gib": Workload(
        QWEN3_4B, rank=64, length=3000, precision="fp16", optimizer="adamw_8bit", budget_gib=14
    ),
}
