"""The GRPO benchmarks run to their end, at a tiny shape. Nothing here is timed."""

import re
import subprocess
import sys

from harness import BUILD, ROOT


def test_both_sides_train_and_measure_their_gaps():
    script = ROOT / "scripts/benchmark/grpo.py"
    command = [sys.executable, script, "tiny", "--steps=2", "--ftune", BUILD / "ftune"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    rows = re.findall(r"^(ftune|TRL) +(\d) .* (\S+)$", done.stdout, re.MULTILINE)
    assert [row[:2] for row in rows] == [(name, n) for name in ["ftune", "TRL"] for n in "12"]
    # Rounding alone: log-probabilities of the wrong tokens or positions would be 0.2 apart.
    assert all(float(gap) < 0.01 for *_, gap in rows)


def test_the_rollouts_benchmark_times_completions_of_varied_lengths():
    script = ROOT / "scripts/benchmark/rollouts.py"
    command = [sys.executable, script, "tiny", "--peer=none", "--ftune", BUILD / "ftune"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    name, _, gap = done.stdout.splitlines()[-1].split()
    assert name == "tiny"
    assert float(gap) < 0.01


def test_the_episodes_benchmark_plays_whole_episodes():
    script = ROOT / "scripts/benchmark/episodes.py"
    names = ["single-turn", "delays-varied"]
    command = [sys.executable, script, *names, "--tiny", "--ftune", BUILD / "ftune"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr  # It checks the turns and their lengths itself.
    assert [line.split()[0] for line in done.stdout.splitlines()[1:]] == names
