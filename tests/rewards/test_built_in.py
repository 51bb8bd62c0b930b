"""The rewards that need no other program. test_number_match.py has the rest of them."""

import re

import pytest

from rewards.probed_rewards import ROW


def test_exact_match_overlooks_only_outer_blanks_and_if_asked_case(start):
    rewards = start({"type": "exact_match"}, {"type": "exact_match", "ignore_case": True})
    row = {"prompt": "", "answer": ["Zürich ", 8001]}
    reply = rewards.ask([(row, text) for text in ["\nZürich", "ZÜRICH", "Zürich.", "8001", ""]])
    assert reply["scores"] == [[1, 0, 0, 1, 0], [1, 1, 0, 1, 0]]


@pytest.mark.parametrize("kind", ["exact_match", "number_match", "math_match"])
def test_a_row_without_an_answer_is_passed_over_and_counted(start, refusal, kind):
    rewards = start({"type": kind})
    empty = {**ROW, "answer": None}
    assert rewards.scores("42", "", row=empty) == [None, None]
    assert rewards.try_on(ROW, empty, ROW)["names"] == [kind]
    assert "1 of 3 rows have no" in rewards.log
    assert "no row has a" in refusal({"type": kind}, [empty])
    message = refusal({"type": kind}, [{"solution": "4"}])
    assert 'no column "answer"' in message
    assert "solution" in message


@pytest.mark.parametrize(
    "pattern",
    [r"^<think>", r"(?s)^<think>.*?</think>\s*\w+$", r"^<think>.*</think>", r"(?i)É\b", "^$"],
)
def test_regex_searches_as_python_does(start, pattern):
    texts = ["<think>a\nb</think> café\n", "x\n<think>", "<think></think>", "", "éa"]
    expected = [float(re.search(pattern, text) is not None) for text in texts]
    assert start({"type": "regex", "pattern": pattern}).scores(*texts) == expected


def test_regex_handles_a_long_reply_and_gives_up_on_a_runaway_search(start):
    assert start({"type": "regex", "pattern": r"^(.|\n)*!$"}).scores("ab\n" * 9000 + "!") == [1]
    message = start({"type": "regex", "pattern": "^(a+)+$"}).error("a" * 60 + "!")
    assert "reward regex failed: its pattern gave up" in message


def test_a_bad_pattern_is_refused_at_once(refusal):
    message = refusal({"type": "regex", "pattern": "(ab", "name": "shape"})
    assert "reward shape: its pattern has a mistake at byte 3" in message


def test_json_wants_one_whole_object_or_list(start):
    good = [' {"a": [1, null]}\n', "[]", "[" * 100_000 + "]" * 100_000]
    bad = ["42", "", '{"a": 1,}', "{} and more", "{}\0more", "[NaN]", "```json\n{}\n```"]
    assert start({"type": "json"}).scores(*good, *bad) == [1] * len(good) + [0] * len(bad)


def test_length_falls_evenly_from_its_target(start):
    rewards = start({"type": "length"}, {"type": "length", "target": 10, "weight": -0.5})
    reply = rewards.ask([(ROW, "x" * size) for size in (5, 10, 20)])
    assert reply["scores"] == [[0.75, 0.5, 0], [0.75, 1, 0.5]]
    assert rewards.try_on(ROW) == {
        "names": ["length", "length_2"],
        "weights": [1, -0.5],
        "hashes": {},
    }
