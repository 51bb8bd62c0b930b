"""The shipped recipe for a T4, at its real shape, on the kernels that a T4 would run."""

import os
import statistics
from pydoc_data.topics import topics

import pytest
import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from harness import ROOT
from runs import ftune, read_rows, write_rows

OUTLIER_CHANNELS = [7, 900, 2001]


def save_granite_with_outliers(folder, texts):
    """Random weights, but with activations like a trained model's: a few channels are always
    large, and at punctuation they reach a fifth of what fp16 can hold."""
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, vocab_size=8000, special_tokens=["</s>"])
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(folder)
    config = AutoConfig.for_model(
        "granite",
        vocab_size=49155,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=40,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
        embedding_multiplier=12.0,
        residual_multiplier=0.22,
        attention_multiplier=1 / 64,
        logits_scaling=8.0,
        eos_token_id=0,
    )
    torch.manual_seed(0)
    with torch.device("cuda"), torch.no_grad():
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        for mark in ".,":
            model.model.embed_tokens.weight[tokenizer.token_to_id(mark), OUTLIER_CHANNELS] = 1100
        model.model.norm.weight[OUTLIER_CHANNELS] = 0
        for layer in model.model.layers:
            layer.input_layernorm.weight[OUTLIER_CHANNELS] = 8
            layer.post_attention_layernorm.weight[OUTLIER_CHANNELS] = 8
    model.save_pretrained(folder)


@pytest.mark.gpu
def test_300_unattended_steps(tmp_path):
    paragraphs = [text for topic in topics.values() for text in topic.split("\n\n") if text.strip()]
    texts = [*paragraphs, *topics.values()]  # Some of the whole topics fill the 4,096 tokens.
    save_granite_with_outliers(tmp_path / "model", texts)
    torch.cuda.empty_cache()
    data = write_rows(tmp_path / "train.jsonl", [{"text": text} for text in texts])

    log = ftune(
        *["sft", ROOT / "recipes/granite_2b_t4.yaml", "--step_scheduler.max_steps=300"],
        *["--model.name", tmp_path / "model", "--dataset.path", data, "--output_dir", tmp_path],
        env=os.environ | {"FTUNE_COMPUTE_CAPABILITY": "75"},
    ).stderr
    metrics = read_rows((tmp_path / "metrics.jsonl").read_text())
    losses = [line["loss"] for line in metrics if not line["skipped"]]
    print(log, len(losses), statistics.mean(losses[:20]), statistics.mean(losses[-20:]))
    assert "longest 4,096" in log
    assert "reference" not in log
    assert len(losses) >= 285
    assert statistics.mean(losses[-20:]) < statistics.mean(losses[:20]) - 0.1
