"""A row is not trained on as something else, cut off, or shared with the validation set."""

import pytest

from data.probed_model import chat
from data.small_model import make_model

PAIR = {"prompt": "a", "completion": "b"}


@pytest.mark.parametrize(
    ("row", "problem", "way_on"),
    [
        (
            {"prompt": "a", "chosen": "b", "rejected": "c"},
            "preference",
            {"columns": {"completion": "chosen"}},
        ),
        (
            {"prompt": "a", "chosen": chat("a", "b"), "rejected": chat("a", "c")},
            "preference",
            {"columns": {"completion": "chosen"}},
        ),
        (
            {"question": "a", "chosen": "b", "rejected": "c"},
            "`columns: {prompt: question, completion: chosen}`",
            {"columns": {"prompt": "question", "completion": "chosen"}},
        ),
        (
            PAIR | {"is_correct": False},
            "mark its reply as bad",
            {"columns": {"unused": "is_correct"}},
        ),
        (PAIR | {"train_on": "last"}, "looks like a mask", {"columns": {"unused": "train_on"}}),
        (PAIR | {"context": "c"}, "name it in a prompt_pattern", {"format": "completion"}),
        (PAIR | {"reasoning": "c"}, "write the row as messages", {"format": "completion"}),
        (
            {"messages": chat("a", "b"), "documents": [{"text": "c"}]},
            "put it into chat_template_kwargs",
            {"format": "chat"},
        ),
        ({"messages": chat("a", "b"), "rejected_response": "c"}, "preference", {"format": "chat"}),
        (PAIR | {"label": False}, "mark its reply as bad", {"columns": {"unused": "label"}}),
        (PAIR | {"images": ["a.png"]}, "takes none", {"columns": {"unused": "images"}}),
        (
            {"text": "a", "label": "b"},
            'has "label", which would be left out',
            {"columns": {"prompt": "text", "completion": "label"}},
        ),
    ],
)
def test_a_row_that_means_something_else_is_refused_with_a_way_on(model, row, problem, way_on):
    assert problem in model.refusal([row])
    assert model.example(row, **way_on)["input_ids"] == model.chat_ids(chat("a", "b"))


def test_a_system_prompt_in_a_column_is_not_left_out(model):
    row = PAIR | {"system_prompt": "c"}
    assert "columns: {system: " in model.refusal([row])
    ids = model.chat_ids([{"role": "system", "content": "c"}, *chat("a", "b")])
    assert model.example(row, columns={"system": "system_prompt"})["input_ids"] == ids


def test_a_column_that_the_prompt_was_made_from_loses_nothing(model):
    row = {"prompt": 'Read "c".', "completion": "b"}
    assert model.inspect([row | {"context": '"c"'}]) == model.inspect([row])


def test_a_completion_may_be_one_message(model):
    row = {"prompt": chat("a"), "completion": {"role": "assistant", "content": "b"}}
    assert model.example(row)["input_ids"] == model.chat_ids(chat("a", "b"))


def test_only_replies_that_are_labelled_good_are_taught(model):
    verdicts = [True, False, "False", 0, 1, None]
    rows = [PAIR | {"label": verdict, "images": []} for verdict in verdicts]
    examples = model.lines("inspect", rows, bad_rows="skip")
    assert [example["source"][-1] for example in examples] == ["1", "5", "6"]


def test_a_model_without_a_tower_refuses_a_picture_wherever_it_is(model):
    image = [{"type": "image_url", "image_url": {"url": "data:"}}]
    turns = [
        {"role": "user", "content": "a", "images": ["a.png"]},
        {"role": "tool", "content": image},
    ]
    message = model.refusal([{"messages": [turn, *chat("a", "b")]} for turn in turns])
    assert "as a part of its content" in message
    assert "takes none" in message


def test_a_tables_label_is_not_left_out_under_any_name(model):
    table = model.folder / "rows.csv"
    table.write_text("id,text,polarity,url\n1,hello,good,a\n")
    assert 'rows.csv:2: the row has "polarity", which would be left out' in model.refusal(table)
    assert model.inspect(table, format="text") == ["<s>⟦hello</s>⟧"]


@pytest.mark.parametrize(("adds", "longest"), [("<s> $A", 7), ("$A", 7), ("<s> $A", 2)])
def test_long_text_is_split_with_each_token_a_target_once(tmp_path, adds, longest):
    model = make_model(tmp_path, adds=adds)
    text = "one two three four five six"
    whole = model.peer.encode(text + "</s>")
    parts = model.lines("inspect", [{"text": text}], max_seq_length=longest)
    assert [label for part in parts for label in part["labels"] if label != -100] == whole[1:]
    assert max(len(part["input_ids"]) for part in parts) == longest
    if "<s>" in adds and longest > 2:
        assert {part["input_ids"][0] for part in parts} == {model.peer.bos_token_id}
    (cut,) = model.examples([{"text": text}], max_seq_length=longest, too_long="truncate")
    assert cut["input_ids"] == whole[:longest]


@pytest.mark.parametrize(
    ("make_row", "settings"),
    [
        (lambda n: {"messages": chat(f"{n}", "a", "b", "c", "d", "e")}, {"train_on": "each_turn"}),
        (lambda n: {"text": f"{n} " * 20}, {"max_seq_length": 16}),
    ],
)
def test_a_row_stays_on_one_side_of_a_validation_fraction(model, make_row, settings):
    rows = [make_row(n) for n in range(20)]
    settings = settings | {"sections": {"validation_dataset": {"fraction": 0.2}}}
    train, held = (
        {example["source"] for example in model.lines("inspect", rows, *words, **settings)}
        for words in ([], ["--validation"])
    )
    assert not train & held
    assert len(train | held) == 20
    assert 3 <= len(held) <= 5


def test_a_typed_prompt_fills_the_pattern_as_a_row_did(model):
    settings = {"prompt_pattern": "Spam? {text} ({Text})", "columns": {"completion": "label"}}
    row = {"text": "Win {x}!", "label": "yes"}
    ((trained, _),) = model.replies(model.examples([row], **settings))
    assert model.lines("prompt", [row], row["text"], **settings) == [trained]
    rows = [row, {"prompt": row["text"]}]
    assert [prompt["ids"] for prompt in model.prompts(rows, **settings)] == [trained, trained]

    refused = model.run("prompt", [row], "a", prompt_pattern="{text} {label}")
    assert refused.returncode == 2
    assert "--input" in refused.stderr


def test_an_empty_system_prompt_or_pattern_is_none(model):
    empty = {"system_prompt": "", "prompt_pattern": ""}
    assert model.inspect([PAIR], **empty) == model.inspect([PAIR])
    assert model.inspect([{"text": "a"}], **empty) == ["<s>⟦a</s>⟧"]
    prompt = model.chat_ids(chat("a"), add_generation_prompt=True)
    assert model.lines("prompt", [PAIR], "a", **empty) == [prompt]
