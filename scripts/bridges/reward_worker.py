"""Serves one reward function, written for TRL, over the JSON lines of docs/rewards.md.

The arguments are the function's file, its name, and how many threads may call it.
"""

from __future__ import annotations

import asyncio
import functools
import inspect
import json
import math
import pickle
import queue
import reprlib
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Client
from pathlib import Path
from types import SimpleNamespace, new_class
from typing import Any

from ftune_user_code import Channel, MisuseError, explain, find, is_async, load, taken_by

# One for all calls, since a function may keep a client that is bound to it.
LOOP = asyncio.new_event_loop()
ASYNC_CONCURRENCY = 64


def class_from(lineage: list[Any]) -> type:
    """An object's class here, or else one of its name with the bases that are. Imports nothing."""
    found: dict[type, None] = {}
    for module_name, file, name in lineage:
        for key, module in list(sys.modules.items()):
            if key != module_name and not is_same(
                getattr(module, "__dict__", {}).get("__file__"), file
            ):
                continue
            each: Any = module
            for part in name.split("."):
                each = getattr(each, part, None)
            if isinstance(each, type) and key != "typing":  # Generic can't be a base as it is.
                found[each] = None
    bases = [one for one in found if not any(one in other.__mro__[1:] for other in found)]
    own = lineage[0][2]
    if [base.__qualname__ for base in bases] == [own]:
        return bases[0]
    return new_class(own.rpartition(".")[2], tuple(bases))


def is_same(one: Any, other: str | None) -> bool:
    """Whether they name one file, which a reward may have imported under another name."""
    if not isinstance(one, str) or other is None or not one.endswith(other.rpartition("/")[2]):
        return False
    return Path(one).resolve() == Path(other).resolve()


class Remote:
    """An environment, or a part of one that can't be copied, in the process that holds it."""

    __slots__ = ("_ftune",)  # So that `__dict__` is the object's.
    _ftune: tuple[dict[str, Any], int, list[Any]]

    def __init__(self, link: dict[str, Any], handle: int, lineage: list[Any]) -> None:
        object.__setattr__(self, "_ftune", (link, handle, lineage))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return class_from(self._ftune[2])

    def __reduce__(self) -> tuple[Any, ...]:
        return stand_in, self._ftune

    def _ask(self, operation: str, /, *arguments: Any, **keywords: Any) -> Any:
        link, handle, _ = self._ftune
        with Client("\0" + link["address"], authkey=link["key"].encode()) as connection:
            connection.send((link["episode"], handle, operation, arguments, keywords))
            kind, content, was_awaited = connection.recv()
        if kind == "error":
            raise pickle.loads(content)
        value = stand_in(link, *content) if kind == "handle" else pickle.loads(content)
        return asyncio.sleep(0, value) if was_awaited else value


PARTS = ["getattr", "setattr", "delattr", "getitem", "setitem", "contains"]
for operation in [*PARTS, "call", "len", "iter", "next", "bool", "str", "repr"]:
    setattr(Remote, f"__{operation}__", functools.partialmethod(Remote._ask, operation))


def stand_in(link: dict[str, Any], handle: int, lineage: list[Any]) -> Any:
    name = lineage[0][2].rpartition(".")[2]  # For `type(each).__name__`.
    return type(name, (Remote,), {"__slots__": ()})(link, handle, lineage)


def environment_of(given: dict[str, Any]) -> Any:
    link = given.get("link")
    if not link:
        return SimpleNamespace(**given.get("state", {}))
    if link["folder"] not in sys.path:
        sys.path.append(link["folder"])  # For the classes of what is copied.
    remote = stand_in(link, 0, link["lineage"])
    try:
        str(remote)
    except ConnectionRefusedError:  # It is on another machine.
        members = {"__class__": property(lambda _: class_from(link["lineage"]))}
        return type(type(remote).__name__, (SimpleNamespace,), members)(**given["state"])
    return remote


def trl_arguments(request: dict[str, Any]) -> dict[str, Any]:
    texts = request["completions"]
    # Each completion gets a copy of the row, since a function may change what it is given.
    rows = json.loads(json.dumps([request["row"]] * len(texts)))
    columns = {column: [row[column] for row in rows] for column in request["row"]}
    prompts = columns.pop("prompt")
    completions = texts
    if "messages" in request:
        completions = request["messages"]
    elif isinstance(prompts[0], list):
        completions = [[{"role": "assistant", "content": text}] for text in texts]
    if "environments" in request:
        prompts = [each["prompt"] for each in request["environments"]]
        columns["environments"] = list(map(environment_of, request["environments"]))
    return {
        **columns,
        "prompts": prompts,
        "completions": completions,
        "completion_ids": request["completion_ids"],
        "trainer_state": SimpleNamespace(
            global_step=request["step"], max_steps=request["max_steps"]
        ),
    }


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
    return json.loads(
        text,
        parse_constant=lambda _: None,
        parse_int=lambda digits: digits if math.isinf(float(digits)) else int(digits),
    )


async def answer(function: Callable[..., Any], line: bytes) -> dict[str, Any]:
    """It suspends only if the function is async."""
    metrics: dict[str, list[float]] = {}
    extra: dict[str, list[Any]] = {}

    def log_metric(name: str, value: float) -> None:
        if math.isfinite(value):
            metrics.setdefault(name, []).append(float(value))

    def log_extra(column: str, values: list[Any]) -> None:
        extra.setdefault(column, []).extend(map(to_plain, values))

    try:
        loggers = {"log_metric": log_metric, "log_extra": log_extra}
        result = function(**taken_by(function, {**trl_arguments(json.loads(line)), **loggers}))
        if inspect.isawaitable(result):
            result = await result if is_async(function) else LOOP.run_until_complete(result)
        scores = to_scores(result)
    except BaseException as error:  # A call of sys.exit too.
        return {"error": explain(error)}
    means = {name: sum(values) / len(values) for name, values in metrics.items()}
    offer = {"concurrency": ASYNC_CONCURRENCY} if is_async(function) else {}
    return {"rewards": scores, "metrics": means, "extra": extra, **offer}


def answer_now(function: Callable[..., Any], line: bytes) -> dict[str, Any]:
    """With no event loop running, so that the function may start its own."""
    try:
        answer(function, line).send(None)
    except StopIteration as done:
        return dict(done.value)
    raise AssertionError


def start_on_loop(function: Callable[..., Any], line: bytes) -> Future[dict[str, Any]]:
    """A task's own future would be settled only once all other calls have had their turn."""
    reply: Future[dict[str, Any]] = Future()

    async def settle() -> None:
        reply.set_result(await answer(function, line))

    asyncio.run_coroutine_threadsafe(settle(), LOOP)
    return reply


def serve_together(channel: Channel, start: Callable[[bytes], Future[dict[str, Any]]]) -> None:
    """Starts each request as it comes, and replies in their order. The main thread runs LOOP."""
    started: queue.SimpleQueue[Future[dict[str, Any]]] = queue.SimpleQueue()

    def read() -> None:
        for line in channel.requests:
            started.put(start(line))
        LOOP.call_soon_threadsafe(LOOP.stop)

    def write() -> None:
        while True:
            channel.reply(started.get().result())

    for work in (read, write):
        threading.Thread(target=work, daemon=True).start()
    LOOP.run_forever()


def main(file: str, name: str, threads: str) -> None:
    channel = Channel()
    asyncio.set_event_loop(LOOP)
    try:
        function = find(load(Path(file)), name)
    except BaseException as error:
        channel.reply({"error": explain(error)})
        return
    if is_async(function):
        serve_together(channel, functools.partial(start_on_loop, function))
    elif int(threads) > 1:
        pool = ThreadPoolExecutor(int(threads))
        serve_together(channel, lambda line: pool.submit(answer_now, function, line))
    else:
        for line in channel.requests:
            channel.reply(answer_now(function, line))


if __name__ == "__main__":
    main(*sys.argv[1:])
