"""Files that are damaged at random give examples or one message: tests/fuzz/ in a second or two."""

import random
import subprocess

import pytest

from data.probed_model import chat
from harness import ROOT, probe

SEEDS = sorted((ROOT / "tests/fuzz/seeds/rows").iterdir())


def mutate(content, draw):
    start = draw.randrange(len(content))
    elsewhere = draw.randrange(len(content))
    patch = draw.choice([b"", draw.randbytes(1), content[elsewhere:][: draw.randint(1, 12)]])
    return content[:start] + patch + content[start + draw.randint(0, 6) :]


@pytest.mark.parametrize(
    "name", ["chat_template.jinja", "tokenizer.json", *(s.name for s in SEEDS)]
)
def test_a_damaged_file_never_crashes_its_parser(model, name):
    for seed in SEEDS:
        (model.folder / seed.name).write_bytes(seed.read_bytes())
    is_data = name in {seed.name for seed in SEEDS}
    model.examples(
        model.folder / name if is_data else [{"messages": chat("a", "b")}], bad_rows="skip"
    )
    content = (model.folder / name).read_bytes()
    draw = random.Random(name)
    statuses = set()
    for _ in range(60):
        damaged = mutate(content, draw)
        (model.folder / name).write_bytes(damaged)
        command = [probe("data"), "examples", model.folder / "recipe.yaml"]
        done = subprocess.run(command, capture_output=True, timeout=30)
        assert done.returncode in (0, 2), (damaged, done.stderr)
        statuses.add(done.returncode)
    assert statuses == {0, 2}
