"""recipes/recipe.schema.json, against the loader."""

import json
import os
import re
import subprocess

import pytest
import yaml
from jsonschema import Draft7Validator

from harness import ROOT, probe
from recipe.resolving import resolve

FILE = ROOT / "recipes/recipe.schema.json"
LEAST = {"model": {"name": "owner/model"}, "dataset": {"path": "owner/rows"}}
GRPO = {"grpo": {"rewards": [{"type": "json"}]}}


class EditorsLoader(yaml.SafeLoader):
    """Editors read YAML 1.2, in which 2e-4 is a number."""


EditorsLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[0-9.]+e-?[0-9]+$"), list("0123456789")
)


def run(*words):
    return subprocess.run([probe("recipe"), *words], capture_output=True, text=True, cwd=ROOT)


@pytest.fixture(scope="module")
def validator():
    schema = json.loads(run("schema").stdout)
    Draft7Validator.check_schema(schema)
    return Draft7Validator(schema)


def test_the_shipped_schema_is_current():
    current = run("schema").stdout
    if os.environ.get("FTUNE_UPDATE_DOCS"):
        FILE.write_text(current)
    assert FILE.read_text() == current, "regenerate it: FTUNE_UPDATE_DOCS=1 pytest tests/recipe"


@pytest.mark.parametrize("path", sorted(ROOT.glob("recipes/**/*.yaml")), ids=lambda path: path.stem)
def test_a_shipped_recipe_meets_it_as_written_and_as_resolved(validator, path):
    for text in [path.read_text(), run("load", path).stdout]:
        validator.validate(yaml.load(text, EditorsLoader))


def test_it_agrees_with_the_loader_on_every_key(validator, tmp_path):
    file = tmp_path / "recipe.yaml"
    (tmp_path / "word").touch()
    values = [None, -2, 0, 0.5, 1, 3, "auto", "word", ["word"], [0.5, 0.5], {"nonsense": {}}]
    # Sound by themselves, these fall foul of another key or of the files that there are.
    beyond_a_schema = "no such|which is a file|multiple of|at most optimizer|needs a number|make"
    beyond_a_schema += r'|each loss|twice;|"\]; .*none twice|adds others|needs rows'
    wrong = []
    for section, described in validator.schema["properties"].items():
        for key, rule in described.get("properties", {}).items():
            choices = [word for part in rule["anyOf"] for word in part.get("enum", [])]
            is_flag = {"type": "boolean"} in rule["anyOf"] or True in choices
            for value in values + choices + [True] * is_flag:
                recipe = LEAST | (GRPO if section == "grpo" or value == "prompt" else {})
                entries = recipe.get(section, {})
                if section == "validation_dataset" and key != "fraction":
                    entries = LEAST["dataset"]
                if section == "distill":
                    entries = {"teacher": "owner/teacher"}
                if (key, value) == ("fraction", None):
                    continue
                recipe[section] = entries | {key: value}
                file.write_text(json.dumps(recipe))
                loaded = run("load", file)
                accepts = loaded.returncode == 0 or bool(re.search(beyond_a_schema, loaded.stderr))
                other_spelling = is_flag and value in (0, 1) and value is not True
                if accepts != validator.is_valid(recipe) and not other_spelling:
                    wrong.append((section, key, value, loaded.stderr))
    assert wrong == []


@pytest.mark.parametrize(
    ("part", "valid"),
    [
        ({"lora": None, "verify": True, "validation_dataset": False, "optimizer": None}, True),
        ({"optimizer": {"lr": "${RATE:-1e-4}"}, "seed": 7, "device": "cuda:1"}, True),
        ({"memory": {"budget": "22GiB"}, "logging": {"wandb": {"project": "p"}}}, True),
        ({"grpo": {"rewards": [{"type": "regex", "pattern": "a", "weight": -1}]}}, True),
        ({"grpo": {"rewards": [{"type": "regex"}]}}, False),
        ({"grpo": {"rewards": [{"type": "json", "pattern": "a"}]}}, False),
        ({"optimiser": {}}, False),
        ({"lora": {"r": 8}}, False),
        ({"model": {}}, False),
        ({"device": "gpu"}, False),
    ],
    ids=str,
)
def test_sections_variables_and_rewards(validator, tmp_path, part, valid):
    (tmp_path / "recipe.yaml").write_text(json.dumps(LEAST | part))
    assert (resolve("load", tmp_path / "recipe.yaml").returncode == 0) == valid
    assert validator.is_valid(LEAST | part) == valid
