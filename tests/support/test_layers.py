"""Layers keep to their order, and generic code names no objective and no kind of block."""

import re
import subprocess

from harness import ROOT


def lines_with(pattern, folders):
    files = [file for folder in folders for file in folder.rglob("*.[ch]pp")]
    assert files
    return [
        f"{file}: {line}"
        for file in files
        for line in file.read_text().splitlines()
        if re.search(pattern, line)
    ]


def test_the_loop_the_planner_and_the_reports_name_no_objective():
    objectives = [path.name for path in (ROOT / "lib/objectives").iterdir() if path.is_dir()]
    folders = [ROOT / "lib" / name for name in ["run", "planner", "setup", "report"]]
    assert lines_with(f"(?i:{'|'.join(objectives)})(?![a-z])", folders) == []


def test_only_the_model_knows_the_kinds_of_block():
    description = (ROOT / "lib/model/description.hpp").read_text()
    kinds = re.search(r"BlockDescription =\s*std::variant<(.*?)>", description, re.DOTALL)[1]
    folders = [path for path in (ROOT / "lib").iterdir() if path.is_dir() and path.name != "model"]
    assert lines_with("|".join(re.findall(r"\w+", kinds)), folders) == []


def test_the_build_refuses_an_include_of_a_higher_layer(tmp_path):
    def check(allowed):
        command = ["cmake", f"-DFOLDER={tmp_path}", f"-DALLOWED={allowed}", "-P"]
        command.append(ROOT / "scripts/cmake/check_includes.cmake")
        return subprocess.run(command, capture_output=True, text=True, check=False)

    (tmp_path / "batch.hpp").write_text('#include "support/a.hpp"\n#include "data/b.hpp"\n')
    assert check("support,data").returncode == 0
    refused = check("support")
    assert refused.returncode != 0 and "data/b.hpp" in refused.stderr
