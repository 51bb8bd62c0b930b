"""Runs each case of the Catch2 programs as a test of its own."""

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


@pytest.mark.parametrize(("program", "name"), list(cases()))
def test_case(program, name):
    spec = "".join(f"\\{letter}" if letter in '\\,[]*~"' else letter for letter in name)
    done = subprocess.run([program, spec], capture_output=True, text=True, cwd=ROOT, check=False)
    if done.returncode == SKIPPED:
        pytest.skip("needs a CUDA device")
    assert done.returncode == 0, done.stdout + done.stderr
