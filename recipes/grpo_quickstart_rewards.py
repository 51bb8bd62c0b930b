"""A reward for grpo_quickstart.yaml, written as it would be for TRL."""

import re


def correct(completions: list[list[dict[str, str]]], answer: list[list[str]]) -> list[float]:
    """1 if a word of the reply starts with one of the row's answers."""
    return [
        float(any(re.search(rf"(?i)\b{re.escape(start)}", reply[0]["content"]) for start in starts))
        for reply, starts in zip(completions, answer, strict=True)
    ]
