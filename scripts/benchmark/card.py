"""The first GPU's memory as its driver sees it, which counts all that a process takes."""

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass


@dataclass
class Usage:
    peak_bytes: int = 0


class Card:
    def __init__(self) -> None:
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._context = ctypes.c_void_p()
        self._call("cuInit", 0)
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(self._context), 0)

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._driver, name)(*arguments):
            raise RuntimeError(f"{name} failed with status {status}")

    def name(self) -> str:
        text = ctypes.create_string_buffer(256)
        self._call("cuDeviceGetName", text, len(text), 0)
        return text.value.decode()

    def free_bytes(self) -> int:
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        self._call("cuCtxSetCurrent", self._context)
        self._call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        return free.value

    @contextmanager
    def leaving_free(self, amount: int | None) -> Iterator[None]:
        """Takes all but `amount` bytes as ballast, if that is given."""
        ballast = ctypes.c_uint64()
        if amount is not None:
            size = ctypes.c_size_t(self.free_bytes() - amount)
            self._call("cuMemAlloc_v2", ctypes.byref(ballast), size)
        try:
            yield
        finally:
            self._call("cuMemFree_v2", ballast)

    @contextmanager
    def watching(self) -> Iterator[Usage]:
        """Samples how much more of the card is in use than when it began."""
        usage, before, done = Usage(), self.free_bytes(), threading.Event()

        def sample() -> None:
            while not done.wait(0.01):
                usage.peak_bytes = max(usage.peak_bytes, before - self.free_bytes())

        sampler = threading.Thread(target=sample)
        sampler.start()
        try:
            yield usage
        finally:
            done.set()
            sampler.join()


class NoCard:
    """For workloads on the CPU."""

    def name(self) -> str:
        return f"{len(os.sched_getaffinity(0))} CPU cores"

    def leaving_free(self, _amount: int | None) -> AbstractContextManager[None]:
        return nullcontext()

    def watching(self) -> AbstractContextManager[Usage]:
        return nullcontext(Usage())
