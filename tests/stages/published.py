"""The names and shapes of the tensors in published checkpoints, as functions of their configs.

They follow what others have recorded of the real safetensors headers; where a record has only some
of the names, the rest are transformers'. Each release carries its record's totals, as a checksum.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace


def expand(pattern):
    """Braces hold alternatives, as in a shell."""
    if not (braces := re.search(r"\{(.*?)\}", pattern)):
        return [pattern]
    return [
        name
        for choice in braces[1].split(",")
        for name in expand(pattern[: braces.start()] + choice + pattern[braces.end() :])
    ]


def under(prefix, shapes):
    return {name: shape for key, shape in shapes.items() for name in expand(prefix + key)}


def numbers(count):
    return "{" + ",".join(map(str, range(count))) + "}"


def norms(c, names="input,post_attention"):
    return {f"{{{names}}}_layernorm.weight": [c.hidden_size]}


def attention(c, out="o_proj", query_parts=1):
    queries, keys = c.num_attention_heads * c.head_dim, c.num_key_value_heads * c.head_dim
    return {
        "self_attn.q_proj.weight": [query_parts * queries, c.hidden_size],
        "self_attn.{k,v}_proj.weight": [keys, c.hidden_size],
        f"self_attn.{out}.weight": [c.hidden_size, queries],
    }


def head_norms(c):
    return {"self_attn.{q,k}_norm.weight": [c.head_dim]}


def mlp(c, inner, module="mlp"):
    return {
        module + ".{gate,up}_proj.weight": [inner, c.hidden_size],
        module + ".down_proj.weight": [c.hidden_size, inner],
    }


def stacked_experts(c, module):
    return {
        module + ".gate_up_proj": [c.num_experts, 2 * c.moe_intermediate_size, c.hidden_size],
        module + ".down_proj": [c.num_experts, c.hidden_size, c.moe_intermediate_size],
    }


def decoder(c, root, layer, last_norm="norm"):
    table = [c.vocab_size, c.hidden_size]
    shapes = {f"{root}.embed_tokens.weight": table, f"{root}.{last_norm}.weight": [c.hidden_size]}
    for i in range(c.num_hidden_layers):
        shapes |= under(f"{root}.layers.{i}.", layer(i))
    return shapes if c.tie_word_embeddings else shapes | {"lm_head.weight": table}


def qwen_tower(c, depth, width, inner, deep_mergers=0):
    def biased(module, outputs, *inputs):
        return {f"{module}.weight": [outputs, *inputs], f"{module}.bias": [outputs]}

    def merger(norm):
        first = biased("linear_fc1", 4 * width, 4 * width)
        return biased("norm", norm) | first | biased("linear_fc2", c.hidden_size, 4 * width)

    block = biased("attn.qkv", 3 * width, width) | biased("attn.proj", width, width)
    block |= biased("mlp.linear_fc1", inner, width) | biased("mlp.linear_fc2", width, inner)
    shapes = under(f"blocks.{numbers(depth)}.", block | biased("norm{1,2}", width))
    shapes |= biased("patch_embed.proj", width, 3, 2, 16, 16) | {"pos_embed.weight": [2304, width]}
    for i in range(deep_mergers):
        shapes |= under(f"deepstack_merger_list.{i}.", merger(4 * width))
    return under("model.visual.", shapes | under("merger.", merger(width)))


def qwen3_vl(c):
    if hasattr(c, "num_experts"):  # Inputs first, unlike Qwen3.5's.
        experts = stacked_experts(c, "mlp.experts")
        feed = {
            name: [count, inputs, outputs] for name, (count, outputs, inputs) in experts.items()
        }
        feed["mlp.gate.weight"] = [c.num_experts, c.hidden_size]
    else:
        feed = mlp(c, c.intermediate_size)
    layer = norms(c) | attention(c) | head_norms(c) | feed
    return decoder(c, "model.language_model", lambda _: layer) | qwen_tower(c, 27, 1152, 4304, 3)


def qwen3_5(c):
    width, heads = c.hidden_size, c.linear_num_value_heads
    values = heads * c.linear_value_head_dim
    mixed = 2 * c.linear_num_key_heads * c.linear_key_head_dim + values
    delta = {
        "linear_attn.{A_log,dt_bias}": [heads],
        "linear_attn.conv1d.weight": [mixed, 1, 4],
        "linear_attn.in_proj_{a,b}.weight": [heads, width],
        "linear_attn.in_proj_qkv.weight": [mixed, width],
        "linear_attn.in_proj_z.weight": [values, width],
        "linear_attn.norm.weight": [c.linear_value_head_dim],
        "linear_attn.out_proj.weight": [width, values],
    }
    full = attention(c, query_parts=2) | head_norms(c)
    if hasattr(c, "num_experts"):  # Only the drafting layer's are stored one by one.
        shared = mlp(c, c.shared_expert_intermediate_size, "mlp.shared_expert")
        shared["mlp.gate.weight"] = [c.num_experts, width]
        shared["mlp.shared_expert_gate.weight"] = [1, width]
        feed = shared | stacked_experts(c, "mlp.experts")
        draft = shared | mlp(c, c.moe_intermediate_size, f"mlp.experts.{numbers(c.num_experts)}")
    else:
        feed = draft = mlp(c, c.intermediate_size)
    mtp = under("layers.0.", norms(c) | full | draft) | {
        "fc.weight": [width, 2 * width],
        "{norm,pre_fc_norm_embedding,pre_fc_norm_hidden}.weight": [width],
    }
    text = decoder(
        c, "model.language_model", lambda i: norms(c) | feed | (full if i % 4 == 3 else delta)
    )
    tower = (24, 1024, 4096) if c.tie_word_embeddings else (27, 1152, 4304)
    return text | under("mtp.", mtp) | qwen_tower(c, *tower)


def gemma4(c):
    width, each = c.hidden_size, c.hidden_size_per_layer_input

    def layer(i):
        own = SimpleNamespace(**vars(c))
        is_global = c.layer_types[i] == "full_attention"
        if is_global:
            own.head_dim = c.global_head_dim
            own.num_key_value_heads = c.num_global_key_value_heads or c.num_key_value_heads
        # A layer that shares another's keys and values still has weights for its own.
        shapes = under("", attention(own) | head_norms(own)) | {"layer_scalar": [1]}
        if is_global and c.attention_k_eq_v:
            del shapes["self_attn.v_proj.weight"]
        is_wide = c.use_double_wide_mlp and i >= c.num_hidden_layers - c.num_kv_shared_layers
        shapes |= mlp(c, c.intermediate_size * (2 if is_wide else 1))
        if each:
            shapes["per_layer_input_gate.weight"] = [each, width]
            shapes["per_layer_projection.weight"] = [width, each]
            shapes["post_per_layer_input_norm.weight"] = [width]
        if c.enable_moe_block:
            shapes |= stacked_experts(c, "experts") | {
                "post_feedforward_layernorm_{1,2}.weight": [width],
                "{pre_feedforward_layernorm_2.weight,router.scale}": [width],
                "router.proj.weight": [c.num_experts, width],
                "router.per_expert_scale": [c.num_experts],
            }
        return shapes | norms(c, FOUR_NORMS)

    tables = {
        "embed_tokens_per_layer.weight": [c.vocab_size, each * c.num_hidden_layers],
        "per_layer_model_projection.weight": [each * c.num_hidden_layers, width],
        "per_layer_projection_norm.weight": [each],
    }
    root = "model.language_model"
    return decoder(c, root, layer) | under(f"{root}.", tables if each else {})


def gpt_oss(c):
    layer = attention(c) | {"mlp.router.weight": [c.num_local_experts, c.hidden_size]}
    layer |= {name.replace(".weight", ".bias"): shape[:1] for name, shape in layer.items()}
    for name, outputs, inputs in (
        ("gate_up", 2 * c.intermediate_size, c.hidden_size),
        ("down", c.hidden_size, c.intermediate_size),
    ):
        rows, blocks = [c.num_local_experts, outputs], inputs // 32
        packed = {"bias": rows, "scales": [*rows, blocks], "blocks": [*rows, blocks, 16]}
        layer |= under(f"mlp.experts.{name}_proj_", packed)
    layer["self_attn.sinks"] = [c.num_attention_heads]
    return decoder(c, "model", lambda _: norms(c) | layer)


def muse_glimmer(c):
    layer = norms(c, FOUR_NORMS) | attention(c) | mlp(c, c.intermediate_size)
    layer["self_attn.gate_proj.weight"] = layer["self_attn.q_proj.weight"]
    return decoder(c, "model.language_model", lambda _: layer)


def lfm2(c):
    width, inner = c.hidden_size, 2 * c.block_ff_dim // 3
    full = attention(c, out="out_proj") | {"self_attn.{q,k}_layernorm.weight": [c.head_dim]}
    convolution = {
        "conv.conv.weight": [width, 1, 3],
        "conv.in_proj.weight": [3 * width, width],
        "conv.out_proj.weight": [width, width],
    }
    common = {
        "{operator,ffn}_norm.weight": [width],
        "feed_forward.w{1,3}.weight": [inner, width],
        "feed_forward.w2.weight": [width, inner],
    }
    return decoder(
        c,
        "model",
        lambda i: common | (full if i in c.full_attn_idxs else convolution),
        last_norm="embedding_norm",
    )


def phi3(c):
    heads = c.num_attention_heads + 2 * c.num_key_value_heads
    layer = {
        "self_attn.qkv_proj.weight": [heads * c.head_dim, c.hidden_size],
        "self_attn.o_proj.weight": [c.hidden_size, c.num_attention_heads * c.head_dim],
        "mlp.gate_up_proj.weight": [2 * c.intermediate_size, c.hidden_size],
        "mlp.down_proj.weight": [c.hidden_size, c.intermediate_size],
    }
    return decoder(c, "model", lambda _: norms(c) | layer)


def olmo3(c):
    layer = norms(c, "post_attention,post_feedforward") | attention(c)
    layer["self_attn.q_norm.weight"] = [c.num_attention_heads * c.head_dim]
    layer["self_attn.k_norm.weight"] = [c.num_key_value_heads * c.head_dim]
    return decoder(c, "model", lambda _: layer | mlp(c, c.intermediate_size))


def granite4(c):
    width, heads, experts = c.hidden_size, c.mamba_n_heads, c.num_local_experts
    inner = heads * c.mamba_d_head
    convolved = inner + 2 * c.mamba_n_groups * c.mamba_d_state
    mamba = {
        "mamba.{A_log,D,dt_bias}": [heads],
        "mamba.conv1d.weight": [convolved, 1, 4],
        "mamba.conv1d.bias": [convolved],
        "mamba.in_proj.weight": [inner + convolved + heads, width],
        "mamba.norm.weight": [inner],
        "mamba.out_proj.weight": [width, inner],
    }
    common = norms(c) | {
        "shared_mlp.input_linear.weight": [2 * c.shared_intermediate_size, width],
        "shared_mlp.output_linear.weight": [width, c.shared_intermediate_size],
        "block_sparse_moe.input_linear.weight": [experts, 2 * c.intermediate_size, width],
        "block_sparse_moe.output_linear.weight": [experts, width, c.intermediate_size],
        "block_sparse_moe.router.layer.weight": [experts, width],
    }
    return decoder(
        c, "model", lambda i: common | (mamba if c.layer_types[i] == "mamba" else attention(c))
    )


def plain(c, root="model"):
    return decoder(c, root, lambda _: norms(c) | attention(c) | mlp(c, c.intermediate_size))


def mistral3(c):
    text = plain(c, "language_model.model")
    if "lm_head.weight" in text:
        text["language_model.lm_head.weight"] = text.pop("lm_head.weight")
    return text


@dataclass
class Release:
    model_type: str
    config: dict  # Of the text model.
    layout: Callable
    tensors: int
    parameters: int | float  # A float where the record rounds it to ten millions.
    text_type: str | None = None  # Where the text model is wrapped.
    towers: tuple[str, ...] = ()  # Some names from those that the layout and totals leave out.
    in_text_config: dict = field(default_factory=dict)  # Where it contradicts the wrapper's.

    def shapes(self, config):
        return self.layout(SimpleNamespace(**config))


def sizes(layers, width, heads, kv_heads, head_size, vocabulary, tied, **more):
    return more | {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_size,
        "vocab_size": vocabulary,
        "tie_word_embeddings": tied,
    }


def every(period, layers, others="sliding_attention"):
    return {"layer_types": ([others] * (period - 1) + ["full_attention"]) * (layers // period)}


def qwen3_5_sizes(layers, width, heads, kv_heads, value_heads, tied=False, **more):
    more |= every(4, layers, "linear_attention") | {
        "linear_num_key_heads": 16,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    }
    return sizes(layers, width, heads, kv_heads, 256, 248320, tied, **more)


def gemma4_sizes(layers, width, heads, kv_heads, inner, global_kv=None, period=6, **more):
    usual = every(period, layers) | {
        "intermediate_size": inner,
        "global_head_dim": 512,
        "num_global_key_value_heads": global_kv,
        "attention_k_eq_v": global_kv is not None,
        "hidden_size_per_layer_input": 0 if global_kv else 256,
        "vocab_size_per_layer_input": 262144,
        "use_double_wide_mlp": False,
        "enable_moe_block": False,
    }
    return sizes(layers, width, heads, kv_heads, 256, 262144, True, **usual | more)


FOUR_NORMS = "input,post_attention,pre_feedforward,post_feedforward"
GEMMA_EYES = (
    "model.embed_vision.embedding_projection.weight",
    "model.vision_tower.encoder.layers.0.self_attn.q_proj.linear.weight",
)
GEMMA_EARS = (
    "model.embed_audio.embedding_projection.weight",
    "model.audio_tower.layers.0.self_attn.q_proj.input_{min,max}",  # These have no dimensions.
)
PIXTRAL = ("vision_tower.ln_pre.weight", "multi_modal_projector.linear_2.weight")

RELEASES = {
    # From github.com/gogongxt/python, scripts/models, which lists every tensor's name and shape.
    "Qwen3.5-4B": Release(
        "qwen3_5",
        qwen3_5_sizes(32, 2560, 16, 4, 32, tied=True, intermediate_size=9216),
        qwen3_5,
        738,
        4_659_865_088,
        "qwen3_5_text",
    ),
    "Qwen3.6-27B": Release(
        "qwen3_5",
        qwen3_5_sizes(64, 5120, 24, 4, 48, intermediate_size=17408),
        qwen3_5,
        1199,
        27_781_427_952,
        "qwen3_5_text",
    ),
    "Qwen3.5-35B-A3B": Release(
        "qwen3_5_moe",
        qwen3_5_sizes(40, 2048, 16, 2, 32, num_experts=256, num_experts_per_tok=8)
        | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
        qwen3_5,
        1811,
        35_951_822_704,
        "qwen3_5_moe_text",
    ),
    "Qwen3-VL-8B": Release(
        "qwen3_vl",
        sizes(36, 4096, 32, 8, 128, 151936, False, intermediate_size=12288),
        qwen3_vl,
        750,
        8_767_123_696,
        "qwen3_vl_text",
    ),
    "Qwen3-VL-30B-A3B": Release(
        "qwen3_vl_moe",
        sizes(48, 2048, 32, 4, 128, 151936, False, num_experts=128, num_experts_per_tok=8)
        | {"intermediate_size": 6144, "moe_intermediate_size": 768},
        qwen3_vl,
        882,
        31_070_754_032,
        "qwen3_vl_moe_text",
        in_text_config={"tie_word_embeddings": True},
    ),
    "gpt-oss-20b": Release(  # A byte of MXFP4 counts as one parameter.
        "gpt_oss",
        sizes(24, 2880, 64, 8, 64, 201088, False, num_local_experts=32, num_experts_per_tok=4)
        | {"intermediate_size": 2880, "quantization_config": {"quant_method": "mxfp4"}},
        gpt_oss,
        459,
        11_956_805_184,
    ),
    # From public notes on the headers of all five sizes, "Gemma 4 for the engine (GLY-92
    # architecture notes)", which give each pattern of names, and the totals of the text models.
    "gemma-4-31B": Release(
        "gemma4",
        gemma4_sizes(60, 5376, 32, 16, 21504, global_kv=4),
        gemma4,
        832,
        30.70e9,
        "gemma4_text",
        GEMMA_EYES,
    ),
    "gemma-4-26B-A4B": Release(
        "gemma4",
        gemma4_sizes(30, 2816, 16, 8, 2112, global_kv=2, enable_moe_block=True)
        | {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
        gemma4,
        657,
        25.23e9,
        "gemma4_text",
        GEMMA_EYES,
    ),
    "gemma-4-12B": Release(
        "gemma4_unified",
        gemma4_sizes(48, 3840, 16, 8, 15360, global_kv=1),
        gemma4,
        666,
        11.91e9,
        "gemma4_unified_text",
        ("model.vision_embedder.pos_embedding", GEMMA_EYES[0], GEMMA_EARS[0]),
    ),
    "gemma-4-E4B": Release(
        "gemma4",
        gemma4_sizes(42, 2560, 8, 2, 10240, num_kv_shared_layers=18),
        gemma4,
        719,
        7.52e9,
        "gemma4_text",
        GEMMA_EYES + GEMMA_EARS,
    ),
    "gemma-4-E2B": Release(
        "gemma4",
        gemma4_sizes(35, 1536, 8, 1, 6144, period=5, num_kv_shared_layers=20)
        | {"use_double_wide_mlp": True},
        gemma4,
        600,
        4.65e9,
        "gemma4_text",
        GEMMA_EYES + GEMMA_EARS,
    ),
    # From its own index, at huggingface.co/HuggingFaceTB/SmolLM3-3B.
    "SmolLM3-3B": Release(
        "smollm3",
        sizes(36, 2048, 16, 4, 128, 128256, True, intermediate_size=11008),
        plain,
        326,
        3_075_098_624,
    ),
    # From the index of a fine-tune, github.com/TechLuddite/Luddite-Decisions-Phi-4-mini.
    "Phi-4-mini": Release(
        "phi3",
        sizes(32, 3072, 24, 8, 128, 200064, True, intermediate_size=8192),
        phi3,
        194,
        3_836_021_760,
    ),
    # Of the rest, only the parameters' total and at most a few names are on record: LFM2's in
    # github.com/fetchwiki/LiquidAI-LFM2-1.2B, and the others' in their users' public notes.
    "LFM2-1.2B": Release(
        "lfm2",
        sizes(16, 2048, 32, 8, 64, 65536, True, block_ff_dim=12288)
        | {"full_attn_idxs": [2, 5, 8, 10, 12, 14]},
        lfm2,
        148,
        1_170_340_608,
    ),
    "Muse-Glimmer-30B": Release(
        "muse_glimmer",
        sizes(52, 6656, 32, 2, 128, 202048, False, intermediate_size=19968),
        muse_glimmer,
        627,
        27_854_780_928,
        "muse_glimmer_text",
        ("model.vision_{tower.ln_post,adapter.fc1,projection}.weight",),
    ),
    "granite-4.0-h-tiny": Release(
        "granitemoehybrid",
        sizes(40, 1536, 12, 4, 128, 100352, True, num_local_experts=64, num_experts_per_tok=6)
        | {"intermediate_size": 512, "shared_intermediate_size": 1024}
        | {"mamba_n_heads": 48, "mamba_d_head": 64, "mamba_n_groups": 1, "mamba_d_state": 128}
        | {"layer_types": ["attention" if i % 10 == 5 else "mamba" for i in range(40)]},
        granite4,
        586,
        6_939_037_248,
    ),
    "Olmo-3-7B": Release(
        "olmo3",
        sizes(32, 4096, 32, 32, 128, 100278, False, intermediate_size=11008),
        olmo3,
        355,
        7_298_011_136,
    ),
    "Ministral-3-3B": Release(
        "mistral3",
        sizes(26, 3072, 32, 8, 128, 131072, True, intermediate_size=9216),
        mistral3,
        236,
        3_429_006_336,
        "ministral3",
        PIXTRAL,
    ),
    "Mistral-Small-3.1-24B": Release(
        "mistral3",
        sizes(40, 5120, 32, 8, 128, 131072, False, intermediate_size=32768),
        mistral3,
        363,
        23_572_403_200,
        "mistral",
        PIXTRAL,
    ),
}
