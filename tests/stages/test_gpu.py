"""A GPU trains as the CPU does, on real text: Python's language reference."""

import json
import random
from pydoc_data.topics import topics

import pytest
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoConfig, PreTrainedTokenizerFast

import letters
from runs import Run, ftune

pytestmark = pytest.mark.gpu

PARAGRAPHS = [text for topic in topics.values() for text in topic.split("\n\n") if len(text) > 150]
ROWS = [{"text": text} for text in dict.fromkeys(PARAGRAPHS)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A config of 3.4 million weights, and a tokenizer for the text."""
    folder = tmp_path_factory.mktemp("model")
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(PARAGRAPHS, vocab_size=1027, special_tokens=["</s>"])
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(folder)
    AutoConfig.for_model(
        "qwen3",
        vocab_size=1027,
        hidden_size=256,
        intermediate_size=768,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
        tie_word_embeddings=True,
        eos_token_id=0,
    ).save_pretrained(folder)
    return folder


def train(folder, model, method, device, precision, steps, *words):
    return Run(
        folder,
        model,
        ROWS,
        device=device,
        model={"random_weights": True, "precision": precision},
        validation_dataset={"fraction": 0.05},
        step_scheduler={"global_batch_size": 8, "max_steps": steps},
        optimizer={"lr": 1e-3},
        lr_scheduler={"warmup_ratio": 0.1},
        **({"lora": {"dropout": 0.05}} if method == "lora" else {}),
    ).train(*words)


@pytest.mark.parametrize("method", ["full", "lora"])
def test_five_steps_in_fp32(model, method, tmp_path):
    cpu, gpu = (train(tmp_path / d, model, method, d, "fp32", 5) for d in ["cpu", "cuda"])
    print(cpu.metrics("loss"), gpu.metrics("loss"))
    assert gpu.metrics("loss") == pytest.approx(cpu.metrics("loss"), rel=1e-4)
    assert gpu.metrics("grad_norm") == pytest.approx(cpu.metrics("grad_norm"), rel=1e-4)


@pytest.mark.parametrize("method", ["full", "lora"])
def test_200_steps_in_bf16_and_their_repeat(model, method, tmp_path):
    cpu = train(tmp_path / "cpu", model, method, "cpu", "fp32", 200)
    gpu, again = (train(tmp_path / name, model, method, "cuda", "bf16", 200) for name in "ab")
    print([(run.metrics("loss")[-1], run.metrics("val_loss")) for run in (cpu, gpu)])
    assert cpu.metrics("val_loss")[-1] < 0.95 * cpu.metrics("loss")[0]
    assert gpu.metrics("val_loss") == pytest.approx(cpu.metrics("val_loss"), rel=0.01)
    assert gpu.metrics("loss")[-1] == pytest.approx(cpu.metrics("loss")[-1], rel=0.01)
    assert "reference" not in gpu.log

    assert again.weights_file().read_bytes() == gpu.weights_file().read_bytes()
    assert again.metrics("loss") == gpu.metrics("loss")


def test_8_bit_moments_end_where_fp32_ones_do(model, tmp_path):
    runs = [
        train(tmp_path / name, model, "full", "cuda", "bf16", 200, f"--optimizer.name={name}")
        for name in ["adamw", "adamw_8bit"]
    ]
    exact, rounded = (run.metrics("val_loss")[-1] for run in runs)
    print(exact, rounded)
    assert rounded == pytest.approx(exact, rel=0.01)


def test_fp8_ends_where_bf16_does(model, tmp_path):
    """A base that has learnt half of the text is adapted to all of it."""

    def run(name, method, *words, steps=500):
        return train(tmp_path / name, model, method, "cuda", "bf16", steps, *words)

    base = run("base", "full", f"--dataset.limit={len(ROWS) // 2}", steps=200)
    words = [f"--model.name={base.final}", "--model.random_weights=false", "--lora.dropout=0"]
    bf16 = run("bf16", "lora", *words)
    fp8 = run("fp8", "lora", *words, "--model.quantization=fp8")
    before = json.loads(ftune("eval", bf16.recipe, "--json", *words).stdout)["val_loss"]
    print(before, bf16.metrics("val_loss"), fp8.metrics("val_loss"))
    assert fp8.metrics("val_loss") == pytest.approx(bf16.metrics("val_loss"), rel=0.01)
    assert "on an FP8 base" in fp8.log
    assert "reference" not in fp8.log
    assert bf16.metrics("val_loss")[-1] < 0.97 * before


def shape(model_type, layers, width, inner, heads, kv_heads, head_size, vocabulary, **more):
    return more | {
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_size,
        "vocab_size": vocabulary,
        "tie_word_embeddings": True,
    }


EXPERTS = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 767}
MAMBA = {"hybrid_override_pattern": "M-*M", "mamba_num_heads": 64, "mamba_head_dim": 64}
HYBRID = shape("nemotron_h", 4, 2048, 4096, 16, 2, 128, 32_000, **MAMBA)
# A config, a precision, the examples' lengths, and a budget in GiB that the plan has to work for.
WITHOUT_KERNELS = {
    "gemma": (shape("gemma3_text", 26, 1152, 6912, 4, 1, 256, 262_144), "fp32", [16_384], 14),
    "smollm": (shape("llama", 30, 576, 1536, 9, 3, 64, 49_152), "fp32", range(60, 380, 5), 7),
    "odd sizes": (shape("llama", 8, 1500, 4099, 15, 5, 100, 32_000), "bf16", [6000, 900], 3),
    "experts": (shape("qwen3_moe", 4, 1024, 8, 8, 8, 128, 32_000, **EXPERTS), "fp32", [8000], 3.5),
    "mamba": (HYBRID, "fp32", [2000, *range(2, 32)], 6),
}


def plan_of(run):
    return json.loads(ftune("plan", run.recipe, "--json").stdout)


@pytest.mark.parametrize("name", WITHOUT_KERNELS)
def test_references_train_within_the_plan(name, tmp_path):
    config, precision, lengths, gib = WITHOUT_KERNELS[name]
    (tmp_path / "config.json").write_text(json.dumps(config))
    rows = [{"input_ids": random.Random(n).choices(range(32_000), k=n)} for n in lengths]
    run = Run(
        tmp_path,
        tmp_path,
        rows,
        device="cuda",
        model={"random_weights": True, "precision": precision, "max_seq_length": max(lengths)},
        lora={},
        memory={"budget": f"{gib}GiB"},
        step_scheduler={"global_batch_size": len(rows), "max_steps": 2},
    )
    planned = plan_of(run)
    assert "slower reference" in run.train().log
    assert not any(run.metrics("skipped"))
    print(planned, run.metrics())
    for_tensors = planned["peak_bytes"] - planned["parts"]["runtime"] + 128 * 2**20
    assert max(run.metrics("peak_memory_bytes")) <= for_tensors < gib * 2**30


def test_rollouts_in_fp32_stay_within_the_plan(tmp_path):
    sizes = {"hidden_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 8}
    run = letters.run(
        tmp_path,
        letters.save_model(tmp_path / "model", **sizes),
        rows=[{"prompt": "cd" * (500 + row)} for row in range(4)],
        device="cuda",
        model={"precision": "fp32", "quantization": "nf4", "max_seq_length": 2048},
        lora={},
        memory={"budget": "3GiB"},
        step_scheduler={"global_batch_size": 32, "max_steps": 2},
        grpo={"num_generations": 8, "max_completion_length": 64},
    )
    planned = plan_of(run)
    assert "paged_attention has no kernel" in run.train().log
    print(planned, run.metrics())
    for_tensors = planned["peak_bytes"] - planned["parts"]["runtime"] + 128 * 2**20
    assert max(run.metrics("peak_memory_bytes")) <= for_tensors
