"""A result carries its settings, and every way of using it follows them."""

import json
import os
import shutil
from itertools import takewhile

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

import cards
import peer
from data.small_model import make_model
from data.test_thinking import PLAIN, REASONED, switched
from peer_bitsandbytes import without_cpu_shortcuts
from runs import Run, ftune, logits, read_rows, token_rows, write_rows

TEMPLATE = (
    " {{ tone | default('') }}{% for message in messages %}<|turn|>{{ message.role }}\n"
    "{{ message.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
SYSTEM = "Say {{ 'yes' }} \"or\" no %} #}\n\\ é"
WORDING = {
    "system_prompt": SYSTEM,
    "template_args": {"tone": "dry"},
    "prompt_pattern": 'Spam? {{"{ text }"}}',
    "columns": {"completion": "label"},
}
# The first reply has a special token that isn't a stop.
ROWS = [{"text": "Hello!", "label": "no<s>no"}, {"text": "win", "label": "yes"}]
LENGTH_REWARD = {"num_generations": 2, "rewards": [{"type": "length", "target": 2}]}


def rendered(text, system=SYSTEM, tone="dry"):
    opening = f"<|turn|>system\n{system}<|end|>\n" if system else ""
    return f" {tone}{opening}<|turn|>user\n{text}<|end|>\n<|turn|>assistant\n"


def save_chat_model(folder):
    """Like a base model's, its stop ids lack the template's end of turn."""
    vocabulary = len(make_model(folder, template=TEMPLATE).peer)
    # With AVX-512, bitsandbytes takes only rows that are whole blocks of 64.
    sizes = {"vocab_size": vocabulary, "intermediate_size": 128}
    return peer.save_random_model(folder, **sizes, bos_token_id=0, eos_token_id=1)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def run(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return Run(
        folder,
        base,
        ROWS,
        model={"quantization": "nf4"},
        lora={"rank": 8, "rslora": True},
        dataset=WORDING,
        validation_dataset={"path": str(folder / "train.jsonl")},
        step_scheduler={"global_batch_size": 2, "max_steps": 40},
        optimizer={"lr": 1e-2},
    ).train()


@pytest.fixture
def alone(run, tmp_path):
    """The run's final/, away from the run."""
    return shutil.copytree(run.final, tmp_path / "alone")


def prompts_of(folder, model, rows, *words, **sections):
    later = Run(folder, model, rows, **sections)
    examples = read_rows(ftune("inspect", later.recipe, "--json", *words).stdout)
    decode = AutoTokenizer.from_pretrained(model).decode
    unlabelled = (len(list(takewhile((-100).__eq__, example["labels"]))) for example in examples)
    return [decode(one["input_ids"][:size]) for one, size in zip(examples, unlabelled, strict=True)]


def reply(*words, prompt="Hello!"):
    return ftune("generate", *words, "--prompt", prompt, "--device=cpu").stdout


def val_loss(*words):
    return json.loads(ftune("eval", *words, "--json").stdout)["val_loss"]


def test_generate_words_the_prompt_stops_at_the_turn_and_hides_nothing_else(run, alone):
    for words in (["--ckpt", run.path], ["--ckpt", alone], ["--model", alone]):
        assert reply(*words) == "no<s>no\n"
    assert reply("--model", alone, prompt="win") == "yes\n"


def test_generate_can_be_told_another_wording(alone):
    def short(*words, prompt="Hello!"):
        return reply(
            "--model", alone, "--max_new_tokens=8", "--temperature=3", *words, prompt=prompt
        )

    assert short("--prompt_pattern", "", prompt='Spam? {"Hello!"}') == short()
    assert len({short(), short("--system_prompt", ""), short("--prompt_pattern", "{a}")}) == 3


def test_the_cards_code_gives_the_same_replies_on_four_bits(alone, tmp_path, monkeypatch):
    without_cpu_shortcuts(monkeypatch)
    printed, names = cards.run_code(alone)
    assert (printed, names["reply"]("win")) == ("no<s>no\n", "yes")
    ids = list(range(4, 40))
    expected = peer.logits(names["model"], ids)
    torch.testing.assert_close(logits(alone, ids, tmp_path), expected, atol=1e-3, rtol=0)


def test_a_result_by_itself_merges_with_all_its_settings(alone, tmp_path):
    merged = tmp_path / "merged"
    ftune("export", "--ckpt", alone, "--to", merged, "--merge", "--device=cpu")
    assert reply("--model", merged) == cards.run_code(merged)[0] == "no<s>no\n"
    assert "dequantized 4-bit" in (merged / "README.md").read_text()
    assert json.loads((merged / "generation_config.json").read_text())["eos_token_id"] == [1, 3]


def test_an_export_of_a_result_is_that_result(alone, tmp_path):
    ftune("export", "--ckpt", alone, "--to", tmp_path / "again")
    files = {file.name: file.read_bytes() for file in (tmp_path / "again").iterdir()}
    assert files == {file.name: file.read_bytes() for file in alone.iterdir()}


def test_the_exported_template_has_defaults_that_a_caller_can_override(run, tmp_path):
    def render(folder, *messages, **arguments):
        messages = [*messages, {"role": "user", "content": "hi"}]
        return AutoTokenizer.from_pretrained(folder).apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False, **arguments
        )

    assert render(run.final) == render(run.checkpoint(40)) == rendered("hi")
    own = {"role": "system", "content": "mine"}
    assert render(run.final, own, tone="warm") == rendered("hi", "mine", "warm")
    ftune("export", "--ckpt", run.path, "--to", tmp_path / "other", "--dataset.system_prompt=new")
    assert render(tmp_path / "other") == rendered("hi", "new")


def test_eval_runs_on_the_adapters_own_base_and_bits(run, base, alone, tmp_path):
    other = peer.save_random_model(tmp_path / "other", "qwen2")
    sections = {
        "dataset": {"columns": WORDING["columns"]},
        "validation_dataset": {"path": str(run.data)},
    }
    bare = Run(tmp_path, other, ROWS, **sections)
    trained = pytest.approx(run.metrics("val_loss")[-1], rel=1e-5)
    assert val_loss(bare.recipe, "--ckpt", alone) == trained
    assert val_loss(bare.recipe, "--model.name", alone) == trained
    assert val_loss(bare.recipe, "--model.name", base, "--model.adapter", alone) == trained
    assert val_loss(bare.recipe, "--ckpt", alone, "--model.quantization=none") != trained
    ftune("eval", bare.recipe, "--ckpt", alone, "--model.name", other, status=2)


def test_a_later_run_inherits_what_its_rows_have_a_place_for(alone, tmp_path):
    def prompts(rows, *words, **sections):
        return prompts_of(tmp_path, alone, rows, *words, **sections)

    worded = 'Spam? {"a"}'
    assert prompts([{"text": "a", "completion": "b"}]) == [rendered(worded)]
    assert prompts([{"text": "a"}], grpo=LENGTH_REWARD) == [rendered(worded)]
    pair = [{"prompt": "a", "completion": "b"}]
    assert prompts(pair) == [rendered(worded)]
    assert prompts(pair, "--dataset.system_prompt=new") == [rendered(worded, "new")]
    typed = ["--dataset.system_prompt", "", "--dataset.prompt_pattern=null"]
    assert prompts(pair, *typed) == [rendered("a", "")]
    declined = {"system_prompt": "", "prompt_pattern": "", "template_args": {"tone": "warm"}}
    assert prompts(pair, dataset=declined) == [rendered("a", "", "warm")]
    assert "dry" not in prompts([{"text": "Only text."}])[0]


@pytest.mark.parametrize("rows", [[{"text": "a", "completion": "b"}], [{"text": "Only text."}]])
def test_a_later_result_has_the_settings_once(alone, rows, tmp_path):
    later = Run(tmp_path, alone, rows).train()
    for name in ["ftune_settings.json", "chat_template.jinja"]:
        assert (later.final / name).read_text() == (alone / name).read_text()
    recorded = yaml.safe_load((later.path / "recipe.yaml").read_text())
    assert recorded["model"]["quantization"] == "nf4"
    assert recorded["dataset"]["system_prompt"] == (SYSTEM if "completion" in rows[0] else None)
    later.resume("--step_scheduler.max_steps=2")


def test_what_all_rows_say_themselves_is_a_setting_too(base, tmp_path):
    def settings(name, *rows, **dataset):
        final = Run(tmp_path / name, base, rows, dataset=dataset).train().final
        record = json.loads((final / "ftune_settings.json").read_text())
        return [record[key] for key in ["system_prompt", "template_args", "prompt_pattern"]]

    row = {
        "system": "Hm.",
        "prompt": "a",
        "completion": "b",
        "chat_template_kwargs": {"tone": "dry"},
    }
    assert settings("same", row, row | {"prompt": "c"}) == ["Hm.", {"tone": "dry"}, None]
    other = row | {"system": "No.", "chat_template_kwargs": {"tone": "warm"}}
    assert settings("mixed", row, other) == [None, {}, None]
    asked = prompts_of(tmp_path, tmp_path / "same/run/final", [{"prompt": "a", "completion": "b"}])
    assert asked == [rendered("a", "Hm.")]


def test_generate_asks_as_a_format_did_that_has_words_of_its_own(base, tmp_path):
    rows = [{"instruction": "Hello!", "output": "yes"}, {"instruction": "win", "output": "no"}]
    steps = {"global_batch_size": 2, "max_steps": 30}
    sections = {"step_scheduler": steps, "optimizer": {"lr": 1e-2}}
    run = Run(tmp_path, base, rows, dataset={"chat_template": "none"}, **sections).train()
    assert reply("--model", run.final) == cards.run_code(run.final)[0] == "yes\n"
    later = [{"instruction": "a", "input": "b", "output": "c"}, {"prompt": "a", "completion": "c"}]
    assert [prompts_of(tmp_path / "later", run.final, [row]) for row in later] == [
        ["<s>### Instruction:\na\n\n### Input:\nb\n\n### Response:\n"],
        ["<s>### Instruction:\na\n\n### Response:\n"],
    ]


def test_thinking_that_a_run_turned_off_is_no_bar_to_reasoning_later(base, tmp_path):
    dataset = {"chat_template": switched("true")}
    first = Run(tmp_path / "first", base, [PLAIN], dataset=dataset).train()
    later = Run(tmp_path / "later", first.final, [REASONED]).train()
    switches = [
        json.loads((run.final / "ftune_settings.json").read_text())["template_args"]
        for run in (first, later)
    ]
    assert switches == [{"enable_thinking": False}, {}]


def test_eval_rounds_a_whole_model_only_when_told_to(run, tmp_path):
    merged = tmp_path / "merged"
    ftune("export", "--ckpt", run.path, "--to", merged, "--merge", "--device=cpu")
    loss = val_loss(run.recipe, "--ckpt", merged)
    rows = read_rows(ftune("inspect", run.recipe, "--json", "--validation").stdout)
    assert loss == pytest.approx(peer.mean_loss(peer.load(merged), rows), rel=1e-5)
    assert val_loss(run.recipe, "--ckpt", merged, "--model.quantization=nf4") != loss


def test_the_runs_recipe_stands_in_for_a_missing_record(run, base, tmp_path):
    older = shutil.copytree(run.path, tmp_path / "older", ignore=shutil.ignore_patterns("step_*"))
    (older / "final/ftune_settings.json").unlink()
    shutil.copy(base / "chat_template.jinja", older / "final")
    assert reply("--ckpt", older) == "no<s>no\n"
    ftune("export", "--ckpt", older, "--to", tmp_path / "exported")
    for name in ["ftune_settings.json", "chat_template.jinja"]:
        assert (tmp_path / "exported" / name).read_text() == (run.final / name).read_text()


def test_plain_text_and_a_pattern_of_two_columns(base, tmp_path):
    run = Run(
        tmp_path,
        base,
        [{"a": "Hello!", "b c": "Hello!", "completion": "yes"}],
        dataset={"chat_template": "none", "prompt_pattern": "{a} or {b c}\n"},
        step_scheduler={"global_batch_size": 1, "max_steps": 15},
        optimizer={"lr": 1e-2},
    ).train()
    assert cards.run_code(run.final)[0] == "yes\n"
    rows = write_rows(tmp_path / "rows.jsonl", [{"a": "Hello!", "b c": "Hello!"}])
    answer = ftune("generate", "--model", run.final, "--input", rows).stdout
    assert json.loads(answer)["reply"] == "yes"
    later = prompts_of(tmp_path / "later", run.final, [{"a": "1", "b c": "2", "completion": "3"}])
    assert later == ["<s>1 or 2\n"]


def test_rslora_is_exported_as_plain_lora(run):
    config = json.loads((run.final / "adapter_config.json").read_text())
    assert not config["use_rslora"]
    assert config["lora_alpha"] / config["r"] == pytest.approx(16 / 8**0.5)


@pytest.mark.parametrize("lora", [{}, False], ids=["adapter", "whole"])
def test_no_export_names_the_hub_cache(base, lora, tmp_path):
    commit = "c0ffee00" * 5
    snapshot = shutil.copytree(base, tmp_path / "hub/models--owner--model/snapshots" / commit)
    config = json.loads((snapshot / "config.json").read_text()) | {"_name_or_path": str(snapshot)}
    (snapshot / "config.json").write_text(json.dumps(config))
    offline = {"env": os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}}
    run = Run(tmp_path, snapshot, ROWS, lora=lora, dataset=WORDING).train(**offline)
    alone = shutil.copytree(run.final, tmp_path / "alone")
    ftune("export", "--ckpt", run.path, "--to", tmp_path / "plain", **offline)
    ftune("export", "--ckpt", alone, "--to", tmp_path / "merged", "--merge", **offline)
    for folder in [run.final, tmp_path / "plain", tmp_path / "merged"]:
        assert not [file for file in folder.iterdir() if bytes(tmp_path) in file.read_bytes()]
    if lora is not False:
        named = json.loads((alone / "adapter_config.json").read_text())
        assert (named["base_model_name_or_path"], named["revision"]) == ("owner/model", commit)


@pytest.mark.parametrize(
    "change", [{"stop_ids": ["a"]}, {"quantization": "nf5"}, {"format_version": 2}]
)
def test_a_damaged_record_is_refused_by_its_key(alone, change):
    file = alone / "ftune_settings.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    log = ftune("generate", "--model", alone, "--prompt=a", status=2).stderr
    assert f"{file}: {next(iter(change))} is" in log


def test_the_plan_counts_a_head_that_is_stored_apart_from_its_embedding(model, tmp_path):
    def planned_weights(folder):
        run = Run(tmp_path, folder, token_rows(2, peer.VOCABULARY))
        return json.loads(ftune("plan", run.recipe, "--json").stdout)["parts"]["weights"]

    untied = peer.save_random_model(tmp_path / "untied", tie_word_embeddings=False)
    expected = planned_weights(untied)
    shutil.copy(model / "config.json", untied)
    assert planned_weights(untied) == expected > planned_weights(model)


def test_eval_fails_if_the_loss_is_not_finite(model, tmp_path):
    broken = shutil.copytree(model, tmp_path / "broken")
    weights = load_file(broken / "model.safetensors")
    weights["model.norm.weight"][0] = torch.nan
    save_file(weights, broken / "model.safetensors")
    run = Run(
        tmp_path, broken, token_rows(4, peer.VOCABULARY), validation_dataset={"fraction": 0.5}
    )
    done = ftune("eval", run.recipe, "--json", status=1)
    assert not done.stdout and "isn't finite" in done.stderr
