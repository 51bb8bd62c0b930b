"""What the programs that serve a user's rewards and tools have in common.

The build puts the text of all of them into ftune. They run in the user's own Python, so they need
only the standard library of 3.8.
"""

from __future__ import annotations

import difflib
import faulthandler
import functools
import inspect
import json
import os
import signal
import sys
import threading
import traceback
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any


class MisuseError(Exception):
    """A mistake that a traceback would not explain."""


class Channel:
    """Takes the standard streams. Other code reads nothing, and prints to ftune's log."""

    def __init__(self) -> None:
        self.requests, self._replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        self._lock = threading.Lock()
        with Path(os.devnull).open("rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)
        # In an ASCII locale, printing a completion would raise.
        streams: tuple[Any, ...] = (sys.stdout, sys.stderr)
        for stream in streams:
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
        # After a crash, or the SIGTERM that ends a call which hangs, the log shows where it was.
        faulthandler.enable()
        faulthandler.register(signal.SIGTERM, chain=True)

    def reply(self, message: dict[str, Any]) -> None:
        line = json.dumps(message, ensure_ascii=False).encode(errors="replace") + b"\n"
        with self._lock:
            self._replies.write(line)
            self._replies.flush()


def load(file: Path) -> ModuleType:
    """Imports the file from its source: cached bytecode can miss an edit."""
    sys.argv = [str(file)]
    sys.path.insert(0, str(file.parent))
    module = ModuleType(f"{file.stem}_reward" if file.stem in sys.modules else file.stem)
    module.__file__ = str(file)
    sys.modules[module.__name__] = module
    exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
    return module


def find(module: ModuleType, name: str, kind: str = "function") -> Any:
    found = getattr(module, name, None)
    if callable(found) or (kind == "factory" and isinstance(found, Mapping)):
        return found
    known = [key for key, value in vars(module).items() if callable(value)]
    hints = [f' Did you mean "{near}"?' for near in difflib.get_close_matches(name, known, n=1)]
    raise MisuseError(f'{module.__file__} has no {kind} "{name}".{"".join(hints)}')


def is_async(function: Any) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    return any(map(inspect.iscoroutinefunction, [function, type(function).__call__]))


def taken_by(function: Any, offered: dict[str, Any]) -> dict[str, Any]:
    """Those of the keywords that it has a parameter for."""
    signature = inspect.signature(function)
    taken = offered
    if all(each.kind != each.VAR_KEYWORD for each in signature.parameters.values()):
        taken = {key: value for key, value in offered.items() if key in signature.parameters}
    try:
        signature.bind(**taken)
    except TypeError as error:
        raise MisuseError(f"{error}; it can have {', '.join(offered)}") from None
    return taken


def explain(error: BaseException) -> str:
    if isinstance(error, MisuseError):
        return str(error)
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_code.co_filename == "<ftune>":
        frames = frames.tb_next
    lines = traceback.format_exception(type(error), error, frames)
    return f"it raised {type(error).__name__}\n{''.join(lines).rstrip()}"
