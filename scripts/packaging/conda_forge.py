"""conda_forge.py PINS PREFIX [--no-deps]: installs packages from conda-forge, with no conda client.

Their licences, which conda leaves behind in its cache, go to PREFIX/share/licenses.
"""

import argparse
import asyncio
import shutil
from pathlib import Path

import rattler


async def install(pins: Path, prefix: Path, with_dependencies: bool) -> None:
    lines = [line.partition("#")[0].strip() for line in pins.read_text().splitlines()]
    # NAME=VERSION=BUILD, as conda spells it.
    specs = [rattler.MatchSpec(line.replace("=", " ")) for line in lines if line]
    # Not the driver's version: a compiler for CUDA runs without one.
    system = [p for p in rattler.VirtualPackage.detect() if p.into_generic().name != "__cuda"]
    records = await rattler.solve(["conda-forge"], specs, virtual_packages=system)
    if not with_dependencies:
        records = [record for record in records if any(spec.matches(record) for spec in specs)]
    await rattler.install(records, prefix, show_progress=False)

    for path in prefix.glob("conda-meta/*.json"):
        record = rattler.PrefixRecord.from_path(path)
        licences = Path(record.extracted_package_dir, "info/licenses")
        if licences.exists():
            shutil.copytree(licences, prefix / "share/licenses" / record.name.normalized)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pins", type=Path)
    parser.add_argument("prefix", type=Path)
    parser.add_argument("--no-deps", action="store_true")
    arguments = parser.parse_args()
    asyncio.run(install(arguments.pins, arguments.prefix, not arguments.no_deps))
