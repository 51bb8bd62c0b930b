"""A GPU trains as the CPU does, on real text: Python's language reference."""

import json
from pydoc_data.topics import topics

import pytest
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoConfig, PreTrainedTokenizerFast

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

    def run(name, method, *words):
        return train(tmp_path / name, model, method, "cuda", "bf16", 200, *words)

    base = run("base", "full", f"--dataset.limit={len(ROWS) // 2}")
    words = [f"--model.name={base.final}", "--model.random_weights=false", "--lora.dropout=0"]
    bf16 = run("bf16", "lora", *words)
    fp8 = run("fp8", "lora", *words, "--model.quantization=fp8")
    before = json.loads(ftune("eval", bf16.recipe, "--json", *words).stdout)["val_loss"]
    print(before, bf16.metrics("val_loss"), fp8.metrics("val_loss"))
    assert fp8.metrics("val_loss") == pytest.approx(bf16.metrics("val_loss"), rel=0.01)
    assert "on an FP8 base" in fp8.log
    assert "reference" not in fp8.log
    assert bf16.metrics("val_loss")[-1] < 0.97 * before
