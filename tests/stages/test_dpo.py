"""DPO's losses and gradients against TRL's, its runs, and its rows."""

import json
import math
import shutil
from hashlib import sha256
from pathlib import Path
from typing import Any

import pytest
import torch
import yaml
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer
from trl import DPOConfig, DPOTrainer
from trl.experimental.cpo import CPOConfig, CPOTrainer
from trl.experimental.orpo import ORPOConfig, ORPOTrainer

import peer
import preferences
from data.probed_model import chat
from preferences import LAST_ROWS, TRL_SETTINGS, Row, make_run, pairs
from ranks import STRATEGIES, assert_same_steps, layout
from runs import DEVICES, Run, ftune, outcome, write_rows


@pytest.fixture(scope="module")
def model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return preferences.save_model(tmp_path_factory.mktemp("model"))


def six_steps(folder: Path, model: Path, /, **sections: Any) -> Run:
    return make_run("dpo", folder, model, pairs(), **sections)


def trainer_for(policy: Any, model: Path, folder: Path, dpo: Row) -> Any:
    given = {
        "train_dataset": Dataset.from_list(pairs()),
        "processing_class": AutoTokenizer.from_pretrained(model),
    }
    settings = TRL_SETTINGS | {"output_dir": folder} | dpo
    if dpo["loss_type"] == "orpo":
        del settings["loss_type"]
        return ORPOTrainer(policy, ORPOConfig(**settings), **given)
    if dpo["loss_type"] == "simpo":
        return CPOTrainer(policy, CPOConfig(**{"cpo_alpha": 0} | settings), **given)
    return DPOTrainer(policy, peer.load(model), DPOConfig(**settings), **given)


LOSSES = {
    "sigmoid": {},
    "sigmoid_norm": {"beta": 2},
    "hinge": {"beta": 0.3},
    "ipo": {},
    "robust": {"label_smoothing": 0.2},
    "apo_zero": {},
    "apo_down": {},
    "orpo": {"beta": 0.5},
    "simpo": {"beta": 2},
    "simpo, smoothed": {"loss_type": "simpo", "label_smoothing": 0.1, "cpo_alpha": 0.5},
    "added sft": {"loss_type": ["sigmoid", "sft"], "loss_weights": [0.8, 0.3]},
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("loss", LOSSES)
def test_each_loss_has_trls_value_and_gradient(
    model: Path, loss: str, device: str, tmp_path: Path
) -> None:
    dpo = {"loss_type": loss} | LOSSES[loss]
    run = preferences.train_to_last_step(six_steps(tmp_path, model, device=device, dpo=dpo))
    policy = preferences.before_last_step(run)
    trainer = trainer_for(policy, model, tmp_path / "trl", dpo)
    batch = trainer.data_collator([trainer.train_dataset[i] for i in LAST_ROWS])
    preferences.assert_same_last_step(run, policy, trainer.compute_loss(policy, batch))

    # A margin is a difference of sums near -200, which fp32 itself rounds by more than 1e-5.
    if reference := getattr(trainer, "ref_model", None):
        reference.double()
    trainer.compute_loss(policy.double(), batch)
    stored = getattr(trainer, "_stored_metrics", None) or trainer._metrics
    theirs = stored["train"] or stored["eval"]
    for ours, name in [("reward_accuracy", "accuracies"), ("reward_margin", "margins")]:
        assert run.metrics(ours)[-1] == pytest.approx(theirs[f"rewards/{name}"][-1], abs=1e-5)
    keeps_reference = (run.checkpoint(2) / "reference.safetensors").exists()
    assert keeps_reference == (dpo["loss_type"] not in ["orpo", "simpo"])


def test_a_run_from_an_adapter_has_trls_losses_in_each_epoch(model: Path, tmp_path: Path) -> None:
    torch.manual_seed(1)
    settings = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    start = tmp_path / "adapter"
    get_peft_model(peer.load(model), settings).save_pretrained(start)
    run = six_steps(tmp_path, start).train()

    config = DPOConfig(
        output_dir=tmp_path / "trl",
        per_device_train_batch_size=4,
        num_train_epochs=2,
        learning_rate=1e-3,
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        **TRL_SETTINGS,
    )
    trainer = DPOTrainer(
        peer.load(model, start, trainable=True),
        args=config,
        train_dataset=Dataset.from_list(pairs()),
        processing_class=AutoTokenizer.from_pretrained(model),
    )
    trainer.train()
    logged = [line for line in trainer.state.log_history if "loss" in line]
    for ours, theirs, tolerance in [
        ("loss", "loss", {"abs": 1e-5}),
        ("reward_margin", "rewards/margins", {"abs": 1e-4}),
        ("grad_norm", "grad_norm", {"rel": 1e-4}),
    ]:
        assert run.metrics(ours) == pytest.approx([line[theirs] for line in logged], **tolerance)
    assert run.metrics("reward_accuracy")[1:] == [line["rewards/accuracies"] for line in logged[1:]]
    assert run.metrics("loss")[-1] < 0.6


def test_only_targets_count_and_a_prompt_is_computed_once(model: Path, tmp_path: Path) -> None:
    rows = [row | {"chosen": chat("", "one", "two", "three")[1:]} for row in pairs(4)]
    run = make_run("dpo", tmp_path, model, rows, dpo={"loss_type": "sft"})
    examples = preferences.inspect(run)[0]
    first = run.train().metrics()[0]

    policy, total, targets = peer.load(model), 0.0, 0
    for example in examples[::2]:
        ids, labels = (torch.tensor([example[key]]) for key in ["input_ids", "labels"])
        total += policy(ids, labels=labels).loss.item() * int((labels >= 0).sum())
        targets += int((labels >= 0).sum())
    assert first["loss"] == pytest.approx(total / targets, abs=1e-5)
    prompts = sum(example["labels"].count(-100) + 1 for example in examples[1::2])
    assert first["tokens"] == sum(len(example["input_ids"]) for example in examples) - prompts


@pytest.mark.parametrize("device", DEVICES)
def test_a_run_resumes_evaluates_and_says_what_it_was(
    model: Path, device: str, tmp_path: Path
) -> None:
    sections = {
        "model": {"precision": "auto", "quantization": "nf4"},
        "dataset": {"shuffle": True},
        "validation_dataset": {"fraction": 0.25},
    }
    run = six_steps(tmp_path, model, device=device, lora={}, **sections).train()
    ftune("resume", "--ckpt", run.checkpoint(2), "--output_dir", tmp_path / "branch")
    assert outcome(tmp_path / "branch") == outcome(run.path)
    card = (run.final / "README.md").read_text()
    assert "on preferences (DPO)" in card and "9 pairs" in card
    assert "validation pairs ranked right" in card and "val accuracy" in run.log

    def scores(*words: Any) -> Any:
        return json.loads(ftune("eval", run.recipe, "--json", *words).stdout)

    assert scores()["val_loss"] == pytest.approx(math.log(2))
    fields = ["val_loss", "val_reward_accuracy", "val_reward_margin"]
    last = {field: run.metrics(field)[-1] for field in fields}
    assert scores("--ckpt", run.path) == pytest.approx(last, rel=1e-5)
    alone = shutil.copytree(run.final, tmp_path / "alone")
    refusal = ftune("eval", run.recipe, "--ckpt", alone, status=2).stderr
    assert "lacks the reference policy" in refusal
    as_sft = ["--dpo=false", "--dataset.columns={completion: chosen}"]
    assert "can't turn from DPO to SFT" in run.resume(*as_sft, status=2).log
    assert run.metrics("loss")[0] == pytest.approx(math.log(2), abs=1e-12)


def test_the_reference_scores_each_example_once(model: Path, tmp_path: Path) -> None:
    """After an epoch its weights can be ruined, and the run goes on as before."""
    run = six_steps(tmp_path, model, step_scheduler={"ckpt_every_steps": 3}).train()
    file = run.checkpoint(3) / "reference.safetensors"
    state = load_file(file)
    state["model.norm.weight"].zero_()
    save_file(state, file)
    manifest = json.loads(file.with_name("manifest.json").read_text())
    digest = sha256(file.read_bytes()).hexdigest()
    manifest["files"][file.name] = {"bytes": file.stat().st_size, "sha256": digest}
    del manifest["sha256"]
    manifest["sha256"] = sha256(json.dumps(manifest, indent=2).encode()).hexdigest()
    file.with_name("manifest.json").write_text(json.dumps(manifest, indent=2) + "\n")
    ftune("resume", "--ckpt", run.checkpoint(3), "--output_dir", tmp_path / "branch")
    assert outcome(tmp_path / "branch")["metrics"] == outcome(run.path)["metrics"]


def test_other_rows_get_other_reference_scores(model: Path, tmp_path: Path) -> None:
    still = {"optimizer": {"lr": 1e-12}, "step_scheduler": {"ckpt_every_steps": 3}}
    run = six_steps(tmp_path, model, **still).train()
    write_rows(run.data, pairs()[::-1])
    words = ["--output_dir", tmp_path / "branch", "--allow_changed_data"]
    ftune("resume", "--ckpt", run.checkpoint(3), *words)
    losses = [line["loss"] for line in outcome(tmp_path / "branch")["metrics"]]
    assert losses == pytest.approx([math.log(2)] * 6, abs=1e-5)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_ranks_take_the_steps_of_one(model: Path, strategy: str, tmp_path: Path) -> None:
    sections = {
        "dpo": {"loss_type": ["sigmoid", "orpo"]},
        "step_scheduler": {"local_batch_size": 1},
        "validation_dataset": {"fraction": 0.25},
    }
    alone = six_steps(tmp_path / "alone", model, **sections).train()
    shared = six_steps(tmp_path / "shared", model, **sections).train(*layout(2, strategy))
    assert_same_steps(shared, alone.metrics())
    ftune("resume", "--ckpt", shared.checkpoint(2), "--output_dir", tmp_path / "branch")
    assert outcome(tmp_path / "branch") == outcome(shared.path)


def test_a_pair_that_is_not_finite_is_skipped_and_named(tmp_path: Path) -> None:
    model = preferences.save_model(tmp_path / "model", tie_word_embeddings=False)
    weights = load_file(model / "model.safetensors")
    (poison,) = AutoTokenizer.from_pretrained(model).encode("~", add_special_tokens=False)
    weights["model.embed_tokens.weight"][poison] = math.inf
    save_file(weights, model / "model.safetensors")
    rows = pairs()
    rows[5]["rejected"][0]["content"] = "~ no"
    run = make_run("dpo", tmp_path, model, rows, lora={}).train()
    assert run.metrics("skipped") == [False, True, False] * 2
    assert "for train.jsonl:6\n" in run.log


def test_init_counts_pairs(model: Path, tmp_path: Path) -> None:
    data = write_rows(tmp_path / "pairs.jsonl", pairs(40))
    text = ftune("init", "--model", model, "--data", data, "--dpo", "--device=cpu").stdout
    assert "ftune dpo recipe.yaml" in text and "on 36 pairs" in text
    assert yaml.safe_load(text)["step_scheduler"]["global_batch_size"] == 2


def inspect(
    folder: Path, model: Path, rows: list[Row], status: int = 0, **sections: Any
) -> tuple[Any, str]:
    examples, log = preferences.inspect(Run(folder, model, rows, dpo={}, **sections), status)
    return preferences.tokens(examples), log


WHOLE = {"chosen": chat("a", "b"), "rejected": chat("a", "c")}
TEXTS = {"prompt": "a", "chosen": "b", "rejected": "c"}
SHAREGPT = {
    "conversations": [{"from": "human", "value": "a"}],
    "chosen": {"from": "gpt", "value": "b"},
    "rejected": {"from": "gpt", "value": "c"},
}
OPENAI = {
    "input": {"messages": chat("a"), "tools": [], "parallel_tool_calls": True},
    "preferred_output": chat("a", "b")[1:],
    "non_preferred_output": chat("a", "c")[1:],
}


def test_a_pair_is_two_completion_rows_however_it_is_written(model: Path, tmp_path: Path) -> None:
    sides = [{"prompt": "a", "completion": reply} for reply in "bc"]
    expected = preferences.tokens(preferences.inspect(Run(tmp_path, model, sides))[0])
    rows = [
        TEXTS,
        WHOLE,
        WHOLE | {"prompt": "a", "score_chosen": 5, "score_rejected": 1},
        WHOLE | {"prompt": chat("a")},
        WHOLE | {"prompt": "a", "messages": WHOLE["chosen"]},
        SHAREGPT,
        OPENAI,
        {"instruction": "a", "input": "", "output": "d", "chosen": "b", "rejected": "c"},
    ]
    for row in [WHOLE, SHAREGPT, OPENAI]:  # As a table's cells hold them.
        rows.append({key: json.dumps(value) for key, value in row.items()})
    examples, log = inspect(tmp_path, model, rows)
    assert examples == expected * len(rows) and "warning" not in log

    renamed = {"columns": {"prompt": "q", "chosen": "better", "rejected": "worse"}}
    row = {"q": "a", "better": "b", "worse": "c"}
    examples, log = inspect(tmp_path, model, [row], dataset=renamed)
    assert examples == expected and "warning" not in log


def test_plain_texts_share_the_words_that_they_begin_with(model: Path, tmp_path: Path) -> None:
    plain = {"dataset": {"chat_template": "none"}}
    whole = {"chosen": "one two three", "rejected": "one two thirty"}
    parted = {"prompt": "one two", "chosen": " three", "rejected": " thirty"}
    found, expected = (inspect(tmp_path, model, [row], **plain)[0] for row in (whole, parted))
    assert found == expected
    assert "chat_template: none" in inspect(tmp_path, model, [whole], status=2)[1]


@pytest.mark.parametrize(
    ("too_long", "count"),
    [("drop", "1 row longer than"), ("truncate", "1 row whose two replies are the same within")],
)
def test_a_pair_is_dropped_whole(model: Path, too_long: str, count: str, tmp_path: Path) -> None:
    long = {"chosen": "c " * 200 + "a", "rejected": "c " * 200 + "b"}
    rows = [TEXTS, TEXTS | {"rejected": "b"}, TEXTS | long]
    sections = {"dataset": {"too_long": too_long}, "model": {"max_seq_length": 64}}
    examples, log = preferences.inspect(Run(tmp_path, model, rows, dpo={}, **sections))
    kept = [(example["source"], example["reply"]) for example in examples]
    assert kept == [("train.jsonl:1", "chosen"), ("train.jsonl:1", "rejected")]
    assert "1 row whose two replies are the same (train.jsonl:2)" in log and count in log


@pytest.mark.parametrize(
    ("row", "words", "problem"),
    [
        ({"prompt": "a", "completion": "b"}, [], "expected chosen and rejected"),
        ({"prompt": "a", "completion": "b", "label": True}, [], "run `ftune kto`"),
        ({"question": "a", "chosen": "b", "rejected": "c"}, [], "columns: {prompt: question}"),
        ({"messages": chat("a", "d"), "chosen": "b", "rejected": "c"}, [], "ends with a reply"),
        (TEXTS | {"images": ["a.png"]}, [], "this model takes none"),
        (TEXTS, ["--dataset.train_on=all"], "must be assistant or last_turn"),
        (TEXTS, ["--dpo.beta=0"], "expected a number above 0"),
        (TEXTS, ["--dpo.loss_type=[sft, sft]"], "has a loss twice"),
        (TEXTS, ["--dpo.loss_weights=[1, 2]"], "give each loss one weight"),
        (TEXTS, ["--grpo.beta=1"], "has a grpo section"),
    ],
)
def test_what_is_no_preference_run_is_refused(
    model: Path, row: Row, words: list[str], problem: str, tmp_path: Path
) -> None:
    assert problem in make_run("dpo", tmp_path, model, [row]).train(*words, status=2).log


@pytest.mark.parametrize("row", [TEXTS, SHAREGPT, OPENAI])
def test_sft_names_the_command_for_pairs(model: Path, row: Row, tmp_path: Path) -> None:
    assert "`ftune dpo`" in Run(tmp_path, model, [row]).train(status=2).log


def test_smoothing_that_no_loss_reads_gets_a_notice(model: Path, tmp_path: Path) -> None:
    run = six_steps(tmp_path, model, dpo={"label_smoothing": 0.1})
    assert "dpo.label_smoothing has no effect" in preferences.inspect(run)[1]


def test_a_run_from_a_result_asks_as_that_did(model: Path, tmp_path: Path) -> None:
    wording = {"system_prompt": "Hm.", "prompt_pattern": "Say {text}"}
    first = Run(tmp_path / "first", model, [{"text": "a", "completion": "b"}], dataset=wording)
    worded = [TEXTS | {"prompt": "Say a", "system": "Hm."}]
    expected = inspect(tmp_path, model, worded)[0]
    assert inspect(tmp_path, first.train().final, [TEXTS])[0] == expected
