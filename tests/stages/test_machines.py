"""Machines unlike the developer's. A preloaded library stands in for each file system or driver."""

import os
import re
import shutil

import pytest
from huggingface_hub import hf_hub_download, scan_cache_dir

import letters
import peer
from harness import preload
from hub.mock_hub import REPOSITORY, MockHub
from runs import Run, ftune, outcome, token_rows

ROWS = token_rows(4, peer.VOCABULARY)
UNSET = {name: os.environ[name] for name in os.environ if not re.match("G?OMP_", name)}

NO_LINKS = """
#include <errno.h>
extern "C" int symlink(const char*, const char*) { return errno = EPERM, -1; }
extern "C" int link(const char*, const char*) { return errno = EPERM, -1; }
"""
DISK = """
#include <errno.h>
#include <sys/statvfs.h>
extern "C" int statvfs(const char*, struct statvfs* disk) { *disk = {512, 512}; %s; }
"""
# As under WSL2: the driver maps a page, and then can't give access to it.
NO_MAPPING = """
#include <dlfcn.h>
#include <string.h>
static int unknown_error() { return 999; }
extern "C" int cudaGetDriverEntryPointByVersion(const char* name, void** entry, unsigned version,
                                                unsigned long long flags, int* found) {
  using Real = decltype(&cudaGetDriverEntryPointByVersion);
  const int status = Real(dlsym(RTLD_NEXT, __func__))(name, entry, version, flags, found);
  if (strcmp(name, "cuMemSetAccess") == 0) *entry = (void*)unknown_error;
  return status;
}
"""


def spins(**variables):
    """How long a waiting thread spins, by the OpenMP library's own account."""
    env = UNSET | variables | {"OMP_DISPLAY_ENV": "verbose"}
    return int(re.search(r"GOMP_SPINCOUNT = '(\d+)'", ftune("--version", env=env).stderr)[1])


def test_waiting_threads_soon_give_up_their_cores_unless_the_user_says_otherwise():
    assert 0 < spins() <= 10_000
    assert spins(OMP_WAIT_POLICY="passive") == 0
    assert spins(OMP_WAIT_POLICY="active") > 10**9
    assert spins(GOMP_SPINCOUNT="123456") == 123456


def test_a_reward_program_gets_no_openmp_setting_that_the_user_did_not_make(tmp_path):
    rewards = (
        "import os\n"
        "def count(completions, **rest):\n"
        "    return [1 + sum('OMP_' in name[:5] for name in os.environ)] * len(completions)\n"
    )
    model = letters.save_model(tmp_path / "model")
    run = letters.run(tmp_path, model, rewards + letters.REWARDS, ["count", "share_of_a"])
    run.train("--step_scheduler.max_steps=1", env=UNSET)
    assert run.metrics("count") == [1]


@pytest.fixture
def hub(model):
    with MockHub() as hub:
        hub.publish({file.name: file.read_bytes() for file in model.iterdir()})
        yield hub


def run_from(hub, folder, library=""):
    """A run on the mock Hub's model, and an environment with a cache of its own."""
    env = {name: os.environ[name] for name in os.environ if not name.startswith("HF_")}
    env |= {"HF_HOME": str(folder / "home"), "HF_ENDPOINT": hub.url}
    return Run(folder, REPOSITORY, ROWS, lora={}), env | preload(folder, library)


def test_a_file_system_without_links_holds_the_cache_and_the_run(hub, model, tmp_path):
    run, env = run_from(hub, tmp_path, NO_LINKS)
    first = outcome(run.train(env=env).path)
    assert outcome(run.train("--overwrite", env=env).path) == first
    assert len(hub.downloads("model.safetensors")) == 1

    cache = tmp_path / "home/hub"
    assert not [path for path in tmp_path.rglob("*") if path.is_symlink()]
    assert not list(cache.glob("*/blobs/*"))  # Nothing is kept twice.
    assert not scan_cache_dir(cache).warnings
    found = hf_hub_download(REPOSITORY, "model.safetensors", cache_dir=cache, local_files_only=True)
    assert next(cache.glob("*/snapshots/*/model.safetensors")).samefile(found)
    assert outcome(Run(tmp_path / "local", model, ROWS, lora={}).train().path) == first


def test_without_links_a_blob_that_was_there_is_copied_and_stays(hub, model, tmp_path):
    run, env = run_from(hub, tmp_path)
    run.train(env=env)
    (repository,) = (tmp_path / "home/hub").glob("models--*")
    blobs = set(repository.glob("blobs/*"))
    shutil.rmtree(repository / "snapshots")

    run.train("--overwrite", env=env | preload(tmp_path, NO_LINKS))
    (weights,) = repository.glob("snapshots/*/model.safetensors")
    assert not weights.is_symlink()
    assert weights.read_bytes() == (model / "model.safetensors").read_bytes()
    assert set(repository.glob("blobs/*")) == blobs
    assert len(hub.downloads("model.safetensors")) == 1


@pytest.mark.parametrize(
    "answer",
    ["return 0", "return errno = ENOSYS, -1", "disk->f_blocks = disk->f_bavail = -1; return 0"],
    ids=["zeros", "unsupported", "endless"],
)
def test_a_disk_that_reports_no_size_is_not_full(hub, answer, tmp_path):
    run, env = run_from(hub, tmp_path, DISK % answer)
    assert run.train(env=env).weights()


def test_a_disk_that_reports_no_room_is(model, tmp_path):
    env = os.environ | preload(tmp_path, DISK % "disk->f_blocks = 1000; return 0")
    assert "of disk" in Run(tmp_path, model, ROWS).train(env=env, status=2).log


@pytest.mark.gpu
def test_a_driver_that_cannot_map_expandable_segments_gives_the_same_run(model, tmp_path):
    schedule = {"global_batch_size": 4, "max_steps": 4}
    run = Run(tmp_path, model, ROWS, device="cuda", lora={}, step_scheduler=schedule)
    usual = outcome(run.train().path)
    assert "expandable" not in run.log
    env = os.environ | preload(tmp_path, NO_MAPPING)
    assert outcome(run.train("--overwrite", env=env).path) == usual
    assert "can't map expandable segments" in run.log

    chosen = env | {"PYTORCH_ALLOC_CONF": "expandable_segments:False"}
    assert "expandable" not in run.train("--overwrite", env=chosen).log
