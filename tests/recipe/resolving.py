"""Loading a recipe, and nothing more."""

import os
import subprocess

from harness import BUILD, probe


def refusal(*words, env=os.environ, **options):
    """What ftune does with words that it must refuse."""
    done = subprocess.run(
        [BUILD / "ftune", *words],
        capture_output=True,
        text=True,
        env={**env, "HF_HUB_OFFLINE": "1"},
        **options,
    )
    assert done.returncode == 2, done.stderr
    return done


def resolve(command, *words, **options):
    """Only the probe prints a recipe as resolved. A refusal is taken from ftune itself."""
    words = list(map(str, words))
    done = subprocess.run(
        [probe("recipe"), command, *words], capture_output=True, text=True, **options
    )
    if done.returncode == 0:
        return done
    refused = refusal(command if command in ("sft", "grpo") else "inspect", *words, **options)
    assert done.stderr.splitlines()[-1] in refused.stderr
    return refused
