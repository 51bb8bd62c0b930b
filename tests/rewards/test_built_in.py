"""The rewards that need no other program."""

import json
import re

import pytest

from rewards.probed_rewards import ROW

NUMBERS = [
    ("#### 42", 42),
    ("So 3 + 4 = 7.\n#### 1,234", 1234),
    ("####-1,234,567.5 dollars, for 3 people", -1234567.5),
    ("#### **$18**\nThat is 2 more.", 18),
    ("#### 42" + " And so it goes on, for 3 more lines." * 400, 42),
    ("#### 41\nNo, wait.\n#### 42", 42),
    ("#### 1. Add them\n40 + 2. The answer is 42, in 1 step", 42),
    ("#### 42. And that took 3 steps", 42),
    ("#### Step 1\nAdd them: 2 + 3 = 5", 5),
    (r"It is \boxed{42}, from step 3.", 42),
    (r"$\boxed{\$1{,}250}$ in 2 weeks", 1250),
    (r"\boxed{10,\!000}", 10000),
    (r"\boxed{x = -7} and 2", -7),
    (r"\boxed{\text{12 eggs}} in 1 day", 12),
    (r"\boxed{-\dfrac{3}{4}}", -0.75),
    (r"\boxed{\frac{-3}{4}}", -0.75),
    ("<think>5 or 6</think>\n<answer>\nAbout 6 cups\n</answer> 7", 6),
    ("The answer is 12. Check: 3 * 4, then 9.", 12),
    ("**Final Answer:** -$5, as 10 were lost", -5),
    ("The answer is 3, or rather \\boxed{4}. The answer is 5", 4),
    ("First 3, then 4.", 4),
    ("It is −8.", -8),
    ("It is $-8", -8),
    ("10-3", 3),
    ("- 3", 3),
    ("1,2,3", 3),
    ("12,34", 34),
    ("1,2345", 2345),
    ("42.00", 42),
    ("about .5", 0.5),
    ("3/4 of it", 0.75),
    ("25%", 25),
    ("1.5e3", 1500),
]


def test_number_match_reads_the_answer_from_anywhere_in_the_reply(start):
    rewards = start({"type": "number_match"})
    for text, number in NUMBERS:
        pairs = [({**ROW, "answer": answer}, text) for answer in (number, -number, number + 1)]
        assert rewards.ask(pairs)["scores"] == [[1, 0, 0]], text


def test_number_match_reports_the_share_that_it_cannot_parse(start):
    texts = ["42", "41", "forty-two", "", "42/0", "9" * 400, b"\xff 42", "#### "]
    reply = start({"type": "number_match", "name": "right"}).ask([(ROW, text) for text in texts])
    assert reply["scores"] == [[1, 0, 0, 0, 0, 0, 1, 0]]
    assert reply["metrics"] == {"right/unparsed_share": 5 / 8}


def test_number_match_takes_a_worked_answer_a_list_and_a_tolerance(start):
    rewards = start({"type": "number_match", "column": "gold", "tolerance": 0.1})
    for gold in ["6*7=<<6*7=42>>42\n#### 42", [7, "42"], 42.0]:
        assert rewards.scores("42.05", "42.2", row={"prompt": "", "gold": gold}) == [1, 0]


def test_number_match_agrees_with_every_gsm8k_answer(start, samples):
    rewards = start({"type": "number_match"})
    for path in sorted(samples.glob("data/gsm8k_*.jsonl")):
        worked = [json.loads(line)["answer"] for line in path.read_text().splitlines()]
        numbers = [int(text.rpartition("####")[2].replace(",", "")) for text in worked]
        pairs = [({"answer": n}, text) for n, text in zip(numbers, worked, strict=True)]
        assert rewards.ask(pairs)["scores"] == [[1] * len(worked)]


def test_exact_match_overlooks_only_outer_blanks_and_if_asked_case(start):
    rewards = start({"type": "exact_match"}, {"type": "exact_match", "ignore_case": True})
    row = {"prompt": "", "answer": ["Zürich ", 8001]}
    reply = rewards.ask([(row, text) for text in ["\nZürich", "ZÜRICH", "Zürich.", "8001", ""]])
    assert reply["scores"] == [[1, 0, 0, 1, 0], [1, 1, 0, 1, 0]]


@pytest.mark.parametrize("kind", ["exact_match", "number_match"])
def test_a_row_without_an_answer_is_passed_over_and_counted(start, kind):
    rewards = start({"type": kind})
    empty = {**ROW, "answer": None}
    assert rewards.scores("42", "", row=empty) == [None, None]
    assert rewards.try_on(ROW, empty, ROW)["names"] == [kind]
    assert "1 of 3 rows have no" in rewards.log
    assert "no row has a" in rewards.try_on(empty)["input_error"]
    message = rewards.try_on({"prompt": "", "solution": "4"})["input_error"]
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


def test_a_bad_pattern_is_refused_at_once(start):
    rewards = start({"type": "regex", "pattern": "(ab", "name": "shape"})
    rewards.close()
    assert rewards.process.returncode == 2
    assert "reward shape: its pattern has a mistake at byte 3" in rewards.log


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
