"""The benchmark of DPO and distillation runs to its end, at a tiny shape. Nothing here is timed."""

import re
import subprocess
import sys

from harness import BUILD, ROOT


def test_both_sides_train():
    command = [sys.executable, ROOT / "scripts/benchmark/objectives.py", "dpo", "distill"]
    command += ["--tiny", "--steps=2", "--peers=trl", "--ftune", BUILD / "ftune"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    compared = re.findall(r"^(\w+) +ftune is \S+ as fast as TRL$", done.stdout, re.MULTILINE)
    assert compared == ["dpo", "distill"], done.stderr
