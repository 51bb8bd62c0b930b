"""choose_packages.py PYTHON [cuda]: prints the folders of PyTorch and pyarrow for pip's build.

The PyTorch is PYTHON's if ftune supports it, since that saves gigabytes, and else the pinned one.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

from launcher import Interface, interface_of, own_copy

HERE = Path(__file__).resolve().parent
PINS = HERE.parent / "pins"


def pinned(package: str, pins: str) -> list[str]:
    return re.findall(rf"^{package}==(\S+)", (PINS / pins).read_text(), re.MULTILINE)


def pinned_copy(package: str) -> Path:
    return own_copy(package, pinned(package, "python-build.txt")[0])


def users_torch(python: str) -> Path | None:
    hiding_it = ("PYTHONPATH", "PYTHONNOUSERSITE")  # pip sets these for a build.
    variables = {name: value for name, value in os.environ.items() if name not in hiding_it}
    question = "import launcher; print(launcher.environments_torch() or '', end='')"
    folder = subprocess.check_output([python, "-Bc", question], cwd=HERE, env=variables, text=True)
    return Path(folder) if folder else None


def is_supported(torch: Path, with_cuda: bool) -> bool:
    release, cuda_major = interface_of(torch)
    releases = [Interface.of(pin, None).release for pin in pinned("torch", "supported.txt")]
    # The build takes CUDA's libraries from NVIDIA's wheels, which a conda package doesn't bring.
    has_cuda = (PINS / f"cuda-{cuda_major}.txt").exists() and (torch.parent / "nvidia").exists()
    return release in releases and (has_cuda or not with_cuda)


def main() -> None:
    python, *wants = sys.argv[1:]
    torch = users_torch(python)
    print(torch if torch and is_supported(torch, "cuda" in wants) else pinned_copy("torch"))
    print(pinned_copy("pyarrow"))


if __name__ == "__main__":
    main()
