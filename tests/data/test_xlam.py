"""xLAM's rows train as the tool chats that transformers makes of the same function."""

import json

import pytest
from transformers.utils import get_json_schema

from data.probed_model import chat


def fly(city: str, height: float, stops: int = 2):
    """Flies there.

    Args:
        city: Where to.
        height: In metres.
        stops: How many.
    """


PARAMETERS = {
    "city": {"description": "Where to.", "type": "str"},
    "height": {"description": "In metres.", "type": "float"},
    "stops": {"description": "How many.", "type": "int, optional"},
}
CALLS = [{"name": "fly", "arguments": {"city": city, "height": 9.5}} for city in ["Oslo", "Rome"]]


def row(parameters=PARAMETERS, calls=CALLS, spell=json.dumps):
    tools = [{"name": "fly", "description": "Flies there.", "parameters": parameters}]
    return {"id": 7, "query": "Go up.", "answers": spell(calls), "tools": spell(tools)}


@pytest.mark.parametrize("spell", [json.dumps, list], ids=["as-published", "as-lists"])
def test_a_row_is_a_query_and_its_calls(model, spell):
    calls = [{"type": "function", "function": call} for call in CALLS]
    messages = [*chat("Go up."), {"role": "assistant", "content": "", "tool_calls": calls}]
    expected = model.chat_ids(messages, tools=[get_json_schema(fly)])
    example = model.example(row(spell=spell))
    assert example["input_ids"] == expected[: len(example["input_ids"])]
    assert model.targets(example) == ["".join(map(json.dumps, CALLS)) + "<|end|>"]


def test_pythons_types_become_json_schemas(model):
    types = {"List[int]": "array", "Dict": "object", "Optional[bool]": "boolean", "Path": "string"}
    parameters = {name: {"type": name} for name in types} | {"n": {"type": "int", "default": 3}}
    (text,) = model.texts([row(parameters)])
    (tool,) = json.loads(text.split("\n")[0].removeprefix("<s>"))
    schema = tool["function"]["parameters"]
    assert {name: schema["properties"][name]["type"] for name in types} == types
    assert schema["properties"]["n"]["default"] == 3
    assert schema["required"] == ["List[int]", "Dict", "Path"]


@pytest.mark.parametrize(
    ("bad", "place"),
    [
        (row(calls=[{"arguments": {}}]), "answers[0]"),
        (row(calls="Oslo"), "answers"),
        (row({"city": "str"}), "tools[0].parameters.city"),
    ],
)
def test_a_malformed_row_is_named(model, bad, place):
    assert f"train.jsonl:2: {place}" in model.refusal([row(), bad])
