"""ftune deletes or replaces only what it wrote, and an earlier result only for a whole new one."""

import os
import resource
import shutil
import signal

import pytest
from safetensors.torch import load_file

import letters
import peer
from runs import Run, ftune, token_rows, write_rows

ROWS = token_rows(8, peer.VOCABULARY)
LONGER = "--step_scheduler.max_steps=6"


def four_steps(folder, model, **sections):
    steps = {"global_batch_size": 2, "max_steps": 4, "ckpt_every_steps": 2}
    return Run(folder, model, ROWS, **{"lora": {"rank": 2}, "step_scheduler": steps} | sections)


def contents(folder):
    return {
        str(file.relative_to(folder)): file.read_bytes()
        for file in folder.rglob("*")
        if file.is_file()
    }


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def put(file, text="mine"):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    return file


@pytest.mark.parametrize(
    "name",
    [
        "recipe.yaml",
        "metrics.jsonl",
        "summary.json",
        "report.html",
        "verify.json",
        "wandb/id",
        "checkpoints",
        "final/model.safetensors",
        "best/model.safetensors",
    ],
)
def test_a_file_in_the_way_is_refused_even_with_overwrite(model, name, tmp_path):
    run = four_steps(tmp_path, model, validation_dataset={"fraction": 0.25})
    put(run.path / name)
    assert "which ftune didn't write" in run.train("--overwrite", status=2).log
    assert contents(run.path) == {name: b"mine"}


def test_another_tools_checkpoints_are_kept(model, tmp_path):
    run = four_steps(tmp_path, model)
    put(run.checkpoint(2) / "state.pt")
    run.train("--overwrite")
    assert (run.path / "checkpoints/step_000002.kept/state.pt").read_text() == "mine"


def test_a_run_in_the_folder_of_its_own_recipe_and_data(model, tmp_path):
    run = four_steps(tmp_path, model, output_dir=".")
    data = run.data.rename(tmp_path / "completions.jsonl")
    run.recipe.write_text(run.recipe.read_text().replace("train.jsonl", data.name) + "# Mine.\n")
    before = contents(tmp_path)
    for words in [[], ["--overwrite"]]:
        run.train(*words, cwd=tmp_path)
        assert contents(tmp_path).items() > before.items()


def test_grpo_refuses_to_write_completions_over_other_rows(tmp_path):
    run = letters.run(tmp_path, letters.save_model(tmp_path / "model"))
    rows = put(run.path / "completions.jsonl", '{"prompt": "ab"}\n')
    assert "completions.jsonl, which ftune didn't write" in run.train(status=2).log
    assert rows.read_text() == '{"prompt": "ab"}\n'


def test_an_edited_recipe_is_kept(model, tmp_path):
    run = four_steps(tmp_path, model).train()
    edited = (run.path / "recipe.yaml").read_text() + "# Mine.\n"
    put(run.path / "recipe.yaml", edited)
    run.resume(LONGER)
    assert (run.path / "recipe.yaml.kept").read_text() == edited


@pytest.mark.parametrize("way", ["base", "adapter", "linked weights", "data", "template"])
def test_an_input_of_the_run_is_never_replaced(model, way, tmp_path):
    run = four_steps(tmp_path, model, lora=False).train()
    words = [f"--model.name={run.final}"]
    if way == "adapter":
        four_steps(tmp_path / "tuned", run.final).train()
        words = [f"--model.name={tmp_path}/tuned/run/final"]
    elif way == "linked weights":
        linked = shutil.copytree(run.final, tmp_path / "linked", copy_function=os.symlink)
        words = [f"--model.name={linked}"]
    elif way == "data":
        words = [f"--dataset.path={write_rows(run.checkpoint(2) / 'rows.jsonl', ROWS)}"]
    elif way == "template":
        words = [f"--dataset.chat_template={put(run.final / 'mine.jinja', '{{ messages }}')}"]
    before = contents(run.path)
    assert "which it would replace" in run.train("--overwrite", *words, status=2).log
    assert contents(run.path) == before


def test_a_checkpoint_is_no_output_dir(model, tmp_path):
    run = four_steps(tmp_path, model).train()
    words = ["--overwrite", f"--output_dir={run.checkpoint(4)}"]
    assert "is a checkpoint" in run.train(*words, status=2).log


@pytest.mark.parametrize("again", ["resume", "overwrite"])
def test_what_the_user_added_to_a_result_or_edited_in_it_is_kept(model, again, tmp_path):
    run = four_steps(tmp_path, model).train()
    earlier = run.weights_file().read_bytes()
    put(run.final / "gguf/mine.gguf")
    put(run.final / "README.md", "my card")
    run.train(f"--{again}", LONGER)
    assert run.weights_file().read_bytes() != earlier
    assert (run.final / "gguf/mine.gguf").read_text() == "mine"
    assert (run.final / "README.md.kept").read_text() == "my card"
    assert "Steps: 6" in (run.final / "README.md").read_text()


def test_an_edited_file_of_an_adapter_does_not_pass_for_part_of_a_whole_model(model, tmp_path):
    run = four_steps(tmp_path, model).train()
    with (run.final / "adapter_config.json").open("a") as file:
        file.write("\n")
    run.train("--overwrite", "--lora=false")
    assert [file.name for file in run.final.glob("adapter*")] == ["adapter_config.json.kept"]


def test_a_checkpoint_that_the_user_added_to_is_neither_pruned_nor_exported_with(model, tmp_path):
    run = four_steps(tmp_path, model, checkpoint={"keep_last": 1}).train()
    put(run.checkpoint(4) / "notes.txt")
    assert run.resume("--step_scheduler.max_steps=10").saved_steps() == [4, 10]
    ftune("export", "--ckpt", run.checkpoint(4), "--to", tmp_path / "exported")
    assert not (tmp_path / "exported/notes.txt").exists()
    run.train("--overwrite")
    assert (run.path / "checkpoints/step_000004.kept/notes.txt").read_text() == "mine"


def test_a_report_replaces_only_a_report(model, tmp_path):
    run = four_steps(tmp_path, model).train()
    rows = run.data.read_bytes()
    assert "is not a report" in ftune("report", run.path, "--to", run.data, status=2).stderr
    assert run.data.read_bytes() == rows
    for _ in range(2):
        ftune("report", run.path, "--to", tmp_path / "page.html")


def test_a_report_leaves_a_link_a_link(model, tmp_path):
    run = four_steps(tmp_path, model).train()
    link, page = tmp_path / "link.html", tmp_path / "page.html"
    link.symlink_to(page)
    assert "is not a report" in ftune("report", run.path, "--to", link, status=2).stderr
    page.touch()
    ftune("report", run.path, "--to", link)
    assert link.is_symlink() and "<html" in page.read_text()


@pytest.mark.parametrize("name", ["metrics.jsonl", "report.html"])
def test_a_link_or_a_folder_under_a_runs_name_is_in_the_way(model, name, tmp_path):
    run = four_steps(tmp_path, model)
    (run.path / name).mkdir(parents=True)
    assert "which ftune didn't write" in run.train("--overwrite", status=2).log
    (run.path / name).rmdir()
    (run.path / name).symlink_to(put(tmp_path / "mine", ""))
    assert "which ftune didn't write" in run.train("--overwrite", status=2).log


def test_an_empty_result_folder_and_a_tmpdir_that_is_gone_are_not_in_the_way(model, tmp_path):
    run = four_steps(tmp_path, model).train()
    shutil.rmtree(run.path)
    run.final.mkdir(parents=True)
    run.train()
    run.resume(env=os.environ | {"TMPDIR": str(tmp_path / "gone")})


@pytest.mark.parametrize("inventory", [None, "{"], ids=["left behind", "damaged"])
def test_a_run_goes_on_without_its_inventory(model, inventory, tmp_path):
    run = four_steps(tmp_path, model, validation_dataset={"fraction": 0.25}).train()
    put(run.final / "notes.txt")
    (run.path / ".inventory.json").unlink()
    if inventory:
        put(run.path / ".inventory.json", inventory)
    run.resume(LONGER)
    assert (run.final / "notes.txt").read_text() == "mine"
    assert "Steps: 6" in (run.final / "README.md").read_text()


def test_an_overwritten_run_is_kept_until_the_new_one_has_something(model, tmp_path):
    run = four_steps(tmp_path, model).train()
    final, saved = contents(run.final), contents(run.checkpoint(4))

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    run.train("--overwrite", "--lora.rank=64", status=1, preexec_fn=limit_files)
    assert contents(run.final) == final
    assert contents(run.path / "checkpoints/replaced/step_000004") == saved
    refusal = ftune("export", "--ckpt", run.path, "--to", tmp_path / "out", status=2).stderr
    assert "final/ is an earlier run's" in refusal

    assert "starts at step 1" in run.train("--resume", "--lora.rank=64").log
    assert contents(run.final) != final
    assert names_in(run.path / "checkpoints") == ["step_000002", "step_000004"]


def test_a_run_that_trains_on_keeps_its_result_and_is_known_by_its_newest_weights(model, tmp_path):
    run = four_steps(tmp_path, model).train()
    final = contents(run.final)
    run.resume(LONGER, "--step_scheduler.max_minutes=1e-6")
    assert contents(run.final) == final
    for step, named in [(5, run.path), (4, run.final)]:
        ftune("export", "--ckpt", named, "--to", tmp_path / f"step_{step}")
        exported, saved = (
            (folder / "adapter_model.safetensors").read_bytes()
            for folder in (tmp_path / f"step_{step}", run.checkpoint(step))
        )
        assert exported == saved


def test_the_next_start_clears_what_a_kill_left_and_nothing_else(model, tmp_path):
    run = four_steps(tmp_path, model).train()
    clean = contents(run.resume(LONGER).path).keys()
    run.train("--overwrite")
    temporary = tmp_path / "tmp"
    put(run.final / "notes.txt")
    run.final.rename(run.path / ".final.earlier")  # Between the two renames of a replacement.
    for litter in [
        ".final.new/adapter_config.json",
        "..best.new.partial/.adapter_config.json.7.partial",
        ".metrics.jsonl.7.partial",
        ".report.html.7.partial",
        "..inventory.json.7.partial",
        "checkpoints/.step_000006.partial/run.json",
        "checkpoints/.step_000001.removed/run.json",
    ]:
        put(run.path / litter)
    put(temporary / "ftune-a1b2c3/.ftune-temporary")
    mine = {".report.html.swp", "checkpoints/.step_notes", "final/notes.txt"}
    for name in mine - {"final/notes.txt"}:
        put(run.path / name)
    put(temporary / "ftune-mine/notes.txt")

    run.resume(LONGER, env=os.environ | {"TMPDIR": str(temporary)})
    assert contents(run.path).keys() == clean | mine
    assert names_in(temporary) == ["ftune-mine"]


def test_a_kill_during_the_checks_leaves_nothing_for_long(model, tmp_path):
    """The Python of the check against transformers kills the run."""
    python = put(tmp_path / "python", "#!/bin/sh\nkill -KILL $PPID\n")
    python.chmod(0o755)
    (tmp_path / "tmp").mkdir()
    environment = os.environ | {"TMPDIR": str(tmp_path / "tmp"), "FTUNE_PYTHON": str(python)}
    run = four_steps(tmp_path, model, verify={}).train(status=-signal.SIGKILL, env=environment)
    assert names_in(tmp_path / "tmp")
    run.resume("--verify=false", env=environment)
    assert not names_in(tmp_path / "tmp")


def test_a_checkpoint_holds_no_part_of_a_training_row(model, tmp_path):
    row = list(range(70, 110))
    run = Run(tmp_path, model, [{"input_ids": row}], lora={}).train()
    assert not set(load_file(run.checkpoint(1) / "probe.safetensors")["ids"].tolist()) & set(row)
