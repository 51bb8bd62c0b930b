"""The reward math_match: a program for the JSON lines of docs/rewards.md, on math-verify.

The argument is the column of answers. The build puts this file's text into the program.
"""

from __future__ import annotations

import json
import re
import shlex
import sys
from contextlib import redirect_stdout
from decimal import Decimal
from typing import Any

try:
    from math_verify import LatexExtractionConfig, parse, verify
except ImportError as error:
    advice = (
        f"{error}. Install it with `{shlex.quote(sys.executable)} -m pip install math-verify`, or "
        "name a Python that has it with the reward's `python` key, or FTUNE_PYTHON"
    )
    print(json.dumps({"error": f"it needs the package math-verify: {advice}"}))
    sys.exit(1)

# As in TRL's accuracy_reward: LaTeX in a box, or else after the word "answer", and no second guess.
FINAL_ANSWER = LatexExtractionConfig(try_extract_without_anchor=False, boxed_match_priority=0)
HAS_DELIMITERS = re.compile(r"\\boxed|\\[(\[]|(?<!\\)\$.+\$", re.DOTALL)
IS_PROSE = re.compile(r"[^\\]*[a-z]{3} [a-z]{3}[^\\]*")


def read_answer(answer: str | float) -> Any:
    # In LaTeX, the e of 1e-05 would be Euler's number.
    text = answer if isinstance(answer, str) else f"{Decimal(str(answer)):f}"
    if "\\boxed" not in text:
        text = text.rpartition("####")[2].strip()
    if HAS_DELIMITERS.search(text.replace("\\\\", "")) or IS_PROSE.fullmatch(text):
        return parse(text)
    # math-verify would take a bare 2\sqrt{3} for prose, in which it finds the number 2.
    return parse(f"\\boxed{{{text}}}")


def answers_in(cell: Any) -> list[Any]:
    values = cell if isinstance(cell, list) else [cell]
    texts = [json.dumps(value) if isinstance(value, bool) else value for value in values]
    read = [read_answer(text) for text in texts if isinstance(text, (str, int, float))]
    return [answer for answer in read if answer]


def judge(cell: Any, completions: list[str]) -> dict[str, Any]:
    answers = answers_in(cell)
    if not answers:
        return {"rewards": [None] * len(completions)}
    given = [parse(text, [FINAL_ANSWER], extraction_mode="first_match") for text in completions]
    return {
        "rewards": [float(any(verify(answer, each) for answer in answers)) for each in given],
        "metrics": {"unparsed_share": sum(not each for each in given) / len(given)},
    }


def main(column: str) -> None:
    for line in sys.stdin:
        request = json.loads(line)
        with redirect_stdout(sys.stderr):
            reply = judge(request["row"][column], request["completions"])
        print(json.dumps(reply))


if __name__ == "__main__":
    main(*sys.argv[1:])
