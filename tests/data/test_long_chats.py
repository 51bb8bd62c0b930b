"""A row that is too long can keep its end: its last tokens, or its latest exchanges."""

from data.probed_model import chat

SYSTEM = {"role": "system", "content": "Be brief."}
EXCHANGES = chat("one", "1", "two", "2", "three", "3", "four", "4")


def test_truncating_on_the_left_keeps_what_transformers_keeps(model):
    whole = model.example({"messages": EXCHANGES})
    model.peer.truncation_side = "left"
    for longest in [5, 20, len(whole["input_ids"])]:
        cut = model.example(
            {"messages": EXCHANGES}, max_seq_length=longest, too_long="truncate_left"
        )
        kept = model.chat_ids(EXCHANGES, truncation=True, max_length=longest)
        assert cut["input_ids"] == kept
        assert cut["labels"] == [-100, *whole["labels"][1 - longest :]]


def test_the_oldest_exchanges_go_first(model):
    row = {"messages": [SYSTEM, *EXCHANGES, {"role": "user", "content": "unanswered"}]}
    settings = {"truncate_history": True, "too_long": "drop"}
    for first in [0, 2, 4, 6]:
        expected = model.example({"messages": [SYSTEM, *EXCHANGES[first:]]})
        longest = len(expected["input_ids"])
        for room in [longest, longest + 3]:
            assert model.example(row, max_seq_length=room, **settings) == expected
            assert ("the oldest exchanges are left out" in model.log) == (first > 0)
    assert "no example is left" in model.refusal([row], max_seq_length=longest - 1, **settings)


def test_replies_in_the_prompt_stay_untrained(model):
    def row(first):
        return {"prompt": EXCHANGES[first:-1], "completion": EXCHANGES[-1:]}

    expected = model.example(row(4))
    longest = len(expected["input_ids"])
    assert model.example(row(0), max_seq_length=longest, truncate_history=True) == expected
