import yaml
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

HOSTILE = "``` <img src=x> `[a](b)` ![c](d) **e** | \n# f\n---\n```"


def card_of(run):
    return ModelCard.load(run.path / "final/README.md")


def recipe_in(card):
    blocks = [token for token in MarkdownIt().parse(card.text) if token.info == "yaml"]
    return yaml.safe_load(blocks[0].content)


def test_the_hub_reads_the_base_the_data_and_the_results(stand_in, steps):
    run = stand_in()
    run.recipe |= {"lora": {"rank": 4}, "dataset": {"path": "owner/rows"}}
    card = card_of(run.follow(steps(1, 3) + steps(4, 4, val_loss=0.125)))
    assert (card.data.base_model, card.data.datasets) == ("owner/model", ["owner/rows"])
    assert card.data.library_name == "peft"
    assert "| 8 (step 1) | 2 (step 4) |" in card.text
    assert "0.125 (step 4)" in card.text
    assert recipe_in(card)["lora"]["rank"] == 4


def test_no_local_path_or_argument_is_given_away(stand_in, steps, tmp_path):
    snapshot = tmp_path / "models--owner--model/snapshots/0123"
    for folder in [snapshot, tmp_path / "earlier/final"]:
        folder.mkdir(parents=True)
    for name in ["template.jinja", "rewards.py", "python", "grader", "held.jsonl"]:
        (tmp_path / name).touch()
    run = stand_in()
    run.recipe["model"] = {"name": str(snapshot), "adapter": "earlier/final"}
    run.recipe["dataset"]["chat_template"] = "template.jinja"
    run.recipe["validation_dataset"] = {"path": "held.jsonl"}
    rewards = [
        {"type": "python", "file": "rewards.py", "function": "f", "python": "./python"},
        {"type": "command", "run": ["./grader", "--key=hunter2", "rewards.py"]},
    ]
    run.recipe["grpo"] = {"rewards": rewards}
    card = card_of(run.follow(steps(1, 2, reward=0.5)))
    assert tmp_path.name not in str(card) and "hunter2" not in str(card)
    assert card.data.base_model == "owner/model"
    assert recipe_in(card)["model"]["adapter"] == "earlier/final"
    assert recipe_in(card)["validation_dataset"]["path"] == "held.jsonl"


def test_users_text_stays_text(stand_in, steps, tmp_path):
    (tmp_path / HOSTILE).mkdir()
    run = stand_in(HOSTILE + "run")
    run.recipe["model"]["name"] = HOSTILE
    run.recipe["dataset"] = {"path": HOSTILE, "system_prompt": HOSTILE + "\x1b"}
    run.recipe["grpo"] = {"rewards": [{"type": "json", "name": HOSTILE}]}
    card = card_of(run.follow(steps(1, 2, reward=0.5)))
    assert card.data.base_model is None
    assert recipe_in(card)["dataset"]["system_prompt"] == HOSTILE + "\x1b"

    blocks = MarkdownIt().enable("table").parse(card.text)
    spans = [span for block in blocks for span in block.children or []]
    assert {span.type for span in spans} == {"text", "code_inline"}
    assert [span.content for span in spans].count(HOSTILE.replace("\n", " ")) == 4
    assert [block.type for block in blocks].count("heading_open") == 5
