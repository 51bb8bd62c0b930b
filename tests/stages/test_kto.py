"""KTO's losses and gradients against TRL's, its runs, and its rows."""

import json
from pathlib import Path
from typing import Any

import pytest
from datasets import Dataset
from transformers import AutoTokenizer
from trl import KTOConfig, KTOTrainer

import peer
import preferences
from data.probed_model import chat
from preferences import BATCH, LAST_ROWS, TRL_SETTINGS, Row, make_run, pairs
from ranks import STRATEGIES, assert_same_steps, layout
from runs import DEVICES, Run, ftune, outcome


@pytest.fixture(scope="module")
def model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return preferences.save_model(tmp_path_factory.mktemp("model"))


def labelled() -> list[Row]:
    """Most are good, so that all replies grow likelier, and the baseline leaves 0."""
    return [
        {
            "prompt": row["prompt"],
            "completion": row["chosen" if good else "rejected"],
            "label": good,
        }
        for row, good in zip(pairs(), [True, True, False, True] * 3, strict=True)
    ]


def six_steps(folder: Path, model: Path, /, **sections: Any) -> Run:
    return make_run("kto", folder, model, labelled(), **sections)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("loss", ["kto", "apo_zero_unpaired"])
def test_each_loss_has_trls_value_and_gradient(
    model: Path, loss: str, device: str, tmp_path: Path
) -> None:
    kto = {"loss_type": loss, "beta": 0.2, "desirable_weight": 1.5, "undesirable_weight": 0.7}
    run = preferences.train_to_last_step(six_steps(tmp_path, model, device=device, kto=kto))
    policy, rows = preferences.before_last_step(run), Dataset.from_list(labelled())
    trainer = KTOTrainer(
        policy,
        peer.load(model),
        KTOConfig(tmp_path / "trl", per_device_train_batch_size=BATCH, **TRL_SETTINGS | kto),
        train_dataset=rows,
        eval_dataset=rows,  # It keeps these in order.
        processing_class=AutoTokenizer.from_pretrained(model),
    )
    batch = trainer.data_collator([trainer.eval_dataset[i] for i in LAST_ROWS])
    preferences.assert_same_last_step(run, policy, trainer.compute_loss(policy.train(), batch))

    ours, theirs = run.metrics()[-1], trainer._metrics["train"]
    assert ours["reward_margin"] == pytest.approx(theirs["rewards/margins"][-1], abs=1e-5)
    if loss == "kto":
        assert ours["kl"] > 1 and ours["kl"] == pytest.approx(theirs["kl"][-1], rel=1e-5)
    assert "9 of the replies are good and 3 bad" in run.log
    assert "`kto.undesirable_weight: 4.5` would even them out" in run.log


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_no_loss_depends_on_how_a_step_is_cut(model: Path, strategy: str, tmp_path: Path) -> None:
    sections = {"validation_dataset": {"fraction": 0.25}}
    whole = six_steps(tmp_path / "whole", model, **sections)
    whole.train("--step_scheduler.local_batch_size=4")
    shared = six_steps(tmp_path / "shared", model, **sections)
    shared.train("--step_scheduler.local_batch_size=1", *layout(2, strategy))
    assert_same_steps(shared, whole.metrics())


@pytest.mark.parametrize("device", DEVICES)
def test_a_run_on_pairs_learns_resumes_and_evaluates(
    model: Path, device: str, tmp_path: Path
) -> None:
    sections = {
        "model": {"precision": "auto"},
        "dataset": {"shuffle": True},
        "validation_dataset": {"fraction": 0.25},
        "step_scheduler": {"ckpt_every_steps": 4},
    }
    run = make_run("kto", tmp_path, model, pairs(), device=device, lora={}, **sections).train()
    ftune("resume", "--ckpt", run.checkpoint(4), "--output_dir", tmp_path / "branch")
    assert outcome(tmp_path / "branch") == outcome(run.path)
    assert "on good and bad replies (KTO)" in (run.final / "README.md").read_text()
    scores = json.loads(ftune("eval", run.recipe, "--json", "--ckpt", run.path).stdout)
    assert scores == pytest.approx({key: run.metrics(key)[-1] for key in scores}, rel=1e-5)
    assert run.metrics("loss")[0] == 0.5 and run.metrics("val_reward_margin")[-1] > 0


def test_the_plan_has_room_for_a_long_prompt_with_a_long_reply(model: Path, tmp_path: Path) -> None:
    rows = [
        {"prompt": "x" * 600, "completion": "y", "label": True},
        {"prompt": "x", "completion": "y" * 600, "label": False},
    ]
    for limit in [700, 4096]:
        run = make_run("kto", tmp_path / str(limit), model, rows, model={"max_seq_length": limit})
        assert run.train().metrics("skipped") == [False, False]


def test_a_reply_is_a_completion_row_however_it_is_written(model: Path, tmp_path: Path) -> None:
    plain = {"prompt": chat("a", "b", "c"), "completion": "d"}
    short = {"prompt": "a", "completion": "b"}
    expected = preferences.tokens(preferences.inspect(Run(tmp_path, model, [plain, short]))[0])
    turns = [{"from": ["human", "gpt"][i % 2], "value": text} for i, text in enumerate("abcd")]
    rows = [
        (plain | {"label": True}, 0, "desirable"),
        ({"messages": chat(*"abcd"), "label": 0}, 0, "undesirable"),
        ({"conversations": turns, "kto_tag": "TRUE"}, 0, "desirable"),
        (short | {"Label": "bad"}, 1, "undesirable"),
        ({"instruction": "a", "input": "", "output": "b", "kto_tag": False}, 1, "undesirable"),
        ({"question": "a", "answer": "b", "label": 1}, 1, "desirable"),
    ]
    examples, log = preferences.inspect(make_run("kto", tmp_path, model, [row[0] for row in rows]))
    assert preferences.tokens(examples) == [expected[number] for _, number, _ in rows]
    assert [example["reply"] for example in examples] == [verdict for *_, verdict in rows]
    assert "warning" not in log


ROW = {"prompt": "a", "completion": "b", "label": True}


@pytest.mark.parametrize(
    ("row", "words", "problem"),
    [
        ({"prompt": "a", "completion": "b", "liked": 1}, [], "columns: {label: thumbs_up}"),
        (ROW | {"label": 3}, [], "label is 3; expected true for a good reply"),
        ({"messages": chat("a"), "label": True}, [], "must end with the reply"),
        (ROW, ["--step_scheduler.global_batch_size=1"], "raise it, or set kto.loss_type"),
        (ROW, ["--dpo.beta=1"], "has a dpo section"),
    ],
)
def test_what_is_no_kto_run_is_refused(
    model: Path, row: Row, words: list[str], problem: str, tmp_path: Path
) -> None:
    assert problem in make_run("kto", tmp_path, model, [row]).train(*words, status=2).log


def test_a_file_without_rows_is_named(model: Path, tmp_path: Path) -> None:
    assert (
        "train.jsonl: the file has no rows"
        in make_run("kto", tmp_path, model, []).train(status=2).log
    )


def test_sft_names_the_command_for_labelled_rows(model: Path, tmp_path: Path) -> None:
    assert "`ftune kto`" in Run(tmp_path, model, labelled()).train(status=2).log
