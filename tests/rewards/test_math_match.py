"""math_match, through ftune and beside TRL's accuracy_reward."""

import os

from rewards.real_runs import parrot, scores

MATH_MATCH = {"type": "math_match"}


def test_it_scores_as_trl_does(tmp_path):
    from trl.rewards import accuracy_reward

    answers = [r"$2\sqrt{3}$", r"So it is $\boxed{\frac{1}{2}}$.", "$(1, 2]$", "3"]
    replies = [
        r"\boxed{3}",
        r"It is $\boxed{\sqrt{12}}$, by step 3.",
        r"The answer is $0.5$.",
        r"\boxed{(1, 2]}",
        r"\boxed{[1, 2]}",
        r"\boxed{3 \text{ cm}}",
        "About 3",
    ]
    messages = [[{"role": "assistant", "content": reply}] for reply in replies]
    expected = [accuracy_reward(messages, [answer] * len(replies)) for answer in answers]
    assert all(0 < sum(row) < len(row) for row in expected)
    assert scores(tmp_path, MATH_MATCH | {"workers": 2}, answers, replies) == expected


def test_a_rows_answer_is_read_whole_however_it_is_written(tmp_path):
    right = {
        r"2\sqrt{3}": r"\boxed{\sqrt{12}}",
        r"3\pi": r"\boxed{\pi \cdot 3}",
        r"\frac43": r"\boxed{\frac 43}",
        "2 * 3 = 6, and 1,228 more.\n#### 1,234": r"\boxed{1234}",
        1e-5: r"\boxed{10^{-5}}",
        ("x + 1", "y"): r"\boxed{1 + x}",
    }
    replies = [*right.values(), r"\boxed{2}", r"\boxed{3}"]
    *found, unanswered = scores(tmp_path, MATH_MATCH, [*right, None], replies)
    assert found == [[float(reply == one) for reply in replies] for one in right.values()]
    assert unanswered == [None] * len(replies)


def test_a_missing_package_is_refused_with_what_to_install(tmp_path):
    (tmp_path / "math_verify.py").write_text("raise ImportError('No module named math_verify')")
    run = parrot(tmp_path, MATH_MATCH, ["1"], ["a"])
    run.train(status=2, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert "pip install math-verify" in run.log and not run.path.exists()
