"""DPO's losses and weights against TRL's, and its rows."""

import json
import math
import random
import shutil

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer
from trl import DPOConfig, DPOTrainer

import peer
from data.probed_model import chat
from data.small_model import make_model
from ranks import STRATEGIES, assert_same_steps, layout
from runs import DEVICES, Run, ftune, outcome, read_rows, write_rows

# It ends a reply with the stop token, as TRL would count anything after that too.
TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def words(draw):
    return " ".join(draw.choices(["one", "two", "three", "four"], k=draw.randint(1, 6)))


def pairs(count=12):
    draw = random.Random(0)
    rows = [{"prompt": chat(words(draw))} for _ in range(count)]
    for row in rows:
        for side, last in [("chosen", " yes"), ("rejected", " no")]:
            row[side] = [{"role": "assistant", "content": words(draw) + last}]
    return rows


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    vocabulary = len(make_model(folder, template=TEMPLATE).peer)
    return peer.save_random_model(folder, vocab_size=vocabulary, bos_token_id=0, eos_token_id=1)


def six_steps(folder, model, /, **sections):
    steps = {"global_batch_size": 4, "local_batch_size": 1, "num_epochs": 2, "ckpt_every_steps": 2}
    defaults = {"step_scheduler": steps, "optimizer": {"lr": 1e-3}, "dataset": {"shuffle": False}}
    run = Run(folder, model, pairs(), **defaults | sections)
    run.method = "dpo"
    return run


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("tuning", ["all weights", "adapter"])
def test_a_run_has_trls_losses(model, tuning, device, tmp_path):
    start, policy, reference = model, peer.load(model), peer.load(model)
    if tuning == "adapter":
        torch.manual_seed(1)
        settings = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
        start = tmp_path / "adapter"
        get_peft_model(policy, settings).save_pretrained(start)
        policy, reference = peer.load(model, start, trainable=True), None
    run = six_steps(tmp_path, start, device=device, model={"precision": "fp32"}).train()

    config = DPOConfig(
        output_dir=tmp_path / "trl",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        per_device_train_batch_size=4,
        num_train_epochs=2,
        learning_rate=1e-3,
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    tokenizer = AutoTokenizer.from_pretrained(model)
    rows = Dataset.from_list(pairs())
    trainer = DPOTrainer(policy, reference, config, train_dataset=rows, processing_class=tokenizer)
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


def test_a_run_resumes_evaluates_and_says_what_it_was(model, tmp_path):
    run = six_steps(tmp_path, model, lora={}, validation_dataset={"fraction": 0.25}).train()
    ftune("resume", "--ckpt", run.checkpoint(4), "--output_dir", tmp_path / "branch")
    assert outcome(tmp_path / "branch") == outcome(run.path)
    card = (run.final / "README.md").read_text()
    assert "on preferences (DPO)" in card and "9 pairs" in card

    def val_loss(*words):
        return json.loads(ftune("eval", run.recipe, "--dpo", "--json", *words).stdout)["val_loss"]

    assert val_loss() == pytest.approx(math.log(2))
    assert val_loss("--ckpt", run.path) == pytest.approx(run.metrics("val_loss")[-1], rel=1e-5)
    alone = shutil.copytree(run.final, tmp_path / "alone")
    refusal = ftune("eval", run.recipe, "--dpo", "--ckpt", alone, status=2).stderr
    assert "lacks the reference policy" in refusal
    as_sft = ["--dpo=false", "--dataset.columns={completion: chosen}"]
    assert "can't turn from DPO to SFT" in run.resume(*as_sft, status=2).log


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_ranks_take_the_steps_of_one(model, strategy, tmp_path):
    alone = six_steps(tmp_path / "alone", model).train()
    shared = six_steps(tmp_path / "shared", model).train(*layout(2, strategy))
    assert_same_steps(shared, alone.metrics(), fields=("loss", "grad_norm"))


def inspect(folder, model, rows, status=0, **sections):
    run = Run(folder, model, rows, dpo={}, **sections)
    done = ftune("inspect", run.recipe, "--json", status=status)
    return [(row["input_ids"], row["labels"]) for row in read_rows(done.stdout)], done.stderr


WHOLE = {"chosen": chat("a", "b"), "rejected": chat("a", "c")}
TEXTS = {"prompt": "a", "chosen": "b", "rejected": "c"}


@pytest.mark.parametrize(
    ("row", "dataset"),
    [
        (WHOLE, {}),
        (WHOLE | {"prompt": "a", "score_chosen": 5, "score_rejected": 1}, {}),
        (WHOLE | {"prompt": chat("a")}, {}),
        ({key: json.dumps(value) for key, value in WHOLE.items()}, {}),
        (
            {"q": "a", "better": "b", "worse": "c"},
            {"columns": {"prompt": "q", "chosen": "better", "rejected": "worse"}},
        ),
    ],
)
def test_a_pair_is_two_completion_rows_however_it_is_written(model, row, dataset, tmp_path):
    rows = [{"prompt": "a", "completion": reply} for reply in "bc"]
    expected = read_rows(ftune("inspect", Run(tmp_path, model, rows).recipe, "--json").stdout)
    examples, log = inspect(tmp_path, model, [row], dataset=dataset)
    assert examples == [(one["input_ids"], one["labels"]) for one in expected]
    assert "warning" not in log


def test_plain_texts_share_the_words_that_they_begin_with(model, tmp_path):
    plain = {"dataset": {"chat_template": "none"}}
    whole = {"chosen": "one two three", "rejected": "one two thirty"}
    parted = {"prompt": "one two", "chosen": " three", "rejected": " thirty"}
    found, expected = (inspect(tmp_path, model, [row], **plain)[0] for row in (whole, parted))
    assert found == expected
    assert "chat_template: none" in inspect(tmp_path, model, [whole], status=2)[1]


def test_a_pair_is_dropped_whole(model, tmp_path):
    rows = [TEXTS, TEXTS | {"rejected": "b"}, TEXTS | {"rejected": "c " * 200}]
    sections = {"dataset": {"too_long": "drop"}, "model": {"max_seq_length": 64}}
    run = Run(tmp_path, model, rows, dpo={}, **sections)
    done = ftune("inspect", run.recipe, "--json")
    assert [row["source"] for row in read_rows(done.stdout)] == ["train.jsonl:1"] * 2
    assert "1 row whose two replies are the same" in done.stderr


@pytest.mark.parametrize(
    ("row", "words", "problem"),
    [
        ({"prompt": "a", "completion": "b"}, [], "expected chosen and rejected"),
        ({"question": "a", "chosen": "b", "rejected": "c"}, [], "columns: {prompt: question}"),
        (TEXTS | {"images": ["a.png"]}, [], "text alone"),
        (TEXTS, ["--dataset.train_on=all"], "must be assistant or last_turn"),
        (TEXTS, ["--dpo.beta=0"], "expected a number above 0"),
        (TEXTS, ["--grpo.beta=1"], "has a grpo section"),
    ],
)
def test_what_is_no_preference_run_is_refused(model, row, words, problem, tmp_path):
    run = six_steps(tmp_path, model)
    write_rows(run.data, [row])
    assert problem in run.train(*words, status=2).log


def test_a_run_from_a_result_asks_as_that_did(model, tmp_path):
    wording = {"system_prompt": "Hm.", "prompt_pattern": "Say {text}"}
    first = Run(tmp_path / "first", model, [{"text": "a", "completion": "b"}], dataset=wording)
    worded = [TEXTS | {"prompt": "Say a", "system": "Hm."}]
    expected = inspect(tmp_path, model, worded)[0]
    assert inspect(tmp_path, first.train().final, [TEXTS])[0] == expected
