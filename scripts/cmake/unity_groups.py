"""unity_groups.py LIB SOURCE...: prints, as a CMake list, the unity group of each source.

A group is compiled as one file, which parses headers and instantiates templates once. But then each
source sees the private names of those before it. So it joins a group only if neither it nor the
headers that it adds mention any of them, and its meaning stays the same.
"""

import re
import sys
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

MOST_LINES = 3000  # Keeps all cores busy, and a compiler within about 2 GiB.

INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)
COMMENT_OR_LITERAL = re.compile(r"""//.*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'""")
UNQUALIFIED_NAME = re.compile(r"(?<![\w.])(?<!->)(?<!std::)[A-Za-z_]\w*")
# These rely on clang-format, which starts a namespace's declarations in the first column.
UNNAMED_NAMESPACE = re.compile(r"^namespace \{$(.*?)^\}  // namespace$", re.MULTILINE | re.DOTALL)
DECLARED_NAME = re.compile(
    r"^(?:(?:struct|class|enum class|union) (\w+)"
    r"|(?!template|[\s}#]).*?(?<![:<\w])(\w+)(?: =| \{|[({\[;]))",
    re.MULTILINE,
)
USED_NAME = re.compile(r"^using [\w:]+::(\w+);", re.MULTILINE)
# What may change later code in other ways, so that its source must be the last of a group.
LEAK = re.compile(
    r"^(?:#define|#pragma|static |using namespace |enum (?!class)|\w[^(\n]* operator\W)",
    re.MULTILINE,
)


@cache
def code_of(path: Path) -> str:
    return COMMENT_OR_LITERAL.sub("", path.read_text(encoding="utf-8"))


@cache
def mentioned_names(path: Path) -> frozenset[str]:
    return frozenset(UNQUALIFIED_NAME.findall(code_of(path)))


def private_names(source: Path) -> set[str]:
    blocks = "".join(UNNAMED_NAMESPACE.findall(source.read_text(encoding="utf-8")))
    code = COMMENT_OR_LITERAL.sub("", blocks)
    declared = {of_type or other for of_type, other in DECLARED_NAME.findall(code)}
    return declared.union(USED_NAME.findall(code_of(source)))


@cache
def with_headers(path: Path, lib: Path) -> frozenset[Path]:
    names = INCLUDE.findall(path.read_text(encoding="utf-8"))
    headers = [
        root / name for name in names for root in (lib, lib.parent) if (root / name).is_file()
    ]
    return frozenset([path]).union(*(with_headers(header, lib) for header in headers))


@dataclass
class Group:
    files: set[Path] = field(default_factory=set)
    private: set[str] = field(default_factory=set)
    lines: int = 0
    closed: bool = False

    def admits(self, files: frozenset[Path]) -> bool:
        return not self.closed and all(
            self.private.isdisjoint(mentioned_names(path)) for path in files - self.files
        )

    def add(self, source: Path, files: frozenset[Path]) -> None:
        self.files |= files
        self.private |= private_names(source)
        self.lines += code_of(source).count("\n")
        self.closed = self.lines > MOST_LINES or LEAK.search(code_of(source)) is not None


def group_numbers(lib: Path, sources: list[Path]) -> list[int]:
    groups = [Group() for _ in sources]
    numbers = []
    for source in sources:
        files = with_headers(source, lib)
        number = next(number for number, group in enumerate(groups) if group.admits(files))
        groups[number].add(source, files)
        numbers.append(number)
    return numbers


if __name__ == "__main__":
    lib, *sources = map(Path, sys.argv[1:])
    print(*group_numbers(lib, sources), sep=";", end="")
