"""one_definition.py CTAGS FOLDER...: fails if two files define the same C++ name.

Compilers see one file at a time, and the linker keeps either of two inline definitions, or takes
the first from a static library, without a word. So this reads the sources, which also finds a type
that has no symbols yet.

Unnamed namespaces and `static` are the way to share a name. Functions may be overloads if their
parameters differ. Two inline ones must differ in how many they have, since an alias can make two
spellings the same type.
"""

import json
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

OPTIONS = [
    "--quiet",
    "--options=NONE",
    "--recurse",
    "--output-format=json",
    "--sort=no",
    "--languages=C++",
    "--langmap=C++:.cpp.hpp.cu.cuh",
    "--kinds-C++=cfgsuv",
    "--fields=NFKnpstS",
    "--fields-C++={properties}{specialization}{template}",
    "-I__launch_bounds__+,__global__,__device__,__host__,__forceinline__,alignas+",
    # Catch2's macros, as what they stand for.
    "-DTEST_CASE(...)=static void test()",
    "-DTEMPLATE_TEST_CASE(...)=static void test()",
    "-DTEST_CASE_METHOD(...)=static void test()",
]
CONSTANT = re.compile(r"typename:const .*[^*]|.* const")


@dataclass(frozen=True)
class Definition:
    name: str
    file: str
    line: int
    parameters: tuple[str, ...] | None  # Their types, for a function.
    inline: bool

    def collides_with(self, other: "Definition") -> bool:
        if self.file == other.file:
            return False  # The compiler sees both.
        if self.parameters is None or other.parameters is None:
            return (self.parameters is None) == (other.parameters is None)
        if self.inline and other.inline:
            return len(self.parameters) == len(other.parameters)
        return self.parameters == other.parameters


def parameter_types(signature: str) -> tuple[str, ...]:
    """`(const Tensor & x,int n=f(1,2)) const` gives `Tensor &` and `int`."""
    types: list[list[str]] = [[]]
    depth = 0
    for word in re.findall(r"\w+|\S", signature.replace("std::", "")):
        depth -= word in ")>]}"
        if depth == 0 and word == ")":
            break
        if depth == 1 and word == ",":
            types.append([])
        elif depth > 0 and word != "const":
            types[-1].append(word)
        depth += word in "(<[{"
    declarations = (" ".join(words).partition(" =")[0] for words in types if words)
    return tuple(re.sub(r"(?<!:) \w+$", "", declaration) for declaration in declarations)


def definitions(ctags: str, folders: list[str]) -> Iterator[Definition]:
    done = subprocess.run([ctags, *OPTIONS, *folders], capture_output=True, text=True, check=False)
    if done.returncode != 0 or not done.stdout:
        sys.exit(f"ctags found no definitions in {folders}:\n{done.stderr}")
    for tag in map(json.loads, done.stdout.splitlines()):
        scope = tag.get("scope", "")
        name = f"{scope}::{tag['name']}".removeprefix("::")
        properties = set(tag.get("properties", "").split(","))
        if (
            tag.get("scopeKind") == "function"
            or "__anon" in name
            or "static" in properties
            or name == "main"
            or (tag["kind"] == "variable" and is_private_constant(tag, properties))
        ):
            continue
        yield Definition(
            name + tag.get("specialization", ""),
            tag["path"],
            tag["line"],
            parameter_types(tag["signature"]) if tag["kind"] == "function" else None,
            inline="template" in tag or bool(properties & {"inline", "constexpr", "consteval"}),
        )


def is_private_constant(tag: dict[str, str], properties: set[str]) -> bool:
    constant = "constexpr" in properties or CONSTANT.fullmatch(tag.get("typeref", ""))
    return bool(constant) and not properties & {"inline", "extern"}


def main() -> None:
    ctags, *folders = sys.argv[1:]
    by_name = defaultdict(list)
    for definition in definitions(ctags, folders):
        by_name[definition.name].append(definition)
    collisions = [
        f"{one.file}:{one.line}: {one.name} is also defined at {other.file}:{other.line}"
        for same_name in by_name.values()
        for one, other in combinations(same_name, 2)
        if one.collides_with(other)
    ]
    if collisions:
        advice = "Rename one of each pair, or move it into an unnamed namespace"
        sys.exit("\n".join([*sorted(collisions), advice]))


if __name__ == "__main__":
    main()
