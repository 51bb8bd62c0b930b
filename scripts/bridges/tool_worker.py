"""Serves tools or an environment, written for TRL, over the JSON lines of docs/tools.md.

The arguments are "function" or "factory", a file, how many threads may run what isn't async, and
the names in the file.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import json
import math
import operator
import pickle
import random
import secrets
import sys
import threading
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, Listener
from pathlib import Path
from typing import Any

from ftune_tool_runner import Call, RaisedError, Runner, TimedOut
from ftune_tool_schema import schema_of
from ftune_user_code import Channel, MisuseError, explain, find, is_async, load, taken_by

ASYNC_CONCURRENCY = 256
LONGEST_RESULT = 1 << 22  # ftune cuts it further.
LONGEST_ATTRIBUTE = 4096
DEEPEST_ATTRIBUTE = 64
# What a reward's stand-in for an environment may ask of the real one.
OPERATIONS: dict[str, Callable[..., Any]] = {
    "call": lambda function, /, *arguments, **keywords: function(*arguments, **keywords),
    "getitem": operator.getitem,
    "setitem": operator.setitem,
    "contains": operator.contains,
    **{
        each.__name__: each
        for each in (getattr, setattr, delattr, len, iter, next, bool, str, repr)
    },
}


def text_of(result: Any) -> str:
    is_list = isinstance(result, list) and result
    kinds = {each.get("type") if isinstance(each, dict) else None for each in is_list or []}
    if kinds == {"text"} and all("text" in part for part in result):
        return "".join(part["text"] for part in result)
    if "image" in kinds and kinds <= {"text", "image"}:
        raise MisuseError("it gave a picture, and ftune's episodes hold only text")
    return str(result)


def fits_ftune(value: Any, depth: int = 0) -> bool:
    """Whether its reader of JSON takes the value, and keeps its whole numbers."""
    if isinstance(value, (dict, list, tuple)):
        parts = value.values() if isinstance(value, dict) else value
        return depth < DEEPEST_ATTRIBUTE and all(fits_ftune(part, depth + 1) for part in parts)
    return not isinstance(value, int) or -(2**63) <= value < 2**64


def state_of(environment: Any) -> dict[str, Any]:
    state = {}
    for name, value in list(getattr(environment, "__dict__", {}).items()):
        with contextlib.suppress(TypeError, ValueError, RecursionError):
            if name.startswith("_") or len(json.dumps(value, allow_nan=False)) > LONGEST_ATTRIBUTE:
                continue
            if fits_ftune(value):
                state[name] = value
    return state


def lineage_of(value: Any) -> list[tuple[str, str | None, str]]:
    """The module, the file and the name of its class, and of each base."""
    return [
        (
            each.__module__,
            getattr(sys.modules.get(each.__module__), "__file__", None),
            each.__qualname__,
        )
        for each in type(value).__mro__
    ]


def seed_generators(seed: int) -> None:
    random.seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(seed)


class Tools:
    def __init__(self, channel: Channel, runner: Runner, functions: list[Any]) -> None:
        self.channel = channel
        self.runner = runner
        self.schemas = list(map(schema_of, functions))
        names = [schema["function"]["name"] for schema in self.schemas]
        self.functions = dict(zip(names, functions))  # noqa: B905 (3.8 has no strict.)
        self.has_async = any(map(is_async, functions))

    def offer(self) -> dict[str, Any]:
        return {"concurrency": ASYNC_CONCURRENCY} if self.has_async else {}

    async def describe(self, _: dict[str, Any]) -> dict[str, Any]:
        return {"tools": self.schemas, **self.offer()}

    def function_for(self, request: dict[str, Any]) -> Any:
        return self.functions[request["name"]]

    async def call(self, request: dict[str, Any]) -> dict[str, Any]:
        work = functools.partial(self.function_for(request), **request["arguments"])
        show_life = functools.partial(self.channel.reply, {"id": request["id"], "working": True})
        call = Call(request["timeout_s"], "episode" in request, show_life)
        try:
            result = await self.runner.call(work, call)
            return {"result": text_of(result)[:LONGEST_RESULT]}
        except MisuseError as error:
            return {"fatal": f"in a call of {request['name']}, {error}"}
        except RaisedError as raised:
            if isinstance(raised.error, TimedOut):
                return {"timed_out": True}
            return {"error": str(raised.error)[:LONGEST_RESULT]}


class Environments(Tools):
    """An episode's number stands for an object, which later episodes of that number use again."""

    def __init__(self, channel: Channel, runner: Runner, factory: Any, file: Path) -> None:
        super().__init__(channel, runner, [])
        self.has_kinds = isinstance(factory, Mapping)
        self.factories = dict(factory) if self.has_kinds else {None: factory}
        self.spare = {kind: [make()] for kind, make in self.factories.items()}
        self.tools = {kind: self.examine(first) for kind, (first,) in self.spare.items()}
        classes = [type(first) for (first,) in self.spare.values()]
        self.rewards = list({each.__name__: 0 for each in classes if hasattr(each, "get_reward")})
        self.kinds: dict[int, Any] = {}
        self.objects: dict[int, list[Any]] = {}  # The environment, then the parts that were lent.
        self.link = {"address": secrets.token_hex(16), "key": secrets.token_hex(16)}
        self.link["folder"] = str(file.parent)
        listener = Listener(
            "\0" + self.link["address"], backlog=128, authkey=self.link["key"].encode()
        )
        threading.Thread(target=self.accept, args=(listener,), daemon=True).start()

    def examine(self, environment: Any) -> list[dict[str, Any]]:
        methods = dict(inspect.getmembers(type(environment), inspect.isfunction))
        if "reset" not in methods:
            raise MisuseError(f"{type(environment).__name__} has no method reset(self, **row)")
        public = [name for name in methods if not name.startswith("_")]
        self.has_async |= any(is_async(methods[name]) for name in public)
        tools = [name for name in public if name not in ("reset", "get_reward")]
        return [schema_of(getattr(environment, name)) for name in tools]

    async def describe(self, _: dict[str, Any]) -> dict[str, Any]:
        tools = {"environments": self.tools} if self.has_kinds else {"tools": self.tools[None]}
        return {**tools, "rewards": self.rewards, **self.offer()}

    @functools.cached_property
    def resetting(self) -> asyncio.Lock:
        """Before Python 3.10, it must be made on its loop."""
        return asyncio.Lock()

    async def reset(self, request: dict[str, Any]) -> dict[str, Any]:
        """One at a time, as in TRL, since they share the global generators."""
        async with self.resetting:
            return await self.reset_alone(request)

    async def reset_alone(self, request: dict[str, Any]) -> dict[str, Any]:
        episode, row = request["episode"], request["row"]
        kind = row.pop("environment") if self.has_kinds else None
        if episode in self.objects:
            self.spare[self.kinds[episode]].append(self.objects.pop(episode)[0])
        spare = self.spare[kind]
        environment = spare.pop() if spare else await self.runner.run(self.factories[kind])
        self.kinds[episode], self.objects[episode] = kind, [environment]
        named = inspect.signature(environment.reset).parameters
        seeds = {name: request[name] for name in ("seed", "group_seed") if name in named}
        given = taken_by(environment.reset, {**seeds, **row})
        reset = functools.partial(environment.reset, **given)
        seed_generators(request["seed"])
        text = await self.runner.run(reset)
        return {"text": "" if text is None else text_of(text)}

    def function_for(self, request: dict[str, Any]) -> Any:
        return getattr(self.objects[request["episode"]][0], request["name"])

    async def finish(self, request: dict[str, Any]) -> dict[str, Any]:
        environment = self.objects[request["episode"]][0]
        rewards = {}
        if hasattr(environment, "get_reward"):
            score = await self.runner.run(environment.get_reward)
            if score is not None and (not hasattr(score, "__float__") or math.isinf(score)):
                raise MisuseError(f"get_reward returned {score!r}; expected a number, or None")
            rewards[type(environment).__name__] = None if score is None else float(score)
        link = {**self.link, "episode": request["episode"], "lineage": lineage_of(environment)}
        return {"rewards": rewards, "state": state_of(environment), "link": link}

    def accept(self, listener: Listener) -> None:
        while True:
            with contextlib.suppress(Exception):  # Whoever lacks the key is turned away.
                lent = functools.partial(self.lend, listener.accept())
                threading.Thread(target=lent, daemon=True).start()

    def lend(self, connection: Connection[Any, Any]) -> None:
        """Does one thing for a reward's process. What can't be copied to it stays here."""
        with connection:
            episode, handle, operation, arguments, keywords = connection.recv()
            objects = self.objects[episode]
            work = functools.partial(OPERATIONS[operation], objects[handle], *arguments, **keywords)
            is_awaited = operation == "call" and is_async(objects[handle])
            try:
                value = asyncio.run_coroutine_threadsafe(
                    self.runner.run(work), self.runner.loop
                ).result()
            except RaisedError as raised:
                error = copied(raised.error) or pickle.dumps(RuntimeError(repr(raised.error)))
                connection.send(("error", error, False))
                return
            copy = None if callable(value) else copied(value)
            if copy is not None:
                connection.send(("copy", copy, is_awaited))
                return
            objects.append(value)
            handle = next(i for i, each in enumerate(objects) if each is value)
            connection.send(("handle", (handle, lineage_of(value)), is_awaited))


def copied(value: Any) -> bytes | None:
    try:
        return pickle.dumps(value)
    except Exception:
        return None


async def answer(channel: Channel, served: Tools, request: dict[str, Any]) -> None:
    try:
        reply = await getattr(served, request["op"])(request)
    except RaisedError as raised:
        reply = {"error": explain(raised.error)}
    except BaseException as error:
        reply = {"error": str(error) if request["op"] == "call" else explain(error)}
    channel.reply({"id": request["id"], **reply})


def main(kind: str, file: str, threads: str, *names: str) -> None:
    channel = Channel()
    runner = Runner(int(threads))
    try:
        module = load(Path(file))
        found = [find(module, name, kind) for name in names]
        served = (
            Environments(channel, runner, found[0], Path(file))
            if kind == "factory"
            else Tools(channel, runner, found)
        )
    except BaseException as error:  # A call of sys.exit too.
        channel.reply(
            {"id": json.loads(channel.requests.readline())["id"], "error": explain(error)}
        )
        return

    def read() -> None:
        for line in channel.requests:
            asyncio.run_coroutine_threadsafe(answer(channel, served, json.loads(line)), runner.loop)
        runner.for_main.put(None)

    threading.Thread(target=read, daemon=True).start()
    for job in iter(runner.for_main.get, None):
        job()


if __name__ == "__main__":
    main(*sys.argv[1:])
