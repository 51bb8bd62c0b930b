"""compatibility.py [VERSION...]: checks the sources against the headers of other PyTorch releases.

By default those are the oldest and the newest in scripts/pins/supported.txt. It compiles only the
sources that use more of LibTorch than public ops, and checks that the others' ops exist. What
passed is remembered. The flags are those of build/, or of FTUNE_BUILD.
"""

import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tidy import BUILD, ROOT, with_headers

CACHE = Path(os.environ["FTUNE_CACHE"]) / "compatibility"
PUBLIC_OP = re.compile(r"^#include <(ATen/ops/[a-z].*)>", re.MULTILINE)
INTERNALS = re.compile(r"^#include <(?!ATen/ops/[a-z])(ATen|c10|torch)/", re.MULTILINE)


def headers_of(version: str) -> Path:
    folder = CACHE / version
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=CACHE) as temporary:
            pip = [
                sys.executable,
                "-m",
                "pip",
                "download",
                "--quiet",
                "--no-deps",
                "--no-cache-dir",
            ]
            subprocess.run([*pip, f"--dest={temporary}", f"torch=={version}"], check=True)
            with zipfile.ZipFile(next(Path(temporary).glob("*.whl"))) as wheel:
                names = [name for name in wheel.namelist() if name.startswith("torch/include/")]
                wheel.extractall(temporary, names)
            Path(temporary, "torch/include").rename(folder)
    return folder


def compiles(source: Path, command: str, headers: Path) -> bool:
    words = [re.sub(r".*/torch/include", str(headers), word) for word in shlex.split(command)]
    flags = words[: words.index("-Winvalid-pch")]  # The rest is the precompiled header and files.
    inputs = [path.read_bytes() for path in sorted(with_headers(source))]
    inputs += [flag.encode() for flag in flags if flag.startswith("-D")]
    mark = headers / hashlib.sha256(b"\0".join(inputs)).hexdigest()
    if not mark.exists() and subprocess.call([*flags, "-fsyntax-only", source]) == 0:
        mark.touch()
    return mark.exists()


def is_compatible(version: str, commands: dict[Path, str]) -> bool:
    headers = headers_of(version)
    texts = {path: path.read_text() for path in (ROOT / "lib").rglob("*.[ch]pp")}
    ops = {op for text in texts.values() for op in PUBLIC_OP.findall(text)}
    missing = sorted(op for op in ops if not (headers / op).exists())
    sources = [path for path in commands if INTERNALS.search(texts.get(path, ""))]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(lambda path: compiles(path, commands[path], headers), sources))
    print(f"PyTorch {version}: {sum(results)} of {len(results)} sources compile", flush=True)
    for op in missing:
        print(f"PyTorch {version} has no {op}")
    return all(results) and not missing


def main() -> None:
    CACHE.mkdir(parents=True, exist_ok=True)
    supported = re.findall(r"torch==(\S+)", (ROOT / "scripts/pins/supported.txt").read_text())
    entries = json.loads((BUILD / "compile_commands.json").read_text())
    commands = {Path(entry["file"]): entry["command"] for entry in entries}
    results = [
        is_compatible(each, commands) for each in sys.argv[1:] or (supported[0], supported[-1])
    ]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
