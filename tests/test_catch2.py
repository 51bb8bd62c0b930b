"""Runs each case of the Catch2 programs as a test of its own."""

import os
import subprocess
from xml.etree import ElementTree

import pytest

from harness import BUILD, ROOT

SKIPPED = 4  # Catch2's exit status.


def cases():
    for layer in sorted({source.parent.name for source in ROOT.glob("tests/*/*_test.cpp")}):
        program = BUILD / "tests" / f"{layer}_test"
        listing = subprocess.check_output([program, "--list-tests", "--reporter=xml"])
        for name in ElementTree.fromstring(listing).iterfind("TestCase/Name"):
            yield pytest.param(program, name.text, id=f"{layer}: {name.text}")


def check(program, name, **variables):
    spec = "".join(f"\\{letter}" if letter in '\\,[]*~"' else letter for letter in name)
    env = os.environ | variables
    done = subprocess.run(
        [program, spec], capture_output=True, text=True, cwd=ROOT, env=env, check=False
    )
    if done.returncode == SKIPPED:
        pytest.skip("needs a CUDA device")
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(("program", "name"), list(cases()))
def test_case(program, name):
    check(program, name)


@pytest.mark.parametrize(("capability", "dtype"), [("75", "fp16"), ("80", "bf16"), ("89", "bf16")])
def test_the_kernels_of_other_cards(capability, dtype):
    """Blackwell takes the paths of 89."""
    name = f"kernels agree with their references in {dtype}, and repeat exactly"
    check(BUILD / "tests/ops_test", name, FTUNE_COMPUTE_CAPABILITY=capability)
