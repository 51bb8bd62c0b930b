"""tidy.py TOOLS CACHE [FILE...]: runs clang-tidy on every source of build/, or of FTUNE_BUILD.

A source that passed is remembered in CACHE by a hash of all that the result depends on, so it is
checked again only when it, one of its headers, its flags, the checks or the pins change.
"""

import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = Path(os.environ.get("FTUNE_BUILD", ROOT / "build"))
PINS = {ROOT / f"scripts/pins/{name}.txt" for name in ("libraries", "lint-tools", "python-build")}
INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)


def clang_flags(source: Path, command: str) -> list[str]:
    """The build's include paths and definitions. Its other flags are GCC's and nvcc's."""
    flags = ["-std=c++20", "-Wall", "-Wextra", "-Wno-missing-field-initializers"]
    words = iter(shlex.split(command))
    for word in words:
        if word in ("-isystem", "-idirafter"):
            flags += [word, next(words)]
        elif word.startswith(("-I", "-D")):
            flags.append(word)
    if source.suffix == ".cu":
        toolkit = Path(shlex.split(command)[0]).resolve().parent.parent
        flags += ["-xcuda", "--cuda-host-only", f"--cuda-path={toolkit}", "-nocudalib"]
        flags += ["-isystem", f"{toolkit}/include/cccl", "-Wno-unknown-cuda-version"]
    return flags


def with_headers(source: Path) -> set[Path]:
    found = {source}
    pending = [source]
    while pending:
        for name in INCLUDE.findall(pending.pop().read_text()):
            headers = {path for path in (ROOT / name, ROOT / "lib" / name) if path.is_file()}
            pending += headers - found
            found |= headers
    return found


def inputs(source: Path, flags: list[str]) -> Iterator[bytes]:
    command = " ".join([str(source), *flags])
    yield command.replace(str(BUILD), "/build").replace(str(ROOT), "").encode()
    settings = {folder / ".clang-tidy" for folder in source.parents if folder.is_relative_to(ROOT)}
    for path in sorted(with_headers(source) | settings | PINS):
        if path.exists():
            yield path.read_bytes()


def passes(source: Path, command: str, tools: Path, cache: Path) -> bool:
    flags = clang_flags(source, command)
    mark = cache / hashlib.sha256(b"\0".join(inputs(source, flags))).hexdigest()
    if mark.exists():
        return True
    done = subprocess.run(
        [tools / "clang-tidy", "--quiet", source, "--", *flags],
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode != 0:
        print(done.stdout or done.stderr, end="", flush=True)
        return False
    mark.touch()
    return True


def main() -> None:
    tools, cache, *only = (Path(word).resolve() for word in sys.argv[1:])
    cache.mkdir(parents=True, exist_ok=True)
    entries = json.loads((BUILD / "compile_commands.json").read_text())
    commands = {Path(entry["file"]): entry["command"] for entry in entries}
    sources = only or [path for path in commands if path.suffix in (".cpp", ".cu")]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(lambda path: passes(path, commands[path], tools, cache), sources))
    print(f"clang-tidy: {sum(results)} of {len(results)} sources are clean")
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
