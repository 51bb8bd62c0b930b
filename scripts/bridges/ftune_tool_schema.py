"""A function's JSON schema, from its type hints and its Google-style docstring.

It is the one that transformers makes, with the keys in the same order, as they reach the prompt.
"""

from __future__ import annotations

import enum
import inspect
import json
import re
import types
import typing
from collections.abc import Callable
from typing import Any

from ftune_user_code import MisuseError

SCALARS = {int: "integer", float: "number", str: "string", bool: "boolean", type(None): "null"}
PLAIN = {**SCALARS, list: "array", tuple: "array", dict: "object"}
UNIONS = (typing.Union, getattr(types, "UnionType", typing.Union))


def one_or_all(names: list[str]) -> str | list[str]:
    return names[0] if len(names) == 1 else names


def of_choices(values: list[Any]) -> dict[str, Any]:
    if not values or any(type(value) not in SCALARS for value in values):
        raise TypeError
    names = dict.fromkeys(SCALARS[type(value)] for value in values)
    return {"type": one_or_all(list(names)), "enum": values}


def of_union(hints: tuple[Any, ...]) -> dict[str, Any]:
    parts = [of_hint(hint) for hint in hints if hint is not type(None)]
    if len(parts) == 1:
        schema = parts[0]
    elif all(list(part) == ["type"] and isinstance(part["type"], str) for part in parts):
        schema = {"type": one_or_all(sorted({part["type"] for part in parts}))}
    else:
        schema = {"anyOf": parts}
    return {**schema, "nullable": True} if type(None) in hints else schema


def of_hint(hint: Any) -> dict[str, Any]:
    """Raises TypeError for a hint that JSON has no words for."""
    origin, inner = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any:
        return {}
    if isinstance(hint, enum.EnumMeta):
        return of_choices([member.value for member in typing.cast(Any, hint)])
    if origin is typing.Literal:
        return of_choices(list(inner))
    if origin in UNIONS:
        return of_union(inner)
    if (origin or hint) not in PLAIN or (origin is tuple and (len(inner) == 1 or ... in inner)):
        raise TypeError
    schema: dict[str, Any] = {"type": PLAIN[origin or hint]}
    if inner and origin is list:
        schema["items"] = of_hint(inner[0])
    elif inner and origin is tuple:
        schema["prefixItems"] = list(map(of_hint, inner))
    elif len(inner) == 2:
        schema["additionalProperties"] = of_hint(inner[1])
    return schema


def section(docstring: str, title: str, ends: str) -> str | None:
    parts = re.split(rf"\n\s*{title}:\n", docstring, maxsplit=1)
    return re.split(ends, parts[1])[0].rstrip() if len(parts) > 1 else None


def described_arguments(block: str) -> dict[str, str]:
    """A description goes on until a line with a name that is indented no further than its own."""
    lines: dict[str, list[str]] = {}
    current: list[str] = []
    indent = None
    for line in block.split("\n"):
        start = re.match(r"([ \t]*)(\w+)(?:[ \t]*\([^()]*\))?:(.*)", line)
        if start and (indent is None or len(start[1]) <= indent):
            indent = len(start[1])
            current = lines[start[2]] = [start[3]]
        else:
            current.append(line)
    return {name: " ".join(filter(None, map(str.strip, text))) for name, text in lines.items()}


def of_argument(hint: Any, description: str) -> dict[str, Any]:
    schema = of_hint(hint)
    choices = re.search(r"(?i)\(choices:(.*?)\)\s*$", description)
    if choices:
        values = json.loads(choices[1])
        schema["enum"] = [value.strip() if isinstance(value, str) else value for value in values]
        description = description[: choices.start()].strip()
    return {**schema, "description": description}


def schema_of(function: Callable[..., Any]) -> dict[str, Any]:
    name = getattr(function, "__name__", "operation")
    docstring = (inspect.getdoc(function) or "").strip()
    if not docstring:
        raise MisuseError(f"the tool {name} has no docstring, which tells the model what it does")
    described = described_arguments(section(docstring, "Args", "Returns:|Raises:") or "")
    hints = typing.get_type_hints(function)
    parameters = inspect.signature(function).parameters
    properties = {}
    for key in parameters:
        if key not in hints:
            raise MisuseError(f"the argument {key} of the tool {name} has no type hint")
        if key not in described:
            raise MisuseError(f'the docstring of the tool {name} lacks "{key}: ..." under "Args:"')
        try:
            properties[key] = of_argument(hints[key], described[key])
        except TypeError:
            raise MisuseError(
                f"the argument {key} of the tool {name} has the type {hints[key]}; expected str, "
                "int, float, bool, a Literal or an Enum, or a list, tuple, dict or union of those"
            ) from None

    required = [key for key, each in parameters.items() if each.default is each.empty]
    schema: dict[str, Any] = {
        "name": name,
        "description": re.split("Args:|Returns:|Raises:", docstring)[0].strip(),
        "parameters": {"type": "object", "properties": properties},
    }
    if required:
        schema["parameters"]["required"] = required
    try:
        schema["return"] = of_hint(hints["return"])
    except (KeyError, TypeError):
        return {"type": "function", "function": schema}
    returns = section(docstring, "Returns", "Raises:")
    if returns is not None:
        schema["return"]["description"] = returns.strip()
    return {"type": "function", "function": schema}
