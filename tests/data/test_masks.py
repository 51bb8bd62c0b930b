"""Other tools' masks are honoured, and none is passed over."""

import pytest

from data.probed_model import chat
from data.small_model import TEMPLATE

CALL = {"name": "fly", "arguments": {}}


def reply(content, **more):
    return {"role": "assistant", "content": content} | more


def part(text, **more):
    return {"type": "text", "text": text} | more


def ranges(*triples):
    return [dict(zip(["begin_offset", "end_offset", "train"], one, strict=True)) for one in triples]


def first_replies(model, replies, **settings):
    """How each comes out before a second exchange."""
    rows = [{"messages": [*chat("a"), one, *chat("b", "c")]} for one in replies]
    texts = model.inspect(rows, **settings)
    assert all(text.endswith("⟦c<|end|>⟧\n") for text in texts)
    return [text.split("assistant\n")[1].split("\n<|turn|>")[0] for text in texts]


def test_a_masked_reply_is_context(model):
    masks = [{"loss": False}, {"loss_weight": 0}, {"Training": "false"}, {"masked": True}]
    masks += [{"weight": 1, "loss": False}, {"train_detail": ranges((0, 1, False))}]
    replies = [reply("no", **mask) for mask in masks] + [reply([part("no", train=False)])]
    assert first_replies(model, replies) == ["no<|end|>"] * len(replies)
    unmasked = [{"loss": True}, {"loss_weight": 1.0}, {"masked": False}, {"loss_mask": None}]
    assert set(first_replies(model, [reply("no", **one) for one in unmasked])) == {"⟦no<|end|>⟧"}


@pytest.mark.parametrize("written", ["message.content", "message.content | trim"])
def test_a_part_of_a_reply_may_be_masked(model, written):
    replies = [
        reply([part("é no", train=False), part(" yes", train=True)]),
        reply([part("é no ", weight=0), part("yes")]),
        reply("é no yes", train_detail=ranges((0, 3, False), (4, 7, True))),
        reply("é no yes", training_detail=ranges((4, 7, True))),
    ]
    template = TEMPLATE.replace("message.content", written)
    assert set(first_replies(model, replies, chat_template=template)) == {"é no⟦ yes<|end|>⟧"}
    middle = reply([part("yes"), part(" yes", train=False), part(" yes")])
    assert first_replies(model, [middle], chat_template=template) == ["⟦yes⟧ yes⟦ yes<|end|>⟧"]


def test_masked_words_stay_masked_when_a_call_joins_them(model):
    messages = [*chat("a"), reply("no", weight=0), reply(None, tool_calls=[CALL])]
    (text,) = model.inspect([{"messages": messages}])
    assert text.endswith('assistant\nno⟦{"name": "fly", "arguments": {}}<|end|>⟧\n')


def test_a_mask_that_cannot_be_honoured_is_refused(model):
    cases = [
        (reply("a", loss_weight=0.5), "messages[1].loss_weight is 0.5; expected 0 or 1"),
        (reply("a", step_loss_mask=0), 'has "step_loss_mask", which looks like a mask'),
        (reply("a", doNotTrain=True), 'has "doNotTrain", which looks like a mask'),
        (reply("a", label=False), 'has "label", which looks like a mask'),
        (reply([part("a", mask=True)]), 'content[0] has "mask", which looks like a mask'),
        (reply("a", train_detail=ranges((0, 9, True))), "end_offset is 9; expected a place among"),
        ({"role": "user", "content": "a", "train": True}, "a message that is not a reply"),
    ]
    rows = [{"messages": [*chat("a"), message]} for message, _ in cases]
    rows += [{"messages": chat("a", "b"), key: 0} for key in ["weight", "loss_mask"]]
    problems = [problem for _, problem in cases] + ['has "weight"', 'has "loss_mask"']
    lines = [line for line in model.refusal(rows).splitlines() if "train.jsonl:" in line]
    for line, problem in zip(lines, problems, strict=True):
        assert problem in line

    assert len(model.inspect(rows[-2:], columns={"unused": "weight, loss_mask"})) == 2
    masked = [{"messages": [*chat("a"), reply("b", weight=0)]}]
    assert "`train_on: all` would train on it" in model.refusal(masked, train_on="all")


def test_a_token_is_a_target_if_every_mask_agrees(model):
    ids = {"input_ids": [5, 6, 7, 8]}
    rows = [ids | {key: [0, 0, 1, 1]} for key in ["completion_mask", "assistant_masks"]]
    rows.append(rows[0] | {"assistant_masks": [0, 1, 1, 1], "labels": [5, 6, -100, 8]})
    assert [example["labels"] for example in model.lines("inspect", rows)] == [
        [-100, -100, 7, 8],
        [-100, -100, 7, 8],
        [-100, -100, -100, 8],
    ]
    message = model.refusal([ids | {"loss_mask": [0, 1, 1, 0]}, ids | {"completion_mask": [1]}])
    assert '1: the row has "loss_mask", which looks like a mask' in message
    assert "2: completion_mask has length 1; expected 4" in message


@pytest.mark.parametrize("packing", [{"seq_lengths": [2, 3]}, {"position_ids": [0, 1, 0, 1, 2]}])
def test_a_packed_row_is_taken_apart(model, packing):
    row = {"input_ids": [5, 6, 7, 8, 9], "completion_mask": [1, 1, 1, 0, 1]}
    assert model.lines("inspect", [row | packing]) == [
        {"source": "train.jsonl:1#1", "input_ids": [5, 6], "labels": [-100, 6]},
        {"source": "train.jsonl:1#2", "input_ids": [7, 8, 9], "labels": [-100, -100, 9]},
    ]
    assert "seq_lengths add up to 4; expected 5" in model.refusal([row | {"seq_lengths": [2, 2]}])
