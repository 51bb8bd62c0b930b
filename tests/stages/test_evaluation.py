"""Task metrics, validation before step 1, the best step and early stopping."""

import json
import random
import shutil
import signal
from collections import Counter

import pytest
import torch
from transformers import AutoTokenizer

import letters
import peer
import ranks
from browser import Browser
from loggers import tensorboard_scalars
from runs import DEVICES, Run, ftune, outcome, read_rows, write_rows
from stages.test_results import save_chat_model

ACCURACY = {"metrics": [{"type": "exact_match"}], "best_by": "val_exact_match"}
# It scores a reply by the step, and shows what it was given.
SCRIPTED = """
import json

BY_STEP = {0: 9, 2: 1, 4: 3, 6: 3, 8: 2, 10: 1, 12: 4}


def scripted(completions, trainer_state, **rest):
    return [BY_STEP[trainer_state.global_step]] * len(completions)


def echo(prompts, own_reply, **rest):
    return [len(json.dumps(prompt)) + len(reply) / 100 for prompt, reply in zip(prompts, own_reply)]
"""


def labelled(count, seed=0):
    """A text is loud if it has capitals."""
    draw = random.Random(seed)
    texts = ["".join(draw.choices("abcd", k=8)) for _ in range(count)]
    return [
        {"prompt": text.upper(), "completion": "yes"}
        if n % 3
        else {"prompt": text, "completion": "no"}
        for n, text in enumerate(texts)
    ]


def python_metric(folder, function):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "metrics.py").write_text(SCRIPTED)
    return {"type": "python", "file": str(folder / "metrics.py"), "function": function}


def replies_of(run, step):
    lines = read_rows((run.path / "val_replies.jsonl").read_text())
    return [line for line in lines if line.pop("step") == step]


def evaluate(run, *words):
    file = run.recipe.parent / "replies.jsonl"
    scores = json.loads(ftune("eval", run.recipe, "--json", "--to", file, *words).stdout)
    return scores, read_rows(file.read_text())


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("base"))


def classifier(folder, base, **sections):
    usual = {
        "lora": {"dropout": 0.1, "also_train": ["lm_head"]},
        "optimizer": {"lr": 1e-2},
        "step_scheduler": {"global_batch_size": 8, "max_steps": 30, "val_every_steps": 10},
        "validation_dataset": {"fraction": 0.25},
        "evaluation": ACCURACY,
    }
    return Run(folder, base, labelled(60), **usual | sections)


@pytest.fixture(scope="module")
def run(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return classifier(folder, base, logging={"report_to": "tensorboard"}).train()


def test_the_replies_are_transformers_before_and_after(base, run):
    tokenizer = AutoTokenizer.from_pretrained(base)
    stops = [tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids("<|end|>")]
    rows = labelled(60)
    for step, adapter, field in [(0, None, "initial_val_"), (30, run.final, "val_")]:
        model, replies = peer.load(base, adapter).eval(), replies_of(run, step)
        assert len(replies) == 15
        for line in replies:
            row = rows[int(line["source"].split(":")[1]) - 1]
            turns = [{"role": "user", "content": row["prompt"]}]
            ids = tokenizer.apply_chat_template(
                turns, add_generation_prompt=True, return_dict=False
            )
            said = model.generate(
                torch.tensor([ids]), max_new_tokens=16, do_sample=False, eos_token_id=stops
            )[0, len(ids) :].tolist()
            text = tokenizer.decode(said[:-1] if said[-1] in stops else said)
            assert (line["reply"], line["expected"]) == (text, row["completion"])
            assert line["scores"] == {"exact_match": text == row["completion"]}
        right = sum(line["scores"]["exact_match"] for line in replies)
        assert run.metrics(field + "exact_match")[-1] == right / 15
    assert run.metrics("initial_val_exact_match") == [0] and right == 15


def test_measuring_moves_no_line_and_no_weight(base, run, tmp_path):
    plain = classifier(tmp_path, base, evaluation={"on_start": False}).train()
    assert run.metrics("step") == list(range(1, 31))
    assert plain.metrics("initial_val_loss") == []
    for field in ["loss", "val_loss"]:
        assert run.metrics(field) == plain.metrics(field)
    assert run.weights_file().read_bytes() == plain.weights_file().read_bytes()
    assert not (plain.path / "val_replies.jsonl").exists()


def test_the_plan_counts_the_layers_that_replies_stream(run, monkeypatch):
    monkeypatch.setenv("FTUNE_ON_HOST", "layers")

    def sent(tokens):
        done = ftune("plan", run.recipe, "--json", f"--evaluation.max_new_tokens={tokens}")
        return json.loads(done.stdout)["bus"]["each_step"]

    assert sent(60) == 2 * sent(30) > 0


def test_eval_gives_the_runs_scores_and_replies(run):
    first, last = run.metrics()[0], run.metrics()[-1]
    for words, line, prefix, step in [
        ([], first, "initial_", 0),
        (["--ckpt", run.path], last, "", 30),
    ]:
        scores, replies = evaluate(run, *words)
        assert list(scores) == ["val_loss", "val_exact_match"]
        assert scores == pytest.approx({name: line[prefix + name] for name in scores}, rel=1e-5)
        assert replies == replies_of(run, step)
    assert len(evaluate(run, "--evaluation.limit=4")[1]) == 4

    before = run.data.read_bytes()
    assert "exists" in ftune("eval", run.recipe, "--to", run.data, status=2).stderr
    assert run.data.read_bytes() == before
    words = ["--to", "x.jsonl", "--evaluation.metrics=[]", "--evaluation.best_by=auto"]
    assert "no evaluation.metrics" in ftune("eval", run.recipe, *words, status=2).stderr


def test_the_log_the_report_and_the_loggers_read_as_before_and_after(run, tmp_path):
    scores = run.metrics("val_exact_match")
    best = 10 * (scores.index(max(scores)) + 1)
    assert "Before step 1:" in run.log and f"The best validated step is {best}," in run.log
    table = [line.split() for line in run.log.splitlines() if line.startswith("val_exact_match")]
    assert table == [["val_exact_match", "0.0000", "1.0000", "1.0000"]]
    assert tensorboard_scalars(run.path)["val/exact_match"][0] == (0, 0)
    assert "| Validation `exact_match` | 0 (step 0) | 1 (step 30) |" in (
        (run.final / "README.md").read_text()
    )
    (told,) = json.loads(ftune("report", run.path, "--json").stdout)
    assert (told["best_by"], told["best_step"]) == ("val_exact_match", best)
    assert told["scores"]["val_loss"]["best"] == min(run.metrics("val_loss"))
    assert told["scores"]["val_loss"]["at_best_step"] == run.metrics()[best - 1]["val_loss"]

    browser = Browser(tmp_path / "profile")
    try:
        page = browser.open(run.path / "report.html")
        count = Counter(line["expected"] for line in replies_of(run, 0))
        no, yes = str(count["no"]), str(count["yes"])
        tables = page.each(
            ".confusion table", "[...it.querySelectorAll('td')].map(c => c.innerText)"
        )
        assert tables[0] == ["no", "0", "0", no, "0%", "yes", "0", "0", yes, "0%"]
        assert tables[-1] == ["no", no, "0", "0", "100%", "yes", "0", yes, "0", "100%"]
        heads = page.texts(".replies th")
        assert heads[2:4] == ["before training", f"step {best} (best)"]
        assert page.texts(".replies tr:nth-child(2) td:last-child pre") == [
            replies_of(run, 30)[0]["reply"]
        ]
    finally:
        browser.close()


@pytest.mark.parametrize("device", ranks.DEVICES)
@pytest.mark.parametrize("strategy", ranks.STRATEGIES)
def test_ranks_share_the_replies_out(base, run, tmp_path, strategy, device):
    shared = classifier(tmp_path, base, device=device, model={"precision": "fp32"})
    words = ["--step_scheduler.val_every_steps=1", "--evaluation.patience=1", "--optimizer.lr=1e-9"]
    shared.train(*words, *ranks.layout(2, strategy))
    assert replies_of(shared, 0) == replies_of(run, 0)
    assert shared.metrics("step") == [1, 2]


def patient(folder, base, device="cpu", **evaluation):
    """Its metric is best at step 4, and then again at step 12."""
    metric = python_metric(folder.parent, "scripted")
    run = classifier(
        folder,
        base,
        device=device,
        model={"add_tokens": ["<|loud|>"]},
        lora={"dropout": 0.1},
        step_scheduler={"global_batch_size": 8, "max_steps": 12, "val_every_steps": 2},
        checkpoint={"keep_last": "all"},
        evaluation={"metrics": [metric], "best_by": "val_scripted", "patience": 3} | evaluation,
    )
    table = folder / "messages.tsv"
    lines = [f"{row['completion']}\t{row['prompt']}\n" for row in labelled(21, seed=1)]
    table.write_text("".join(lines).replace("yes", "<|loud|>"))
    sources = [
        {"path": str(run.data), "limit": 12, "weight": 1.5},
        {
            "path": str(table),
            "column_names": ["label", "text"],
            "columns": {"prompt": "text", "completion": "label"},
            "weight": 0.4,
        },
    ]
    run.words = ["--dataset.sources", json.dumps(sources), "--step_scheduler.ckpt_every_steps=3"]
    return run


@pytest.mark.parametrize("device", DEVICES)
def test_with_sources_new_tokens_and_early_stopping_a_resume_is_the_same_run(
    base, tmp_path, device
):
    def everything(folder):
        best = {file.name: file.read_bytes() for file in folder.glob("best/*.safetensors")}
        return outcome(folder), best, (folder / "val_replies.jsonl").read_bytes()

    run = patient(tmp_path / "whole", base, device)
    run.train(*run.words)
    assert run.metrics("step")[-1] == 10 and "Stopping early, after step 10" in run.log
    assert (
        "The best validated step is 4," in run.log and run.checks()["reload"]["result"] == "passed"
    )
    assert any("trainable_tokens" in name for name in run.weights())
    whole = everything(run.path)

    for step in [3, 4, 9, 10]:
        branch = tmp_path / f"from_{step}"
        ftune("resume", "--ckpt", run.checkpoint(step), "--output_dir", branch)
        if step < 10:
            assert everything(branch) == whole, step
        assert outcome(branch)["metrics"] == whole[0]["metrics"]

    killed = patient(tmp_path / "killed", base, device)
    process = killed.start(*killed.words)
    killed.wait_for_step(process, 5)
    process.send_signal(signal.SIGKILL)
    process.communicate()
    assert everything(killed.train("--resume", *killed.words).path) == whole

    assert "raise evaluation.patience" in run.resume().log and everything(run.path) == whole
    assert "no step left" in run.resume("--optimizer.lr=0.5", status=2).log
    run.resume("--evaluation.patience=4")
    longer = patient(tmp_path / "longer", base, device, patience=4)
    assert everything(run.path) == everything(longer.train(*longer.words).path)
    assert "The best validated step is 12," in run.log


def test_another_weight_is_other_data_and_another_criterion_a_new_contest(base, tmp_path):
    run = patient(tmp_path / "run", base, patience=None)
    run.train(*run.words, "--step_scheduler.max_steps=6")
    further = ["--step_scheduler.max_steps=10"]
    heavier = [run.words[0], run.words[1].replace("1.5", "2")]
    assert "training examples changed" in run.resume(*further, *heavier, status=2).log
    lowest = json.dumps([python_metric(tmp_path, "scripted") | {"weight": -1}])
    assert "best validated step is 10," in run.resume(*further, "--evaluation.metrics", lowest).log


def test_a_metrics_program_needs_trust_and_stays_off_the_card(base, tmp_path, monkeypatch):
    run = patient(tmp_path / "run", base)
    run.train(*run.words, "--step_scheduler.max_steps=2")
    assert str(tmp_path) not in (run.final / "README.md").read_text()
    monkeypatch.setenv("FTUNE_CACHE", str(tmp_path / "another account"))
    assert "--trust_code" in run.resume("--step_scheduler.max_steps=4", status=2).log


def turns(*texts):
    return [{"role": ["user", "assistant"][n % 2], "content": t} for n, t in enumerate(texts)]


@pytest.mark.parametrize(
    ("row", "words", "prompt", "expected"),
    [
        ({"messages": turns("a", "b", "c", "d", "e")}, [], turns("a", "b", "c"), "d"),
        ({"instruction": "a", "input": "b", "output": "<think>x</think>\nc"}, [], "a\n\nb", "c"),
        ({"prompt": turns("a", "b"), "completion": "c"}, [], turns("a", "b"), "c"),
        ({"prompt": "a", "completion": "b"}, ["--dataset.train_on=all"], "a", "b"),
        ({"prompt": "a", "completion": "b"}, ["--dataset.chat_template=none"], "a", "b"),
        ({"text": "Q: a A:b"}, ["--dataset.response_marker=A:"], "<s>Q: a A:", "b"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, ["--dpo"], "a", "b"),
        ({"prompt": "a", "completion": "b", "label": True}, ["--kto"], "a", "b"),
    ],
    ids=["chat", "reasoning", "prefill", "all", "plain", "marker", "dpo", "kto"],
)
def test_each_kind_of_row_is_scored_against_its_own_reply(
    base, tmp_path, row, words, prompt, expected
):
    run = Run(
        tmp_path,
        base,
        [row],
        validation_dataset={"path": str(tmp_path / "train.jsonl")},
        evaluation={"metrics": [python_metric(tmp_path, "echo")], "max_new_tokens": 2},
    )
    scores, (line,) = evaluate(run, *words)
    assert (line["prompt"], line["expected"]) == (prompt, expected)
    assert scores["val_echo"] == len(json.dumps(prompt)) + len(expected) / 100


def test_grpo_is_scored_against_the_answer(tmp_path):
    rows = [row | {"answer": "a"} for row in letters.prompts(8)]
    run = letters.run(
        tmp_path,
        letters.save_model(tmp_path / "model"),
        rows=rows,
        step_scheduler={"max_steps": 2},
        validation_dataset={"fraction": 0.25},
        evaluation={"metrics": [{"type": "exact_match"}]},
    )
    assert "at most grpo" in run.train("--evaluation.max_new_tokens=13", status=2).log
    run.train()
    assert [line["expected"] for line in replies_of(run, 2)] == ["a", "a"]
    assert {"initial_val_reward", "initial_val_exact_match"} < set(run.metrics()[0])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--validation_dataset=false"], "evaluation.metrics needs rows to validate on"),
        (["--evaluation.best_by=accuracy"], "one of val_loss, val_exact_match"),
        (["--evaluation.metrics=[{type: exact_match, column: gold}]"], 'no column "gold"'),
        (["--dataset.format=text", "--dataset.columns={text: prompt}"], "nothing to score"),
        ([], "val_replies.jsonl, which ftune didn't write"),
    ],
)
def test_what_cant_be_measured_is_refused_before_training(base, tmp_path, words, message):
    run = classifier(tmp_path, base)
    if not words:
        run.path.mkdir()
        shutil.copy(run.data, run.path / "val_replies.jsonl")
    assert message in run.train(*words, status=2).log
    assert not (run.path / "metrics.jsonl").exists()


def test_what_generate_writes_is_trained_on_as_it_is(base, run, tmp_path):
    def generate(rows, *words):
        file = write_rows(tmp_path / "in.jsonl", rows)
        return read_rows(ftune("generate", "--ckpt", run.path, "--input", file, *words).stdout)

    def learnt(rows):
        shown = ftune("inspect", Run(tmp_path / "next", base, rows).recipe).stdout
        return [part.split("⟧")[0] for part in shown.split("⟦")[1:-1]]

    for row in [
        {"prompt": "ABCDABCD", "completion": "its own", "label": 0},
        {"messages": turns("ABCDABCD", "its own")},
        {"question": "ABCDABCD", "answer": "its own"},
    ]:
        (line,) = generate([row])
        assert line == row | {"reply": "yes", "finish_reason": "stop"}
        assert learnt([line]) == ["yes<|end|>"]

    rows = [{"body": "ABCDABCD"}, {"body": "abcdabcd", "Reply": "mine"}]
    lines = generate(rows, "--prompt_pattern={body}")
    assert lines[1] == rows[1] | {"prompt": "abcdabcd", "reply_2": "no", "finish_reason_2": "stop"}
    assert learnt(lines) == ["yes<|end|>", "no<|end|>"]
    assert learnt([{"prompt": "a", "reply": "Once upon", "finish_reason": "length"}]) == [
        "Once upon"
    ]
    edited = Run(tmp_path / "next", base, [lines[0], lines[0] | {"finish_reason_2": "error"}])
    assert 'finish_reason_2 is "error"' in ftune("inspect", edited.recipe, status=2).stderr


def test_generate_reads_a_table_with_no_header(run, tmp_path):
    rows = labelled(6)
    (tmp_path / "in.tsv").write_text("".join(f"{r['completion']}\t{r['prompt']}\n" for r in rows))
    command = ["generate", "--ckpt", run.path, "--input", tmp_path / "in.tsv"]
    assert "`--column_names label,prompt`" in ftune(*command, status=2).stderr
    lines = read_rows(ftune(*command, "--column_names", "label,prompt").stdout)
    assert [line["reply"] for line in lines] == [row["completion"] for row in rows]
