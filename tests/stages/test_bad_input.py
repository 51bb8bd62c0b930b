"""Bad input gives status 2 and one message, before anything is written."""

import json
import shutil

import pytest
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

import peer
from runs import Run, ftune, token_rows, write_rows


@pytest.fixture
def model(tmp_path):
    return peer.save_random_model(tmp_path / "model")


@pytest.fixture
def run(model, tmp_path):
    return Run(tmp_path, model, token_rows(4, peer.VOCABULARY))


def assert_refused(run, *parts, words=()):
    log = run.train(*words, status=2).log
    assert log.count("error:") == 1, log
    message = log[log.index("error:") :]
    assert all(str(part) in message for part in parts), message
    assert "frame #" not in log
    assert not run.path.exists()


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("words", "parts"),
    [
        (["--optimizer.lr=fast"], ["optimizer.lr", "expected"]),
        (["--optimiser.lr=1"], ["optimiser", "optimizer"]),
        (["--lora.targets=[q_proj, in_proj]"], ['"in_proj"', "gate_proj"]),
        (["--lora.targets=[embed_tokens]"], ["lora.also_train"]),
        (["--lora.targets=*_prj"], ['"*_prj", which matches nothing']),
        (["--lora.exclude=[o_prj]"], ["lora.exclude", 'Did you mean "o_proj"']),
        (["--lora.exclude=*_proj"], ["lora.exclude takes every module"]),
        (["--lora.also_train=[lm_haed]"], ['Did you mean "lm_head"']),
        (["--device=cuda:99"], ["cuda:99"]),
        (["--dataset.path=nowhere.jsonl"], ["nowhere.jsonl"]),
        (["--model.max_seq_length=2", "--dataset.too_long=error"], ["train.jsonl:1"]),
    ],
)
def test_a_bad_setting(run, words, parts):
    assert_refused(run, *parts, words=words)


def test_a_bad_recipe(run):
    run.recipe.write_text("model:\n  name: x\n  max_seq_lenght: 5\n")
    assert_refused(run, "recipe.yaml:3", "max_seq_length")


def test_a_bad_row(run):
    write_rows(run.data, [{"input_ids": [1, 2]}, {"input_ids": [1, peer.VOCABULARY]}])
    assert_refused(run, "train.jsonl:2", "token id 131", "Mend")


@pytest.mark.parametrize(
    ("changes", "parts"),
    [
        ({"model_type": "gpt2"}, ['model_type is "gpt2"', "qwen3"]),
        ({"rope_parameters": {"rope_type": "dynamic"}}, ['rope_parameters.rope_type is "dynamic"']),
        ({"partial_rotary_factor": 0.5}, ["partial_rotary_factor"]),
        ({"quantization_config": {"quant_method": "gptq"}}, ["quantization_config"]),
        ({"attention_dropout": 0.1}, ["attention_dropout"]),
        ({"hidden_act": "relu"}, ['hidden_act is "relu"']),
        ({"hidden_size": "64"}, ["hidden_size", "whole number"]),
        ({"num_key_value_heads": 3}, ["num_key_value_heads"]),
    ],
)
def test_an_unsupported_config(run, model, changes, parts):
    edit_json(model / "config.json", **changes)
    assert_refused(run, model / "config.json", *parts)


@pytest.mark.parametrize(
    ("changes", "parts"),
    [
        ({"intermediate_size": 104}, ["gate_proj.weight", "[96, 64]", "[104, 64]"]),
        ({"num_hidden_layers": 3}, ["no tensor model.layers.2."]),
        ({"num_hidden_layers": 1}, ["no place for the tensor model.layers.1."]),
        ({"tie_word_embeddings": False}, ["no tensor lm_head.weight"]),
    ],
)
def test_weights_that_do_not_fit_the_config(run, model, changes, parts):
    edit_json(model / "config.json", **changes)
    assert_refused(run, model / "model.safetensors", *parts)


@pytest.mark.parametrize("kept", [0, 100, -1])
def test_a_weight_file_cut_short(run, model, kept):
    file = model / "model.safetensors"
    file.write_bytes(file.read_bytes()[:kept])
    assert_refused(run, file, "cut short", "again")


def test_missing_weights(run, model):
    (model / "model.safetensors").unlink()
    assert_refused(run, model, "model.safetensors")
    peer.save_random_model(model, shard_size="100KB")
    shard = next(model.glob("model-00002-*"))
    shard.unlink()
    assert_refused(run, shard, "missing")


def test_an_index_cannot_name_files_outside_its_folder(run, model, tmp_path):
    (model / "model.safetensors").rename(tmp_path / "elsewhere.safetensors")
    index = model / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"model.norm.weight": "../elsewhere.safetensors"}}))
    assert_refused(run, index, "a file beside it")


def test_a_header_that_is_nested_without_end(run, model):
    header = b'{"a": ' + b"[" * 10**6 + b"]" * 10**6 + b"}"
    (model / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    assert_refused(run, model / "model.safetensors", "nested too deeply")


@pytest.mark.parametrize("table", ["model.embed_tokens.weight", "lm_head.weight"])
def test_chat_tokens_that_a_base_model_never_met(smollm, table, tmp_path):
    model = peer.save_random_model(tmp_path / "base", vocab_size=49152, tie_word_embeddings=False)
    for name in ["tokenizer.json", "tokenizer_config.json"]:
        shutil.copy(smollm / name, model)
    weights = load_file(model / "model.safetensors")
    weights[table][2:4] = 0  # <|im_end|> and its neighbour.
    save_file(weights, model / "model.safetensors")
    run = Run(tmp_path, model, [{"prompt": "Hello", "completion": "Hi"}], lora={})

    assert_refused(run, "uses <|im_end|> which", "lora.also_train: [model.embed_tokens, lm_head]")
    run.train("--lora.also_train=[model.embed_tokens, lm_head]")
    assert run.weights()["base_model.model.lm_head.weight"][2].any()


def test_a_model_too_large_for_the_machine(run, model):
    edit_json(model / "config.json", intermediate_size=2**30)
    assert_refused(run, "needs at least", "smaller model")


def test_a_budget_too_small_for_any_model(run):
    run.train("--memory.budget=16MiB", status=2)
    assert "No model would fit, as the libraries alone take" in run.log


def test_an_adapter_whose_names_do_not_match(run, model, tmp_path):
    get_peft_model(peer.load(model), LoraConfig()).save_pretrained(tmp_path / "adapter")
    file = tmp_path / "adapter/adapter_model.safetensors"
    weights = load_file(file)
    words = ["--model.adapter", file.parent]
    save_file({name.replace("model.model.", "model."): w for name, w in weights.items()}, file)
    assert_refused(run, file, "no tensor base_model.model.model.layers.0", words=words)
    save_file(weights | {"spare": next(iter(weights.values())).clone()}, file)
    assert_refused(run, file, "no place for the tensor spare", words=words)


@pytest.mark.parametrize(
    "changes", [{"use_dora": True}, {"lora_bias": True}, {"init_lora_weights": "pissa"}]
)
def test_a_variant_of_lora(run, model, changes, tmp_path):
    get_peft_model(peer.load(model), LoraConfig()).save_pretrained(tmp_path / "adapter")
    config = tmp_path / "adapter/adapter_config.json"
    edit_json(config, **changes)
    assert_refused(run, config, *changes, words=["--model.adapter", config.parent])


@pytest.mark.parametrize("words", [[], ["train"], ["sft"], ["generate"], ["sft", "nowhere.yaml"]])
def test_a_bad_command_line(words):
    assert ftune(*words, status=2).stderr.startswith("error: ")
