"""Serves one reward function, written for TRL, over the JSON lines of docs/rewards.md.

The arguments are the function's file and its name. The build puts this file's text into the
program. It runs in the user's own Python, so it needs only the standard library of 3.8.
"""

from __future__ import annotations

import asyncio
import difflib
import faulthandler
import inspect
import json
import math
import os
import reprlib
import signal
import sys
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, BinaryIO

# One for all calls, since a function may keep a client that is bound to it.
LOOP = asyncio.new_event_loop()


class MisuseError(Exception):
    """A mistake that a traceback would not explain."""


def take_standard_streams() -> tuple[BinaryIO, BinaryIO]:
    """Keeps them for the protocol. Other code reads nothing, and prints to ftune's log."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    with Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    # In an ASCII locale, printing a completion would raise.
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    return requests, replies


def load(file: Path, name: str) -> Callable[..., Any]:
    """Imports the file from its source: cached bytecode can miss an edit."""
    sys.argv = [str(file)]
    sys.path.insert(0, str(file.parent))
    module = ModuleType(f"{file.stem}_reward" if file.stem in sys.modules else file.stem)
    module.__file__ = str(file)
    sys.modules[module.__name__] = module
    exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
    function: object = getattr(module, name, None)
    if callable(function):
        return function
    known = [key for key, value in vars(module).items() if callable(value)]
    hints = [f' Did you mean "{near}"?' for near in difflib.get_close_matches(name, known, n=1)]
    raise MisuseError(f'{file} has no function "{name}".{"".join(hints)}')


def trl_arguments(request: dict[str, Any]) -> dict[str, Any]:
    texts = request["completions"]
    # Each completion gets a copy of the row, since a function may change what it is given.
    rows = json.loads(json.dumps([request["row"]] * len(texts)))
    columns = {column: [row[column] for row in rows] for column in request["row"]}
    prompts = columns.pop("prompt")
    is_chat = isinstance(prompts[0], list)
    return {
        **columns,
        "prompts": prompts,
        "completions": [[{"role": "assistant", "content": t}] for t in texts] if is_chat else texts,
        "completion_ids": request["completion_ids"],
        "trainer_state": SimpleNamespace(
            global_step=request["step"], max_steps=request["max_steps"]
        ),
    }


def call(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    signature = inspect.signature(function)
    if all(each.kind != each.VAR_KEYWORD for each in signature.parameters.values()):
        taken = {key: value for key, value in arguments.items() if key in signature.parameters}
    else:
        taken = arguments
    try:
        signature.bind(**taken)
    except TypeError as error:
        raise MisuseError(f"{error}; it can have {', '.join(arguments)}") from None
    result = function(**taken)
    if inspect.isawaitable(result):
        return LOOP.run_until_complete(result)
    return result


def to_scores(result: Any) -> list[float | None]:
    if hasattr(result, "tolist"):  # An array or a tensor.
        result = result.tolist()
    if isinstance(result, (str, bytes, Mapping)) or not hasattr(result, "__iter__"):
        raise MisuseError(f"it returned {reprlib.repr(result)}; expected a list of scores")
    scores = list(result)
    for index, score in enumerate(scores):
        if score is not None and (not hasattr(score, "__float__") or math.isinf(score)):
            raise MisuseError(
                f"it returned {reprlib.repr(score)} for completion {index}; expected a finite "
                "number, or None or NaN where it doesn't apply"
            )
    return [None if score is None or math.isnan(score) else float(score) for score in scores]


def to_plain(value: Any) -> Any:
    """`value` as strict JSON can hold it."""
    text = json.dumps(value, default=lambda v: v.tolist() if hasattr(v, "tolist") else str(v))
    return json.loads(text, parse_constant=lambda _: None)


def answer(function: Callable[..., Any], request: dict[str, Any]) -> dict[str, Any]:
    metrics: dict[str, list[float]] = {}
    extra: dict[str, list[Any]] = {}

    def log_metric(name: str, value: float) -> None:
        if math.isfinite(value):
            metrics.setdefault(name, []).append(float(value))

    def log_extra(column: str, values: list[Any]) -> None:
        extra.setdefault(column, []).extend(map(to_plain, values))

    arguments = {**trl_arguments(request), "log_metric": log_metric, "log_extra": log_extra}
    scores = to_scores(call(function, arguments))
    means = {name: sum(values) / len(values) for name, values in metrics.items()}
    return {"rewards": scores, "metrics": means, "extra": extra}


def explain(error: BaseException) -> str:
    if isinstance(error, MisuseError):
        return str(error)
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    lines = traceback.format_exception(type(error), error, frames)
    return f"it raised {type(error).__name__}\n{''.join(lines).rstrip()}"


def main(file: str, name: str) -> None:
    requests, replies = take_standard_streams()

    def reply(message: dict[str, Any]) -> None:
        replies.write(json.dumps(message, ensure_ascii=False).encode(errors="replace") + b"\n")
        replies.flush()

    # After a crash, or the SIGTERM that ends a call which hangs, the log shows where it was.
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)
    asyncio.set_event_loop(LOOP)
    try:
        function = load(Path(file), name)
        for line in requests:
            reply(answer(function, json.loads(line)))
    except BaseException as error:  # A call of sys.exit too.
        reply({"error": explain(error)})


if __name__ == "__main__":
    main(*sys.argv[1:])
