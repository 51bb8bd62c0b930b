"""What `init`, `resume` and the report make of pictures."""

import json

import pytest
import yaml

from browser import Browser
from pictures.seeing_models import noise, seeing_model
from runs import Run, ftune, read_rows, write_rows

EXACT = [{"type": "exact_match", "column": "answer"}]
LORA = {"rank": 2}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It takes pictures of any size, as Qwen's own do."""
    folder = seeing_model(tmp_path_factory.mktemp("model"), "qwen3_5").folder
    config = json.loads((folder / "processor_config.json").read_text())
    config["image_processor"]["size"]["longest_edge"] = 2**24
    (folder / "processor_config.json").write_text(json.dumps(config))
    return folder


def pictures(folder, count):
    for i in range(count):
        noise(32, 32 + 8 * (i % 2), seed=i).save(folder / f"{i}.png")
    return [f"{i}.png" for i in range(count)]


def init(model, data, *words):
    text = ftune("init", "--model", model, "--data", data, "--device=cpu", *words).stdout
    (data.parent / "recipe.yaml").write_text(text)
    return yaml.safe_load(text), data.parent / "recipe.yaml"


def test_init_sets_up_a_classifier_of_pictures(model, tmp_path):
    names = pictures(tmp_path, 40)
    rows = [{"image": name, "label": ["no", "yes"][i % 2]} for i, name in enumerate(names)]
    recipe, file = init(model, write_rows(tmp_path / "rows.jsonl", rows))
    assert recipe["dataset"]["columns"] == {"completion": "label", "prompt": "image"}
    assert recipe["dataset"]["system_prompt"].startswith("Classify the picture.")
    assert recipe["model"]["processor_args"] == {"max_pixels": 2**20}
    ftune("sft", file, "--step_scheduler.max_steps=1", "--output_dir", tmp_path / "run")


@pytest.mark.parametrize("reply", ["label", "completion"])
def test_init_names_the_column_of_pictures(model, tmp_path, reply):
    question = {"prompt": "What?"} if reply == "completion" else {}
    rows = [
        question | {"file_name": name, reply: ["no", "yes"][i % 2]}
        for i, name in enumerate(pictures(tmp_path, 12))
    ]
    recipe, file = init(model, write_rows(tmp_path / "metadata.jsonl", rows))
    assert recipe["dataset"]["columns"]["images"] == "file_name"
    assert "12 pictures" in ftune("inspect", file).stderr


@pytest.mark.parametrize("words", [[], [f"--grpo.rewards={json.dumps(EXACT)}"]])
def test_inits_length_holds_every_picture(model, tmp_path, words):
    noise(8 * 70, 8 * 70).save(tmp_path / "large.png")
    names = [*pictures(tmp_path, 1) * 120, "large.png"]
    rows = [{"image": name, "prompt": f"{i}?", "answer": "yes"} for i, name in enumerate(names)]
    _, file = init(model, write_rows(tmp_path / "rows.jsonl", rows), *words)
    log = ftune("inspect", file).stderr
    assert "4,900 tokens each" in log
    assert "dropped" not in log and "cut" not in log


def test_init_spares_small_pictures_their_tiles(tmp_path):
    tiling = seeing_model(tmp_path / "model", "idefics3").folder
    rows = [{"image": name, "prompt": "?", "completion": "yes"} for name in pictures(tmp_path, 2)]
    recipe, _ = init(tiling, write_rows(tmp_path / "rows.jsonl", rows))
    assert recipe["model"]["processor_args"] == {"size": {"longest_edge": 64}}


def test_a_changed_picture_is_changed_data(model, tmp_path):
    rows = [
        {"image": name, "prompt": "What?", "completion": "yes"} for name in pictures(tmp_path, 2)
    ]
    schedule = {"max_steps": 1, "global_batch_size": 2}
    run = Run(tmp_path, model, rows, lora=LORA, step_scheduler=schedule).train()
    noise(32, 32, seed=9).save(tmp_path / "0.png")
    more = "--step_scheduler.max_steps=2"
    assert "--allow_changed_data" in run.resume(more, status=2).log
    assert run.resume(more, "--allow_changed_data").saved_steps()[-1] == 2


def test_the_report_shows_pictures_with_replies_and_completions(model, tmp_path):
    rows = [{"image": name, "prompt": "What?", "answer": "yes"} for name in pictures(tmp_path, 70)]
    run = Run(
        tmp_path,
        model,
        rows[:4],
        lora=LORA,
        grpo={"rewards": EXACT, "num_generations": 2, "max_completion_length": 2},
        step_scheduler={"max_steps": 1, "global_batch_size": 6},
        validation_dataset={"path": str(write_rows(tmp_path / "held_out.jsonl", rows[4:]))},
        evaluation={"metrics": EXACT},
    )
    run.start().communicate()  # Its status says that a random model has earned no reward.
    completions = run.path / "completions.jsonl"
    assert ["pictures" in line for line in read_rows(completions.read_text())] == [1] + [0] * 5

    browser = Browser(tmp_path / "profile")
    try:
        page = browser.open(run.path / "report.html")
        widths = page.each("img", "it.naturalWidth")
        assert len(widths) == 5 + 1 and set(widths) <= {32, 40}

        replies = run.path / "val_replies.jsonl"
        lines = [line | {"pictures": ["other.png"]} for line in read_rows(replies.read_text())]
        replies.write_text("".join(json.dumps(one, separators=",:") + "\n" for one in lines))
        ftune("report", run.path)
        assert len(browser.open(run.path / "report.html").each("img", "it.src")) == 1
    finally:
        browser.close()


def test_pictures_with_tools_are_refused(model, tmp_path):
    (tmp_path / "tools.py").write_text('def look() -> str:\n    """Looks."""\n    return "a"\n')
    rows = [{"image": name, "prompt": "What?", "answer": "yes"} for name in pictures(tmp_path, 1)]
    tools = [{"file": str(tmp_path / "tools.py"), "function": "look"}]
    run = Run(tmp_path, model, rows, grpo={"rewards": EXACT, "tools": tools})
    assert "no pictures with" in run.train(status=2).log
