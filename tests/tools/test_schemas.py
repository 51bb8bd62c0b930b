"""Schemas beside those of transformers, whose keys' order reaches the prompt too."""

import enum
import json
import typing

import pytest
from transformers.utils import get_json_schema

from harness import ROOT


class Unit(enum.Enum):
    METRE = "m"
    NONE = 0


def weather(city: str, days: int | None = None, unit: Unit = Unit.METRE) -> list[float]:
    """Looks the weather up.

    It may be slow.

    Args:
        city (str): Where, as in
            Paris: the capital. (choices: ["Paris", " Oslo"])

        days: For how long.
        unit:
            Of the snow's depth.

    Returns:
        A number for each day,
        in order.

    Raises:
        KeyError: Never.
    """


async def shapes(
    a: typing.Literal["x", 1],
    b: int | str,
    c: list[int] | dict[str, float] | None,
    d: tuple[int, bool],
    e: typing.Any,
    f: list | tuple,
    g: typing.List = (),  # noqa: UP006
) -> pytest.Item:
    """Takes all sorts.
    Args:
      a: A.
      b: B.
      c: C.
      d: D.
      e: E.
      f: F.
      g: G.
    """


class Game:
    def wait(self) -> None:
        """Does nothing."""


@pytest.mark.parametrize("function", [weather, shapes, Game().wait])
def test_a_schema_is_that_of_transformers(function, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts/bridges")
    from ftune_tool_schema import schema_of

    assert json.dumps(schema_of(function)) == json.dumps(get_json_schema(function))
