"""The installed program runs wherever it is moved, on the PyTorch of its environment."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch

import peer
from harness import BUILD, ROOT
from runs import Run, outcome, token_rows


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    if not (BUILD / "cmake_install.cmake").exists():
        pytest.skip("needs the build folder")
    folder = tmp_path_factory.mktemp("installed")
    subprocess.run(["cmake", "--install", BUILD, "--prefix", folder / "first"], check=True)
    return shutil.move(folder / "first", folder / "moved here")


def launch(prefix, *words, python=(), **variables):
    command = [sys.executable, *python, prefix / "bin/ftune", *words]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


@pytest.mark.parametrize("tool", ["cmake", "ninja"])
def test_pip_builds_with_the_tools_that_are_tested(tool):
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["scikit-build"]
    pins = (ROOT / "scripts/pins/build-tools.txt").read_text().splitlines()
    assert f"{tool}={settings[tool]['version'].removeprefix('==')}" in pins


@pytest.mark.parametrize(
    ("library", "package"),
    [("CURL", "libcurl4-openssl-dev"), ("OpenSSL", "libssl-dev"), ("ZLIB", "zlib1g-dev")],
)
def test_a_build_without_a_system_library_says_what_to_install(library, package, tmp_path):
    options = ["-DFTUNE_CUDA=OFF", f"-DCMAKE_DISABLE_FIND_PACKAGE_{library}=ON"]
    command = ["cmake", "-G", "Ninja", "-S", ROOT, "-B", tmp_path, *options]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and package in done.stderr


def test_it_trains_as_the_built_program_does(prefix, tmp_path):
    model = peer.save_random_model(tmp_path / "model")
    run = Run(tmp_path, model, token_rows(4, peer.VOCABULARY), lora={})
    built = outcome(run.train().path)
    done = launch(prefix, "sft", run.recipe, "--overwrite")
    assert done.returncode == 0, done.stderr
    assert outcome(run.path) == built
    assert launch(prefix, "sft", tmp_path / "absent.yaml").returncode == 2
    assert (prefix / "share/ftune/recipes/data/quickstart_train.jsonl").exists()


def test_it_looks_for_no_library_where_it_was_built(prefix):
    headers = subprocess.check_output(["readelf", "-d", prefix / "libexec/ftune/ftune"], text=True)
    assert "runpath: [$ORIGIN]" in headers


def test_it_brings_the_libraries_that_neither_the_system_nor_pytorch_has(prefix):
    own = prefix / "libexec/ftune"
    variables = {"LD_LIBRARY_PATH": str(Path(torch.__file__).parent / "lib")}
    found = subprocess.check_output(["ldd", own / "ftune"], env=os.environ | variables, text=True)
    for library in ("libggml-base", "libutf8proc"):
        assert f"=> {own / library}.so" in found
    assert "not found" not in found


def test_the_version_names_what_it_was_built_against(prefix):
    assert f"LibTorch {torch.__version__}" in launch(prefix, "--version").stdout


def test_another_pytorch_or_none_is_explained(prefix, tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").touch()
    (tmp_path / "torch/version.py").write_text("__version__ = '2.4.1+cu121'\ncuda = '12.1'")
    other = launch(prefix, "--version", PYTHONPATH=str(tmp_path))
    assert other.returncode == 1 and "has PyTorch 2.4.1+cu121. Install" in other.stderr
    none = launch(prefix, "--version", python=["-I", "-S"])
    assert none.returncode == 1 and "has none. Install" in none.stderr
