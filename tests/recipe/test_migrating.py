"""The names in docs/migrating.md, against ftune's schema and the other programs' configs."""

import dataclasses
import json
import re

import yaml
from jsonschema import Draft7Validator
from peft import LoraConfig
from trl import GRPOConfig, SFTConfig

from harness import ROOT

PAGE = (ROOT / "docs/migrating.md").read_text()
SECTIONS = dict(part.split("\n", 1) for part in PAGE.split("\n## ")[1:])
SCHEMA = json.loads((ROOT / "recipes/recipe.schema.json").read_text())


def spans(text):
    return re.findall(r"`([^`\n]+)`", text)


def column(text, index):
    rows = [line.split("|") for line in text.splitlines() if line.startswith("|")]
    return [span for row in rows for span in spans(row[index + 1])]


def rule_for(key):
    rule = SCHEMA
    for name in key.split("."):
        assert name in rule["properties"], f"{key} is no key of a recipe"
        rule = rule["properties"][name]
    return rule


def test_ftunes_keys_exist_and_take_the_values_shown():
    in_tables = [span for span in column(PAGE, 1) if not span.startswith(("ftune ", "--"))]
    anywhere = [span for span in spans(PAGE) if re.match(r"\w+\.\w", span)]
    assert len(in_tables) > 50
    for span in in_tables + anywhere:
        key, _, value = span.partition(": ")
        rule = rule_for(key)
        if value:
            Draft7Validator(SCHEMA).evolve(schema=rule).validate(yaml.safe_load(value))


def test_trls_and_pefts_names_exist():
    for config, owner in [(LoraConfig, "PEFT"), (SFTConfig, "TRL"), (GRPOConfig, "TRL")]:
        names = set(column(SECTIONS[f"{owner}'s {config.__name__}"], 0))
        assert names and names <= {field.name for field in dataclasses.fields(config)}


def test_grpos_shared_names_are_on_both_sides():
    listed = SECTIONS["TRL's GRPOConfig"].split("defaults:")[1].split("\n\n")[0]
    both = rule_for("grpo")["properties"].keys() & GRPOConfig.__dataclass_fields__.keys()
    assert set(spans(listed)) == both - {"loss_type"}
