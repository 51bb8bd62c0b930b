"""Saves are written behind training. A disk that stalls or fills up shows that."""

import json
import os
import signal
from hashlib import sha256

import pytest

import peer
from harness import preload
from ranks import layout
from runs import DEVICES, Run, outcome, token_rows

ROWS = token_rows(8, peer.VOCABULARY)

# Syncing a file whose path has $STALLED in it waits for $GATE to exist. With $FULL, it fails.
DISK = r"""
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <cstdio>
#include <sys/syscall.h>
#include <unistd.h>
extern "C" int fsync(int descriptor) {
  char link[64], path[4096] = {};
  snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
  if (readlink(link, path, sizeof path - 1) < 0) abort();
  const auto named = [&](const char* key) { return getenv(key) && strstr(path, getenv(key)); };
  while (named("STALLED") && access(getenv("GATE"), F_OK) != 0) usleep(2000);
  if (!named("FULL")) return syscall(SYS_fsync, descriptor);
  errno = ENOSPC;
  return -1;
}
"""


@pytest.fixture(scope="module")
def disk(tmp_path_factory):
    return os.environ | preload(tmp_path_factory.mktemp("disk"), DISK)


def improving(folder, model, steps, every, **sections):
    """It validates on its own rows, so each validation is the best so far."""
    schedule = {"global_batch_size": 8, "max_steps": steps, "val_every_steps": every}
    return Run(
        folder,
        model,
        ROWS,
        validation_dataset={"path": str(folder / "train.jsonl")},
        step_scheduler=schedule,
        optimizer={"lr": 1e-3},
        **sections,
    )


def files_in(folder):
    return {file.name: file.read_bytes() for file in folder.glob("*.safetensors")}


@pytest.mark.parametrize("device", DEVICES)
def test_training_goes_on_beside_a_save_and_a_signal_waits_for_it(model, disk, device, tmp_path):
    run = improving(tmp_path, model, steps=59, every=30, device=device)
    process = run.start(env=disk | {"STALLED": ".step_000030", "GATE": str(tmp_path / "gate")})
    try:
        run.wait_for_step(process, 32)
        process.send_signal(signal.SIGTERM)
        while not process.stderr.readline().endswith(tuple(f"step {n}\n" for n in range(32, 60))):
            assert process.poll() is None
        assert run.saved_steps() == [] and not (run.path / "best").exists()
    finally:
        (tmp_path / "gate").touch()
    process.communicate()
    assert run.saved_steps() == [30, len(run.metrics())]

    unbroken = improving(tmp_path / "unbroken", model, steps=59, every=30, device=device).train()
    assert outcome(run.resume().path) == outcome(unbroken.path)
    assert files_in(run.path / "best") == files_in(unbroken.path / "best")


def test_the_manifest_has_each_files_size_and_hash(model, tmp_path):
    run = improving(tmp_path, model, steps=2, every=1).train("--step_scheduler.ckpt_every_steps=1")
    files = {file.name: file.read_bytes() for file in run.checkpoint(1).iterdir()}
    assert json.loads(files.pop("manifest.json"))["files"] == {
        name: {"bytes": len(content), "sha256": sha256(content).hexdigest()}
        for name, content in files.items()
    }


@pytest.mark.parametrize("words", [[], layout(2, "shard")], ids=["alone", "sharded"])
def test_a_best_that_cannot_be_written_ends_the_run_and_is_made_up(model, disk, words, tmp_path):
    run = improving(tmp_path, model, steps=6, every=2)
    run.train(*words, env=disk | {"FULL": ".best.new"}, status=1)
    assert "No space left on device" in run.log
    assert run.saved_steps() == [2] and not (run.path / "best").exists()
    assert "The best validated step is 6" in run.resume().log
    assert files_in(run.path / "best") == files_in(run.final)
