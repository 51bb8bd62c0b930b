"""What is timed: published model shapes with random weights, on random tokens."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

RATE = 1e-4
# What Unsloth adapts unless it is told otherwise.
USUAL_TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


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
    more: dict[str, Any] = field(default_factory=dict)  # The keys of one family.

    def config(self) -> dict[str, Any]:
        keys = asdict(self)
        more: dict[str, Any] = keys.pop("more")
        return keys | more


@dataclass(frozen=True)
class Workload:
    """A step is `rows` examples of `length` tokens, all of them targets; or rows of GSM8K."""

    shape: Shape
    rank: int | None = 16  # Of LoRA on every projection; None trains all weights.
    targets: tuple[str, ...] = ()  # If not all projections. The peer takes them only with pictures.
    dropout: float = 0  # Of the adapters. Neither peer takes any.
    rows: int = 4
    length: int = 2048
    quantization: str = "none"
    precision: str = "bf16"
    optimizer: str = "adamw"
    budget_gib: float | None = None  # Ballast then leaves only that much of the card free.
    gsm8k: bool = False
    picture_side: int = 0  # Of one picture in each example, whose tokens `length` counts.
    finishes: bool = True  # Or else it is stopped before its last save, which would take minutes.
    device: str = "cuda"
    warm_up: int = 3
    timed: int = 10
    saves: bool = False  # After the warm-up, so that the timed steps run beside the save.

    @property
    def steps(self) -> int:
        return self.warm_up + self.timed

    @property
    def has_peer(self) -> bool:
        """The peer is always in 16 bits, also beside FP8."""
        unlike = self.budget_gib or self.gsm8k or self.targets or self.saves or self.dropout
        return self.picture_side > 0 or not (self.quantization == "nf4" or unlike)

    @property
    def suits_unsloth(self) -> bool:
        """It is timed with LoRA and AdamW in bf16, on dense or four-bit weights."""
        usual = (self.precision, self.optimizer, self.dropout) == ("bf16", "adamw", 0)
        return self.rank is not None and usual


LLAMA_1B = Shape("llama", 16, 2048, 8192, 64, 128_256, tie_word_embeddings=True)
QWEN3_4B = Shape("qwen3", 36, 2560, 9728, 128, 151_936, tie_word_embeddings=True)
LLAMA_8B = Shape("llama", 32, 4096, 14_336, 128, 128_256, tie_word_embeddings=False)
QWEN3_32B = Shape("qwen3", 64, 5120, 25_600, 128, 151_936, False, 64, 8)
LLAMA_70B = Shape("llama", 80, 8192, 28_672, 128, 128_256, False, 64, 8)
SMOLLM2_135M = Shape("llama", 30, 576, 1536, 64, 49_152, True, 9, 3)
GEMMA3_1B = Shape(
    "gemma3_text", 26, 1152, 6912, 256, 262_144, True, 4, 1,
    more={"sliding_window": 512, "query_pre_attn_scalar": 256},
)  # fmt: skip
MINISTRAL3_3B = Shape(
    "ministral3", 26, 3072, 9216, 128, 131_072, True, more={"sliding_window": None}
)


def qwen3_30b(layers: int = 48) -> Shape:
    experts = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    more = experts | {"norm_topk_prob": True}
    return Shape("qwen3_moe", layers, 2048, 6144, 128, 151_936, False, 32, 4, more)


def nemotron3_nano(layers: int = 52) -> Shape:
    more = {
        "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"[:layers],
        "mamba_num_heads": 64,
        "mamba_head_dim": 64,
        "n_routed_experts": 128,
        "num_experts_per_tok": 6,
        "routed_scaling_factor": 2.5,
        "moe_intermediate_size": 1856,
        "moe_shared_expert_intermediate_size": 3712,
    }
    return Shape("nemotron_h", layers, 2688, 1856, 128, 131_072, False, 32, 2, more)


QWEN3_5_4B = Shape("qwen3_5_text", 32, 2560, 9216, 256, 248_320, True, 16, 4)
QWEN3_5_9B = Shape("qwen3_5_text", 32, 4096, 12_288, 256, 248_320, False, 16, 4)
GEMMA3_4B = Shape(
    "gemma3_text", 34, 2560, 10_240, 256, 262_208, True, 8, 4, more={"sliding_window": 1024}
)
GEMMA4_E4B = Shape(
    "gemma4_text", 42, 2560, 10_240, 256, 262_144, True, 8, 2,
    more={"num_kv_shared_layers": 18, "final_logit_softcapping": 30.0},
)  # fmt: skip


def gpt_oss_20b(layers: int = 24, **more: Any) -> Shape:
    keys = {"num_local_experts": 32} | more
    return Shape("gpt_oss", layers, 2880, 2880, 64, 201_088, False, 64, 8, keys)


def qwen3_5_35b(layers: int = 40) -> Shape:
    return Shape("qwen3_5_moe_text", layers, 2048, 512, 256, 248_320, False, 16, 2)


IN_22_GIB = Workload(
    qwen3_30b(),
    rank=8,
    quantization="nf4",
    optimizer="adamw_8bit",
    budget_gib=22,
    warm_up=1,
    timed=2,
)
# The warm-up leaves time for the loss scale to fall as far as planted.py's models need.
ON_A_T4 = Workload(
    GEMMA4_E4B, rows=1, quantization="nf4", precision="fp16", budget_gib=14, warm_up=24, timed=4
)
LARGE = Workload(LLAMA_70B, quantization="nf4", warm_up=1, timed=2)
ONE_LONG_STEP = Workload(LLAMA_8B, rank=32, rows=1, quantization="nf4", warm_up=0, timed=1)

WORKLOADS = {
    "llama-1b-lora": Workload(LLAMA_1B),
    "qwen3-4b-lora": Workload(QWEN3_4B),
    "llama-8b-lora": Workload(LLAMA_8B),
    "qwen3-4b-lora-dropout": Workload(QWEN3_4B, dropout=0.05),
    "qwen3-4b-lora-rank32": Workload(QWEN3_4B, rank=32),
    "qwen3-4b-lora-rank64": Workload(QWEN3_4B, rank=64),
    "qwen3-4b-lora-rank128": Workload(QWEN3_4B, rank=128),
    "qwen3-4b-lora-fp8": Workload(QWEN3_4B, quantization="fp8"),
    "llama-8b-lora-fp8": Workload(LLAMA_8B, quantization="fp8"),
    "llama-1b-lora-512": Workload(LLAMA_1B, rows=1, length=512, timed=30),
    "llama-1b-lora-gsm8k": Workload(
        LLAMA_1B, rows=16, length=1024, gsm8k=True, warm_up=10, timed=30
    ),
    "llama-1b-full": Workload(LLAMA_1B, rank=None),
    "llama-8b-full": Workload(
        LLAMA_8B, rank=None, optimizer="adamw_8bit", budget_gib=79, finishes=False, timed=5
    ),
    "qwen3-4b-full-22gib": Workload(
        QWEN3_4B, rank=None, budget_gib=22, finishes=False, warm_up=1, timed=3
    ),
    "llama-1b-full-save": Workload(LLAMA_1B, rank=None, finishes=False, warm_up=100, saves=True),
    "llama-8b-lora-save": Workload(LLAMA_8B, warm_up=12, saves=True),
    "qwen3-4b-qlora": Workload(QWEN3_4B, quantization="nf4"),
    "llama-8b-qlora": Workload(LLAMA_8B, quantization="nf4"),
    # These budgets leave tensors no more than Unsloth allocates.
    "qwen3-4b-qlora-tight": Workload(QWEN3_4B, quantization="nf4", budget_gib=5.25),
    "llama-8b-qlora-tight": Workload(LLAMA_8B, quantization="nf4", budget_gib=11.25),
    "llama-8b-qlora-9gib": Workload(LLAMA_8B, quantization="nf4", budget_gib=8.9),
    "llama-8b-qlora-32k": replace(
        ONE_LONG_STEP, rank=16, length=32_768, budget_gib=12.9, warm_up=1, timed=2
    ),
    "llama-8b-qlora-48k": replace(ONE_LONG_STEP, length=48_000, budget_gib=14.5),
    "llama-8b-qlora-96k": replace(ONE_LONG_STEP, length=96_000, budget_gib=22),
    "llama-8b-qlora-160k": replace(ONE_LONG_STEP, length=160_000, budget_gib=22),
    # Each pair is all of an H100, and a card that holds only part of the weights.
    "llama-70b-qlora": replace(LARGE, budget_gib=78),
    "llama-70b-qlora-22gib": replace(LARGE, budget_gib=22),
    "qwen3-32b-qlora": replace(LARGE, shape=QWEN3_32B, budget_gib=78),
    "qwen3-32b-qlora-14gib": replace(LARGE, shape=QWEN3_32B, budget_gib=14),
    "llama-8b-lora-22gib": Workload(LLAMA_8B, budget_gib=22),
    "qwen3-4b-fp16-14gib": Workload(
        QWEN3_4B, rank=64, length=3000, precision="fp16", optimizer="adamw_8bit", budget_gib=14
    ),
    "smollm2-lora-cpu": Workload(SMOLLM2_135M, length=256, precision="fp32", device="cpu"),
    "gemma3-1b-lora": Workload(GEMMA3_1B),
    "ministral3-3b-lora": Workload(MINISTRAL3_3B),
    "qwen3.5-4b-lora": Workload(QWEN3_5_4B),
    "qwen3.5-4b-lora-usual": Workload(QWEN3_5_4B, targets=USUAL_TARGETS),
    "qwen3.5-4b-pictures": Workload(
        QWEN3_5_4B, targets=USUAL_TARGETS, rows=8, length=28**2 + 256, picture_side=896
    ),
    "gemma4-e4b-lora": Workload(GEMMA4_E4B),
    # These four are cut short, as the peer can't hold them whole.
    "gpt-oss-cut-lora": Workload(gpt_oss_20b(layers=12)),
    "qwen3.5-35b-cut-lora": Workload(qwen3_5_35b(layers=8), targets=USUAL_TARGETS),
    "qwen3-30b-cut-lora": Workload(qwen3_30b(layers=12)),
    "nemotron3-cut-lora": Workload(nemotron3_nano(layers=13)),
    "qwen3-30b-qlora": IN_22_GIB,
    "nemotron3-qlora": replace(IN_22_GIB, shape=nemotron3_nano()),
    "gemma4-e4b-t4": ON_A_T4,
    "gemma3-4b-t4": replace(ON_A_T4, shape=GEMMA3_4B),
    "qwen3.5-9b-t4": replace(ON_A_T4, shape=QWEN3_5_9B),
    "gpt-oss-t4": replace(
        ON_A_T4,
        shape=gpt_oss_20b(quantization_config={"quant_method": "mxfp4"}),
        rank=8,
        targets=("q_proj", "k_proj", "v_proj", "o_proj"),
        budget_gib=14.5,
    ),
}
