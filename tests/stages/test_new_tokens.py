"""model.add_tokens, against transformers and PEFT."""

import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoTokenizer

import peer
from data.small_model import make_model
from runs import DEVICES, Run, ftune, logits, outcome, read_rows
from servers import llama_server

NEW = ["<|up, now|>", "hello yes"]
ROWS = [
    {"prompt": f"{'hello yes ' * (i % 3)}no {i}", "completion": NEW[i % 2] + " no" * (i % 3)}
    for i in range(12)
]
ROWS_OF = ".token_adapter.trainable_tokens_delta"


def save_model(folder, spare=0, family="llama", **settings):
    folder.mkdir()
    make_model(folder)
    size = len(AutoTokenizer.from_pretrained(folder))
    return peer.save_random_model(folder, family, vocab_size=size + spare, **settings)


def run_with_tokens(folder, model, /, **sections):
    sections = {"lora": {"rank": 4}, "step_scheduler": {"global_batch_size": 4}} | sections
    sections["model"] = {"add_tokens": NEW} | sections.get("model", {})
    sections["dataset"] = {"shuffle": False}
    return Run(folder, model, ROWS, optimizer={"lr": 1e-2}, **sections)


def as_a_user_of_transformers_would(model):
    tokenizer = AutoTokenizer.from_pretrained(model)
    pieces = [tokenizer.encode(text, add_special_tokens=False) for text in NEW]
    tokenizer.add_tokens(NEW)
    ids = tokenizer.convert_tokens_to_ids(NEW)
    loaded = peer.load(model)
    if len(tokenizer) > loaded.config.vocab_size:
        loaded.resize_token_embeddings(len(tokenizer))
    for table in (loaded.get_input_embeddings(), loaded.get_output_embeddings()):
        for token, own in zip(ids, pieces, strict=True):
            table.weight.data[token] = table.weight.data[own].mean(0)
    return loaded, ids


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "tied", "spare"), [("llama", True, 0), ("granite", False, 0), ("llama", False, 5)]
)
def test_their_rows_train_as_pefts_trainable_tokens_do(family, tied, spare, device, tmp_path):
    model = save_model(tmp_path / "model", spare, family, tie_word_embeddings=tied)
    run = run_with_tokens(tmp_path, model, device=device, model={"precision": "fp32"})
    examples = read_rows(ftune("inspect", run.recipe, "--json").stdout)
    run.train("--optimizer.lr=1e-30", f"--output_dir={tmp_path / 'start'}")
    start = load_file(tmp_path / "start/checkpoints/step_000003/adapter_model.safetensors")

    expected, ids = as_a_user_of_transformers_would(model)
    tables = {"embed_tokens": ids} | ({} if tied else {"lm_head": ids})
    config = LoraConfig(
        r=4, lora_alpha=8, target_modules="all-linear", trainable_token_indices=tables
    )
    expected = get_peft_model(expected, config)
    factors = {k.replace(".weight", ".default.weight"): v for k, v in start.items() if "lora" in k}
    assert not expected.load_state_dict(factors, strict=False).unexpected_keys
    losses, norms = peer.train(expected, peer.in_batches(examples, 4), 1e-2)

    run.train()
    assert run.metrics("loss") == pytest.approx(losses, rel=1e-4)
    assert run.metrics("grad_norm") == pytest.approx(norms, rel=1e-4)
    assert [name.endswith(ROWS_OF) for name in run.weights()].count(True) == len(tables)
    assert "2 rows of embed_tokens" in run.log

    tokenizer = AutoTokenizer.from_pretrained(run.final)
    probe = tokenizer.encode("no" + "".join(NEW))
    assert probe[-2:] == ids
    ours = logits(run.final, probe, tmp_path)
    ftune("export", "--ckpt", run.path, "--to", tmp_path / "merged", "--merge")
    for loaded in [
        expected,
        AutoPeftModelForCausalLM.from_pretrained(run.final),
        peer.load(tmp_path / "merged"),
    ]:
        assert torch.allclose(peer.logits(loaded, probe), ours, atol=2e-3)

    expected.save_pretrained(tmp_path / "theirs")
    theirs = logits(tmp_path / "theirs", probe, tmp_path)
    assert torch.allclose(peer.logits(expected, probe), theirs, atol=1e-4)


@pytest.mark.parametrize(
    "sections",
    [
        {},
        {"lora": False},
        {"lora": {"also_train": ["embed_tokens"]}},
        {"model": {"quantization": "nf4"}},
        {"distributed": {"ranks": 2, "strategy": "shard"}},
    ],
    ids=["rows", "all weights", "one whole table", "four bits", "sharded"],
)
def test_a_run_with_them_resumes_exactly_and_verifies(sections, tmp_path):
    model = save_model(tmp_path / "model", tie_word_embeddings=False, intermediate_size=64)
    steps = {"global_batch_size": 4, "ckpt_every_steps": 1}
    run = run_with_tokens(tmp_path, model, step_scheduler=steps, verify={}, **sections).train()
    assert [check["result"] for check in run.checks().values()] == ["passed"] * 3
    unbroken = outcome(run.path)
    ftune("resume", "--ckpt", run.checkpoint(1), "--overwrite")
    assert outcome(run.path) == unbroken


@pytest.mark.parametrize("strategy", ["replicate", "shard"])
@pytest.mark.parametrize("tied", [True, False])
def test_two_ranks_train_them_as_one_does(tied, strategy, tmp_path):
    run = run_with_tokens(tmp_path, save_model(tmp_path / "model", tie_word_embeddings=tied))
    alone = run.train().weights()
    run.train("--overwrite", "--distributed.ranks=2", f"--distributed.strategy={strategy}")
    for name, rows in run.weights().items():
        assert not name.endswith(ROWS_OF) or torch.allclose(rows, alone[name], atol=1e-5)


def test_a_model_learns_to_reply_with_one_wherever_it_is_served(tmp_path):
    run = run_with_tokens(tmp_path, save_model(tmp_path / "model"))
    run.train("--step_scheduler.max_steps=90")
    prompt, reply = ROWS[0].values()
    assert ftune("generate", "--ckpt", run.path, "--prompt", prompt).stdout == reply + "\n"
    ftune("export", "--ckpt", run.path, "--to", tmp_path / "m.gguf")
    with llama_server(tmp_path / "m.gguf") as server:
        assert server.reply([{"role": "user", "content": prompt}]) == reply

    again = [f"--model.adapter={run.final}", "--lora=false", f"--output_dir={tmp_path / 'again'}"]
    assert "2 rows of embed_tokens" in run.train(*again).log
    assert (
        "Merge it first" in run.train(*again, "--overwrite", "--model.add_tokens=<x>", status=2).log
    )


def resized_by_hand(folder, from_mean=True, spare=0, moved=0.0):
    model = save_model(folder, spare)
    tokenizer, loaded = AutoTokenizer.from_pretrained(model), peer.load(model)
    known = len(tokenizer)
    tokenizer.add_tokens(NEW)
    if not spare:
        loaded.resize_token_embeddings(len(tokenizer), mean_resizing=from_mean)
    rows = loaded.get_input_embeddings().weight.data[known:]
    rows.copy_(0 * rows if spare else rows + moved * torch.randn_like(rows))
    for part in (tokenizer, loaded):
        part.save_pretrained(model)
    return model


@pytest.mark.parametrize("template", ["auto", "none"])
@pytest.mark.parametrize(
    ("how", "status"),
    [({}, 2), ({"spare": 5}, 2), ({"from_mean": False}, 0)],
    ids=["the mean", "spare rows", "noise"],
)
def test_tokens_that_were_added_and_never_trained_are_noticed(how, status, template, tmp_path):
    run = run_with_tokens(tmp_path, resized_by_hand(tmp_path / "model", **how))
    words = ["--overwrite", f"--dataset.chat_template={template}"]
    notice = run.train(*words, "--model.add_tokens=[]", status=status).log
    assert f"model.add_tokens: {json.dumps(NEW, separators=',:')}" in notice
    assert "2 rows of embed_tokens" in run.train(*words).log
    assert "never trained" not in run.log


def test_tokens_that_training_moved_only_a_little_are_not(tmp_path):
    run = run_with_tokens(tmp_path, resized_by_hand(tmp_path / "model", moved=1e-3))
    assert "never trained" not in run.train("--model.add_tokens=[]").log


def test_mistakes_in_the_list_are_named(tmp_path):
    run = run_with_tokens(tmp_path, save_model(tmp_path / "model"))
    assert "none twice" in run.train("--model.add_tokens=[a, a]", status=2).log
    assert 'spells " no"' in run.train("--model.add_tokens=[Ġno]", status=2).log
    assert "<typo>, which no training example" in run.train("--model.add_tokens=<typo>").log
    assert "can't follow" in run.resume("--model.add_tokens=<other>", status=2).log
