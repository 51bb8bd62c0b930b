"""No C++ name is defined twice, and the check for that finds each kind."""

import subprocess
import sys

import pytest

from harness import CACHE, ROOT


def check(*folders):
    command = [sys.executable, ROOT / "scripts/one_definition.py", CACHE / "ctags/bin/ctags"]
    return subprocess.run([*command, *folders], capture_output=True, text=True, check=False)


def check_pair(folder, one, other, suffix=".cpp"):
    (folder / "one.hpp").write_text(f"#pragma once\nnamespace ftune::ops {{\n{one}\n}}\n")
    (folder / f"other{suffix}").write_text(f"namespace ftune {{ namespace ops {{\n{other}\n}} }}\n")
    return check(folder)


def test_the_project_defines_each_name_once():
    done = check(*(ROOT / folder for folder in ("apps", "kernels", "lib", "tests")))
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("struct Twice { std::string text; };", "class Twice final : Base { int number_; };"),
        ("struct alignas(16) Twice {};", "enum class Twice : std::uint8_t { only };"),
        ("template <typename T> struct Twice {};", "union Twice { int number; };"),
        ("struct Outer { struct Twice {}; };", "struct Outer::Twice { int number; };"),
        ("inline int Twice(Path a) { return 1; }", "constexpr int Twice(fs::path) { return 2; }"),
        ("inline void Twice(std::size_t a = f(1, 2)) {}", "void Twice(const size_t /*b*/) {}"),
        ("void Twice(std::map<A, B> a, int b) {}", "void Twice(std::map<A, B> c, int d) {}"),
        ("inline constexpr int Twice = 1;", "inline constexpr int Twice = 2;"),
    ],
)
def test_a_second_definition_is_refused_with_both_places(one, other, tmp_path):
    done = check_pair(tmp_path, one, other)
    assert done.returncode == 1
    assert "Twice is also defined at" in done.stderr
    assert "one.hpp:3" in done.stderr and "other.cpp:2" in done.stderr


@pytest.mark.parametrize("suffix", [".cu", ".cuh"])
def test_kernels_are_read_too(suffix, tmp_path):
    kernel = "template <typename T> __global__ void __launch_bounds__(128) twice(T job) {}"
    assert "ftune::ops::twice is also" in check_pair(tmp_path, kernel, kernel, suffix).stderr


@pytest.mark.parametrize(
    "other",
    [
        "namespace { struct Once {}; int once(int a) { return a; } }",
        "namespace inner { struct Once {}; }",
        "static int once(int a) { return a; }",
        "struct Once; int once(int a);",
        "int once(std::string_view a) { struct Once {}; return 0; }",
        'TEST_CASE("a test") { struct Once {}; }',
        "constexpr int kOnce = 2;",
    ],
)
def test_what_the_language_keeps_apart_is_accepted(other, tmp_path):
    one = "struct Once {}; inline int once(int a) { return a; } constexpr int kOnce = 1;"
    done = check_pair(tmp_path, one, other)
    assert done.returncode == 0, done.stderr
