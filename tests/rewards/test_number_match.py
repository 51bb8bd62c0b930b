"""number_match pays for the right number, however it is written, and for nothing else."""

import json

import pytest

from rewards.probed_rewards import ROW
from rewards.real_runs import scores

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
    ("- 3", 3),
    ("42.00", 42),
    ("about .5", 0.5),
    ("3/4 of it", 0.75),
    ("The answer is 3 / 4", 0.75),
    ("25%", 25),
    ("1.5e3", 1500),
    (r"\boxed{\frac12}", 0.5),
    (r"\boxed{- 3}", -3),
    (r"\boxed{11,\! 111}", 11111),
    (r"\boxed{\$5}", 5),
    (r"\boxed{90^\circ}", 90),
    (r"\boxed{90^{\circ}}", 90),
    (r"\boxed{5\%}", 5),
    (r"\boxed{5 \text{ cm}}", 5),
    (r"\boxed{15\,\mathrm{m/s}^2}", 15),
    (r"\boxed{\mathbf{18} \text{ dollars per day}.}", 18),
    (r"\boxed{18 dollars}", 18),
    (r"\boxed{{42}}", 42),
    (r"\boxed{3 + 4 = 7}", 7),
    (r"Put it in \boxed{}. So 6 * 7 = 42", 42),
    (r"\[ x \Rightarrow \boxed{5} \]", 5),
    ("<answer>6", 6),
    ("<answer>3 + 4 is 7, so the answer is 7</answer>", 7),
    ("The answer is 3 + 4 = 7", 7),
    ("The answer is 5!", 5),
    ("The answer is:\n\\[ x = 5 \\]\nwhich took 2 steps", 5),
    ("Answer: She has 3 bags, so 18 eggs", 18),
    ("The area is 25 cm^2.", 25),
    ("She makes $18/day (before tax).", 18),
    ("It takes a 10-minute walk", 10),
    ("He came 3rd", 3),
    ("It is –8", -8),
    ('{"total": 42}', 42),
    ("答案是42个。", 42),
    ("答案是-42", -42),
    ("<think>Is it \\boxed{5}? No.</think>It is 6.", 6),
]

# Each holds a 2 or a 3, and is neither.
EXPRESSIONS = [
    r"2\sqrt{3}",
    r"\sqrt{3}",
    r"\sqrt[3]{x}",
    "sqrt(3)",
    "2√3",
    r"3\pi",
    "3 pi",
    "3π",
    r"\frac{\pi}{3}",
    r"\frac{2}{x}",
    r"\frac{\sqrt{3}}{2}",
    r"2\frac{1}{3}",
    r"\pm 3",
    r"\sin 3",
    "x+3",
    "x - 3",
    "3 - x",
    "3/x",
    "2x",
    "3 x",
    "2 + 3i",
    "2^3",
    "2^{3}",
    "x^2",
    "3²",
    "2*3",
    "2**3",
    "2 * 3",
    "10-3",
    "2(x+1)",
    "f(3)",
    "3, 5",
    "1,2,3",
    "3 or 5",
    "3 or maybe 5",
    "3 bn",
    "2 thirds",
    "half of 3",
    "3 and a half",
    "3万",
    r"2 \text{ cm or } 3 \text{ cm}",
    "2 to 3",
    "(2, 3)",
    "(3, x)",
    r"[2, \infty)",
    r"\{3\}",
    "2:3",
    "x < 3",
    "x >= 3",
    r"x \le 3",
    "3_8",
    r"2.\overline{3}",
    "1.2.3",
    "3 million",
    "negative 3",
    "not 3",
    "more than 3",
    "2 to the power of 3",
    "3 (or 2)",
    "|-3|",
]
FORMULAS = [*EXPRESSIONS, "3!", "2 xy", "2x + y = 3", r"2\mathrm{i}", "x", r"\text{none}"]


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


@pytest.mark.parametrize(
    ("frame", "answers"),
    [
        (r"With 2 and then 3, it is $\boxed{%s}$, after 3 steps.", FORMULAS),
        ("<answer>%s</answer> 3", [*EXPRESSIONS, "2x + y = 3"]),
        ("First 3.\n#### %s", EXPRESSIONS),
        ("The answer is $%s$.", EXPRESSIONS),
        ("So we get %s", EXPRESSIONS),
    ],
    ids=["boxed", "tag", "hashes", "phrase", "unmarked"],
)
def test_an_expression_is_not_a_number_that_it_holds(start, frame, answers):
    row = {**ROW, "answer": [2, 3, -3]}
    given = start({"type": "number_match"}).scores(*[frame % text for text in answers], row=row)
    assert [text for text, score in zip(answers, given, strict=True) if score != 0] == []


def test_a_box_that_is_cut_off_or_one_of_a_list_is_no_answer(start):
    texts = [r"\boxed{42", r"$\boxed{41}$ or $\boxed{42}$", r"\boxed{41}, \boxed{42}"]
    texts += [r"\boxed{41}\boxed{42}"]
    assert start({"type": "number_match"}).scores(*texts) == [0, 0, 0, 0]


def test_a_reply_that_runs_away_is_only_wrong(start):
    parts = [" ", "#", "(", "{", "*", "1,", "1 + ", "a ", r"\boxed{", "<answer>", "answer: ", "\\"]
    texts = [lead + part * 5000 for part in parts for lead in ["", "#### 1", r"\boxed{"]]
    texts += [text + "}" for text in texts]
    assert set(start({"type": "number_match"}).scores(*texts)) == {0}


def test_a_run_pays_each_row_for_its_own_number_alone(tmp_path):
    right = {
        "6*7=<<6*7=42>>42\n#### 42": "The answer is 42.",
        r"\frac{1}{2}": r"\boxed{0.5}",
        r"\dfrac{3}{4}": "#### 3/4",
        r"10,\!000": r"\boxed{10000}",
        r"\$5": r"\boxed{5\%}",
        r"90^\circ": r"\boxed{90 \text{ degrees}}",
        r"3\text{ cm}": r"\boxed{3}",
        2**53 + 1: f"#### {2**53 + 1}",
    }
    replies = [*right.values(), r"\boxed{2\sqrt{3}}", r"\boxed{3, 5}", "2^3", f"#### {2**53}"]
    expected = [[float(reply == one) for reply in replies] for one in right.values()]
    assert scores(tmp_path, {"type": "number_match"}, list(right), replies) == expected


def test_rows_whose_answer_is_not_one_number_are_refused(refusal):
    answers = [*FORMULAS, [3, "3x"], r"So $\boxed{3\pi}$, from 3", "First 2, then 3.", True]
    rows = [{"answer": answer} for answer in ["3", *answers]]
    message = refusal({"type": "number_match"}, rows)
    assert f'in {len(answers)} of {len(rows)} rows, "answer" is not one number' in message
    assert r'train.jsonl:2 has "2\\sqrt{3}"' in message
    assert "math_match" in message
