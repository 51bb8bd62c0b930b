"""The installed program runs wherever it is moved, beside any PyTorch or none."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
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


def test_pip_installs_libraries_with_the_client_that_is_tested():
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["build-system"]["requires"]
    assert (ROOT / "scripts/pins/installer.txt").read_text().splitlines()[-1] in requirements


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
    for library in ("libggml-base", "libjpeg", "libutf8proc", "libwebpdecoder"):
        assert f"=> {own / library}.so" in found
    assert "not found" not in found


def test_the_version_names_what_it_was_built_against(prefix):
    assert f"LibTorch {torch.__version__}" in launch(prefix, "--version").stdout


def test_it_has_the_notices_of_the_code_that_it_ships(prefix):
    pins = re.findall(r"^([^#=]+)=", (ROOT / "scripts/pins/libraries.txt").read_text(), re.M)
    for name in {*pins, "ftune", "pyarrow", "torch"} - {"catch2", "pcre2-static"}:
        notices = (prefix / "share/ftune/licenses" / name).iterdir()
        assert any("copyright" in notice.read_text().lower() for notice in notices), name


def test_it_reads_parquet_with_its_own_arrow(prefix):
    own = prefix / "libexec/ftune"
    found = subprocess.check_output(["ldd", own / "ftune-parquet"], text=True)
    assert f"=> {own}/libarrow.so" in found and f"=> {own}/libparquet.so" in found


@pytest.fixture(scope="module")
def chat_model(smollm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    peer.save_random_model(folder, vocab_size=49152, rope_parameters=None, **sizes)
    for file in smollm.glob("*token*.json"):
        shutil.copy(file, folder)
    return folder


def make_torch(folder, version):
    """As much of a PyTorch as the launcher looks at."""
    (folder / "torch/lib").mkdir(parents=True)
    (folder / "torch/lib/libtorch_cpu.so").touch()
    (folder / "torch/__init__.py").touch()
    (folder / "torch/version.py").write_text(f"__version__ = '{version}'\ncuda = '13.0'")
    return folder


@pytest.fixture
def elsewhere(tmp_path):
    """The variables of an environment with another PyTorch, an empty cache and no network."""
    return {
        "PYTHONPATH": str(make_torch(tmp_path / "site", "2.4.1+cu130")),
        "FTUNE_CACHE": str(tmp_path / "cache"),
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": str(tmp_path),
    }


def test_beside_another_pytorch_it_fetches_its_own_once(prefix, elsewhere, tmp_path):
    release = torch.__version__.partition("+")[0]
    failed = launch(prefix, "--version", **elsewhere)
    assert failed.returncode == 1 and f"built against PyTorch {torch.__version__}" in failed.stderr
    assert not any(path.is_dir() for path in (tmp_path / "cache/packages").iterdir())

    with zipfile.ZipFile(tmp_path / f"torch-{release}-py3-none-any.whl", "w") as wheel:
        wheel.write(torch.version.__file__, "torch/version.py")
        about = f"torch-{release}.dist-info"
        wheel.writestr(
            f"{about}/METADATA", f"Metadata-Version: 2.1\nName: torch\nVersion: {release}"
        )
        wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr(f"{about}/RECORD", "")
    libraries = {"LD_LIBRARY_PATH": str(Path(torch.__file__).parent / "lib")}
    first, second = (launch(prefix, "--version", **elsewhere, **libraries) for _ in range(2))
    assert first.returncode == 0 and "Fetching" in first.stderr
    assert first.stdout == second.stdout and first.stdout.startswith("ftune ")
    assert second.stderr == ""
    assert "2.4.1" in (tmp_path / "site/torch/version.py").read_text()


@pytest.mark.parametrize("path", [None, "/the/users"])
def test_rewards_get_the_users_python_and_library_path(
    prefix, chat_model, path, tmp_path, monkeypatch
):
    for name in ("LD_LIBRARY_PATH", "FTUNE_PYTHON"):
        monkeypatch.delenv(name, raising=False)
    seen = tmp_path / "seen.json"
    (tmp_path / "reward.py").write_text(f"""
import json, os, pathlib, sys
def score(completions):
    pathlib.Path({str(seen)!r}).write_text(json.dumps([sys.prefix, os.getenv("LD_LIBRARY_PATH")]))
    return [float(len(completion)) for completion in completions]
""")
    reward = {"type": "python", "file": str(tmp_path / "reward.py"), "function": "score"}
    grpo = {"rewards": [reward], "num_generations": 2, "max_completion_length": 2}
    rows = [{"prompt": "a"}]
    run = Run(tmp_path, chat_model, rows, lora={}, grpo=grpo)
    variables = {"LD_LIBRARY_PATH": path} if path else {}
    done = launch(prefix, "eval", run.recipe, "--validation_dataset.path", run.data, **variables)
    assert done.returncode == 0, done.stderr
    assert json.loads(seen.read_text()) == [sys.prefix, path]


@pytest.mark.parametrize(
    ("version", "is_taken"),
    [("2.10.0", True), ("2.16.2", True), ("2.9.1", False), ("3.0.0", False)],
)
def test_pip_builds_against_the_environments_pytorch_if_it_can(version, is_taken, tmp_path):
    site = make_torch(
        tmp_path / f"user/lib/python3.{sys.version_info.minor}/site-packages", version
    )
    pins = re.findall(r"^(\w+)==(.+)", (ROOT / "scripts/pins/python-build.txt").read_text(), re.M)
    own = {name: tmp_path / f"packages/{name}-{pin}/{name}" for name, pin in pins}
    for folder in own.values():
        folder.mkdir(parents=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "user"], check=True)
    script = ROOT / "scripts/packaging/choose_packages.py"
    chosen = subprocess.check_output(
        [sys.executable, script, tmp_path / "user/bin/python"],
        env=os.environ | {"FTUNE_CACHE": str(tmp_path)},
        text=True,
    )
    assert chosen == f"{site / 'torch' if is_taken else own['torch']}\n{own['pyarrow']}\n"


def test_the_notebook_trains_resumes_and_exports(prefix, chat_model, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", f"{prefix / 'bin'}:{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)
    awkward = """-a 'b' "c" $(touch x) ${HOME} {d}; é"""
    data = Path(shutil.copy(ROOT / "recipes/data/quickstart_validation.jsonl", f"{awkward}.jsonl"))
    keys = {"step_scheduler.max_steps": 2, "step_scheduler.ckpt_every_steps": 1, "device": "cpu"}
    model = str(chat_model)
    settings = {"MODEL": model, "DATA": str(data), "FOLDER": awkward, "QUESTION": awkward}
    cells = json.loads((ROOT / "notebooks/finetune.ipynb").read_text())["cells"]

    def run_cells(**changes):
        names = {}
        for cell in cells:
            if cell["cell_type"] == "code" and cell["id"] != "install":
                exec("".join(cell["source"]), names)
                names |= settings | {"KEYS": keys} | changes

    run_cells()
    run = tmp_path / awkward / "run"
    whole = outcome(run)
    for lost in ("final", "checkpoints/step_000002"):
        shutil.rmtree(run / lost)
    data.unlink()
    capsys.readouterr()
    run_cells()
    assert "Resuming" in capsys.readouterr().out and outcome(run) == whole
    assert (tmp_path / awkward / "step_000002.gguf").read_bytes().startswith(b"GGUF")
    assert not list(tmp_path.rglob("x"))
    with pytest.raises(ValueError, match="other settings"):
        run_cells(MODEL="another")
