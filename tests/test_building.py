"""What the scripts choose to compile, and how they group it."""

import os
import subprocess
import sys

import pytest

from harness import ROOT


def cuda_settings(folder, cards, nvcc, major=13, **variables):
    """On a machine whose nvidia-smi lists `cards`, and whose nvcc is of that release."""
    for name, output in {"nvidia-smi": "\n".join(cards), "nvcc": f"release {nvcc}, V"}.items():
        (folder / name).write_text(f"#!/bin/sh\necho '{output}'")
        (folder / name).chmod(0o755)
    variables |= {"PATH": f"{folder}:/usr/bin:/bin", "FTUNE_CACHE": "/cache"}
    variables["CUDACXX"] = "nvcc" if nvcc else "no-nvcc"
    script = f"set -euo pipefail; source scripts/environment.sh; cuda_settings {major}"
    lines = subprocess.check_output(["bash", "-c", script], cwd=ROOT, env=variables, text=True)
    return dict(line.split("=") for line in lines.splitlines())


@pytest.mark.parametrize(
    ("cards", "architectures"),
    [
        (["7.5", "7.5"], "75-real"),
        (["12.1", "8.9", "6.0"], "89-real;120-real"),
        (["10.3"], "100-real"),
    ],
)
def test_it_compiles_for_the_cards_that_are_there(cards, architectures, tmp_path):
    assert cuda_settings(tmp_path, cards, nvcc=None) == {
        "CMAKE_CUDA_COMPILER": "/cache/cuda-13/bin/nvcc",
        "CMAKE_CUDA_ARCHITECTURES": architectures,
    }


@pytest.mark.parametrize("cards", [[], ["6.0"], ["No devices were found"]])
def test_with_no_usable_card_only_an_nvcc_turns_cuda_on(cards, tmp_path):
    assert cuda_settings(tmp_path, cards, nvcc=None) == {"FTUNE_CUDA": "OFF"}
    assert cuda_settings(tmp_path, cards, "13.0") == {"CMAKE_CUDA_COMPILER": f"{tmp_path}/nvcc"}
    assert cuda_settings(tmp_path, cards, "13.0", FTUNE_CUDA="OFF") == {"FTUNE_CUDA": "OFF"}


@pytest.mark.parametrize(
    ("nvcc", "major", "fits"),
    [("13.2", 13, True), ("12.8", 13, False), ("12.8", 12, True), ("12.5", 12, False)],
)
def test_an_nvcc_that_doesnt_fit_pytorch_is_passed_over(nvcc, major, fits, tmp_path):
    compiler = cuda_settings(tmp_path, ["7.5"], nvcc, major)["CMAKE_CUDA_COMPILER"]
    assert compiler == (f"{tmp_path}/nvcc" if fits else f"/cache/cuda-{major}/bin/nvcc")


@pytest.mark.parametrize(
    ("private", "later", "groups"),
    [
        ("int half(int whole) {", "int twice(int whole) { return whole.half(); }  // half", "0;0"),
        ("int half(int whole) {", "double f() { return half(0.5); }", "0;1"),
        ("int half(int whole) {", '#include "half.hpp"', "0;1"),
        ("std::map<int, int>\nhalf(int whole) {", "int half;", "0;1"),
        ("constexpr std::array half{1, 2};", "int half;", "0;1"),
        ("template <typename T>\nstruct Half : Base {", "Half one;", "0;1"),
        ("using Half = short;", "Half one;", "0;1"),
        ("enum Part { half, third };", "int f() { return third; }", "0;1"),
        ("using namespace other;", "int one;", "0;1"),
        ("using other::half;", "int half;", "0;1"),
        ("bool operator==(Half, Half) {", "int one;", "0;1"),
    ],
)
def test_no_source_sees_a_private_name_of_its_unity_group(private, later, groups, tmp_path):
    (tmp_path / "half.hpp").write_text("double half(double);")
    (tmp_path / "a.cpp").write_text(f"namespace {{\n{private}\n}}  // namespace\n")
    (tmp_path / "b.cpp").write_text(later)
    command = [sys.executable, ROOT / "scripts/cmake/unity_groups.py", ".", "a.cpp", "b.cpp"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == groups


@pytest.mark.parametrize("name", ["installer", "venv"])
def test_setup_leaves_a_users_folder_of_the_same_name(name, tmp_path):
    (tmp_path / name).mkdir()
    (tmp_path / name / "mine").touch()
    variables = os.environ | {"FTUNE_CACHE": str(tmp_path)}
    done = subprocess.run([ROOT / "scripts/setup"], env=variables, capture_output=True, text=True)
    assert done.returncode == 1 and f"{tmp_path / name} isn't ftune's" in done.stderr
    assert [file.name for file in (tmp_path / name).iterdir()] == ["mine"]
