"""llama.cpp computes from each family's file what ftune does, or the export is refused."""

import json
import random
import re
import shutil
import subprocess

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import peer
from runs import Run, ftune, logits, token_rows
from servers import llama_server, ollama, program

EXACT = ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]
GPT_OSS_ROPE = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}


def in_text(family, **settings):
    return {"text_config": peer.FAMILIES[family]["text_config"] | settings}


# Each differs from peer's only in what llama.cpp lacks.
VARIANTS = {
    "llama": ("llama", {}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama-yarn": ("llama", {"rope_parameters": GPT_OSS_ROPE | {"beta_fast": 8.0}}),
    "mistral": ("mistral", {"sliding_window": None}),
    "mistral3": ("mistral3", {}),
    "qwen2": ("qwen2", {"use_sliding_window": False}),
    "qwen3": ("qwen3", {}),
    "qwen3_moe": ("qwen3_moe", {}),
    "qwen3_vl": ("qwen3_vl", {}),
    "qwen3_vl_moe": ("qwen3_vl_moe", {}),
    "qwen3_5": ("qwen3_5_text", {}),
    "qwen3_5_moe": ("qwen3_5_moe", {}),
    "granite": ("granite", {}),
    "granite4": ("granitemoehybrid", {}),
    "granite4-dense": ("granitemoehybrid", {"num_local_experts": 0}),
    "granite4-attention": (
        "granitemoehybrid",
        {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"},
    ),
    "gemma3_text": ("gemma3_text", {}),
    "gemma3": ("gemma3", {}),
    "gemma4-small": ("gemma4_text", {}),
    "gemma4-moe": ("gemma4", {}),
    "gemma4_unified": ("gemma4_unified_text", {}),
    "smollm3": (
        "smollm3",
        {"num_hidden_layers": 4, "no_rope_layer_interval": 4, "use_sliding_window": False},
    ),
    "smolvlm": (
        "idefics3",
        {"text_config": peer.SIZES, "vision_config": peer.VISION, "pad_token_id": None},
    ),
    "phi3": ("phi3", {"sliding_window": None}),
    "gpt_oss": ("gpt_oss", {"rope_parameters": GPT_OSS_ROPE}),
    "olmo3": ("olmo3", {}),
    "lfm2": ("lfm2", {"conv_bias": False}),
    "nemotron_h": ("nemotron_h", {"hybrid_override_pattern": "M-*-M", "ssm_state_size": 4}),
    "nemotron_h-moe": ("nemotron_h", {"hybrid_override_pattern": "ME*EM", "ssm_state_size": 4}),
}


def save_model(folder, family="llama", **settings):
    """With a small tokenizer, which has fewer tokens than the model."""
    peer.save_random_model(folder, family, **settings)
    merges = [("@", chr(code)) for code in range(65, 96)]
    pieces = ["<pad>", "<s>", "</s>", "Ġ", "Ċ", *map(chr, range(33, 127)), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.save(str(folder / "tokenizer.json"))
    named = {"bos_token": "<s>", "eos_token": "</s>", "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(named))
    return folder


def export(result, file, *words):
    """Returns the KL that it prints."""
    done = ftune("export", "--ckpt", result, "--to", file, *words)
    assert done.stdout == f"{file}\n"
    return float(re.search(r"The largest KL .* is (\S+)", done.stderr)[1])


IDS = random.Random(0).choices(range(3, 100), k=40)
PLACES = [0, 1, 6, 12, 25, 39]


def both_log_probabilities(result, file, scratch):
    ours = logits(result, IDS, scratch)[PLACES].log_softmax(1)
    with llama_server(file, *EXACT) as server:
        theirs = [server.next_log_probabilities(IDS[: i + 1], ours.shape[1]) for i in PLACES]
    return ours, torch.stack(theirs)


def shrink_gelu_branches(model, family):
    """On a CPU, ggml looks GELU up in a table of fp16, whatever the file's type. At a tenth of the
    stream's size, that rounding stays below the tolerance, and a wrong weight far above it."""
    weights = load_file(model / "model.safetensors")
    offset = 1 if family.startswith("gemma3") else 0
    for name, weight in weights.items():
        if name.endswith(("post_feedforward_layernorm.weight", "post_per_layer_input_norm.weight")):
            weights[name] = (weight + offset) / 10 - offset
    save_file(weights, model / "model.safetensors", metadata={"format": "pt"})


@pytest.mark.parametrize("variant", VARIANTS)
def test_llama_cpp_gives_the_trained_models_log_probabilities(variant, tmp_path):
    family, settings = VARIANTS[variant]
    model = save_model(tmp_path / "model", family, **settings)
    if family.startswith("gemma"):
        shrink_gelu_branches(model, family)
    run = Run(tmp_path, model, token_rows(4, peer.VOCABULARY), lora={}, optimizer={"lr": 3e-3})
    assert export(run.train().path, tmp_path / "m.gguf") < 1e-9
    ours, theirs = both_log_probabilities(run.final, tmp_path / "m.gguf", tmp_path)
    print(f"{variant}: {(ours - theirs).abs().max():.1e}")
    assert (ours - theirs).abs().max() < 1e-3


@pytest.mark.parametrize(
    "sections",
    [
        {"lora": {"targets": ["q_proj", "lm_head"]}},
        {"lora": {}, "model": {"quantization": "nf4"}},
        {"lora": False},
    ],
    ids=["an adapter on a tied head", "four bits", "all weights"],
)
def test_so_it_does_for_other_kinds_of_run(sections, tmp_path):
    rows = token_rows(4, peer.VOCABULARY)
    run = Run(tmp_path, save_model(tmp_path / "model"), rows, optimizer={"lr": 3e-3}, **sections)
    assert export(run.train().path, tmp_path / "m.gguf", "--gguf", "f32") < 1e-9
    ours, theirs = both_log_probabilities(run.final, tmp_path / "m.gguf", tmp_path)
    assert (ours - theirs).abs().max() < 1e-3


@pytest.fixture(scope="module")
def ollama_server(tmp_path_factory):
    with ollama(tmp_path_factory.mktemp("ollama")) as server:
        yield server


# Ollama's windows are one token too long, so these hold the whole prompt. It also takes the
# published order of local and global layers for granted, and reads neither latent experts nor
# groups of experts.
WIDE = {"sliding_window": 64}
IN_OLLAMA = {
    "llama": {},
    "mistral3": {},
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": {},
    "qwen3_5": {},
    "qwen3_5_moe": {},
    "granite": {},
    "granite4": {},
    "gemma3_text": WIDE | {"num_hidden_layers": 6, "sliding_window_pattern": 6},
    "gemma4-small": WIDE,
    "gemma4-moe": in_text("gemma4", **WIDE),
    "smollm3": {},
    "phi3": {},
    "gpt_oss": WIDE,
    "olmo3": {"num_hidden_layers": 4, "layer_types": None},
    "lfm2": {},
    "nemotron_h-moe": {"moe_latent_size": None, "n_group": 1, "topk_group": 1},
}


@pytest.mark.parametrize("variant", IN_OLLAMA)
def test_ollama_gives_them_too(variant, ollama_server, tmp_path):
    """It has code of its own for many families, and keeps keys and values in fp16."""
    family, settings = VARIANTS[variant]
    settings = settings | IN_OLLAMA[variant]
    model = save_model(tmp_path / "model", family, **settings)
    export(model, tmp_path / "m.gguf")
    ollama_server.create(variant, tmp_path / "Modelfile")
    text = "The_quick_brown_fox_jumps_over_the_dog"
    ids = Tokenizer.from_file(str(model / "tokenizer.json")).encode(text).ids
    ours = logits(model, ids, tmp_path)[-1].log_softmax(0).topk(10).values
    theirs = ollama_server.likeliest_next(variant, text)
    print(f"{variant}: {(ours - theirs).abs().max():.1e}")
    assert (ours - theirs).abs().max() < 1e-2


def test_muse_glimmers_file_holds_the_model(tmp_path):
    """The pinned llama.cpp is older than this family."""
    model = save_model(tmp_path, "muse_glimmer", **in_text("muse_glimmer", post_norm_eps=1e-8))
    assert export(model, tmp_path / "m.gguf") < 1e-9


def test_the_kl_includes_the_rope_that_llama_cpp_gives_gpt_oss(tmp_path):
    model = save_model(tmp_path, "gpt_oss")
    printed = export(model, tmp_path / "m.gguf")
    ids = list(range(1, 16))  # What a model without a checkpoint is probed with.
    ours = logits(model, ids, tmp_path).log_softmax(1)
    with llama_server(tmp_path / "m.gguf", *EXACT) as server:
        theirs = torch.stack([server.next_log_probabilities(ids[:n], peer.VOCABULARY) for n in ids])
    assert printed > 1e-6
    assert printed == pytest.approx((ours.exp() * (ours - theirs)).sum(1).max().item(), rel=1e-2)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its MLP's width is no multiple of 256, and it has enough layers for the mixes to differ."""
    folder = tmp_path_factory.mktemp("wide")
    sizes = {"hidden_size": 256, "num_hidden_layers": 4, "tie_word_embeddings": False}
    export(save_model(folder, **sizes), folder / "f32.gguf")
    return folder


@pytest.mark.parametrize("kind", ["f16", "bf16", "q8_0", "q6_k", "q5_k_m", "q4_k_m"])
def test_the_weights_are_those_of_llama_quantize(wide, kind, tmp_path):
    ours, theirs = tmp_path / "ours.gguf", tmp_path / "theirs.gguf"
    kl = export(wide, ours, "--gguf", kind)
    subprocess.run([program("llama-quantize"), wide / "f32.gguf", theirs, kind, "1"], check=True)

    def hashes(file):
        lines = subprocess.check_output([program("llama-gguf-hash"), "--sha1", file], text=True)
        return dict(re.findall(r"(\w+) +\S+:(\S+)", lines)[i][::-1] for i in range(40))

    assert hashes(ours) == hashes(theirs)
    assert kl > 0


def test_the_printed_kl_is_near_llama_cpps_own(wide, tmp_path):
    printed = export(wide, tmp_path / "m.gguf", "--gguf", "Q4_K_M")
    ours, theirs = both_log_probabilities(wide, tmp_path / "m.gguf", tmp_path)
    assert 1 / 3 < (ours.exp() * (ours - theirs)).sum(1).max() / printed < 3


def test_a_window_that_llama_cpp_ignores_limits_the_context(tmp_path):
    model = save_model(tmp_path, "mistral", sliding_window=300)
    export(model, tmp_path / "m.gguf")
    with llama_server(tmp_path / "m.gguf") as server:
        assert server.get("/props")["default_generation_settings"]["n_ctx"] == 300


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("qwen4_text", {}, "doesn't run the family qwen4_text"),
        ("lfm2", {}, "lfm2 model with conv_bias"),
        ("smollm3", {}, "RoPE in just those layers"),
        ("nemotron_h", {}, "both dense and MoE layers"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3", {"rope_parameters": peer.LLAMA3_ROPE}, "scaling of RoPE"),
        ("llama", {"hidden_act": "gelu_pytorch_tanh"}, "activation function"),
    ],
)
def test_what_llama_cpp_would_get_wrong_is_refused_without_weights(
    family, settings, cause, tmp_path
):
    model = save_model(tmp_path / "model", family, **settings)
    (model / "model.safetensors").unlink()
    assert cause in ftune("export", "--ckpt", model, "--to", tmp_path / "m.gguf", status=2).stderr
    assert list(tmp_path.iterdir()) == [model]


def test_it_replaces_no_file(wide, tmp_path):
    def refusal(name, *words):
        return ftune("export", "--ckpt", wide, "--to", tmp_path / name, *words, status=2).stderr

    (tmp_path / "Modelfile").write_text("mine")
    export(wide, tmp_path / "a.gguf", "--gguf", "q8_0")
    assert (tmp_path / "Modelfile").read_text() == "mine"
    assert 'FROM "./a.gguf"' in (tmp_path / "a.Modelfile").read_text()
    assert "a.gguf exists" in refusal("a.gguf")
    shutil.copy(tmp_path / "Modelfile", tmp_path / "b.Modelfile")
    assert "both Modelfile and" in refusal("b.gguf")
    assert "ends in .gguf" in refusal("folder", "--gguf", "f16")
    assert "q4_k_m" in refusal("c.gguf", "--gguf", "q4_0")
    assert "can't name the file" in refusal('c"\nSYSTEM x.gguf')
    assert len(list(tmp_path.iterdir())) == 4


def test_a_bf16_run_does_not_round_what_it_left_alone(tmp_path):
    model = save_model(tmp_path / "model")
    sections = {"model": {"precision": "bf16"}, "lora": {}}
    run = Run(tmp_path, model, token_rows(4, peer.VOCABULARY), **sections).train()
    export(run.path, tmp_path / "m.gguf", "--gguf", "f32")
    norm = peer.load(model).model.norm.weight.detach()
    assert norm.numpy().tobytes() in (tmp_path / "m.gguf").read_bytes()


def test_the_modelfile_of_a_deleted_file_is_replaced_unless_it_was_edited(wide, tmp_path):
    file, modelfile = tmp_path / "a.gguf", tmp_path / "Modelfile"
    for system_prompt in ["first", "second"]:
        export(wide, file, f"--dataset.system_prompt={system_prompt}")
        file.unlink()
    assert list(tmp_path.iterdir()) == [modelfile]
    assert "second" in modelfile.read_text() and "first" not in modelfile.read_text()

    edited = modelfile.read_text() + "PARAMETER seed 1\n"
    modelfile.write_text(edited)
    assert "edited since" in ftune("export", "--ckpt", wide, "--to", file, status=2).stderr
    assert modelfile.read_text() == edited
