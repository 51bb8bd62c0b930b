"""How ranks start, stop and die."""

import contextlib
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

import letters
import peer
from harness import BUILD
from ranks import STRATEGIES, assert_same_steps, children, is_running, layout
from runs import Run, ftune, outcome, token_rows

ROWS = token_rows(12, peer.VOCABULARY)
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--no-python"]

SLOW_DISK = """
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

extern "C" int rename(const char* from, const char* to) {
  if (strstr(to, "/run/") && strstr(to, ".safetensors") && !strstr(to, "part-00001")) sleep(3);
  return syscall(SYS_rename, from, to);
}
"""


def steps(folder, model, count, **more):
    schedule = {"global_batch_size": 4, "max_steps": count, "ckpt_every_steps": 10**6}
    return Run(folder, model, ROWS, step_scheduler=schedule, **more)


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def launched(run, launcher, rank, port, *words):
    """Starts one of two ranks with the variables that `launcher` would give it."""
    variables = {
        "srun": {
            "SLURM_PROCID": rank,
            "SLURM_LOCALID": rank,
            "SLURM_STEP_NUM_TASKS": 2,
            "SLURM_STEP_NUM_NODES": 1,
        },
        "mpirun": {
            "OMPI_COMM_WORLD_RANK": rank,
            "OMPI_COMM_WORLD_SIZE": 2,
            "OMPI_COMM_WORLD_LOCAL_RANK": rank,
            "OMPI_COMM_WORLD_LOCAL_SIZE": 2,
        },
    }[launcher] | {"MASTER_PORT": port}
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    return run.start(*words, env=environment, stdout=subprocess.PIPE)


def listening_addresses(pid):
    sockets = {str(link.readlink()) for link in Path(f"/proc/{pid}/fd").iterdir() if link.exists()}
    tables = [
        path for name in ("tcp", "tcp6") if (path := Path(f"/proc/{pid}/net/{name}")).exists()
    ]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return {row[1][:-5] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets}


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_signal_to_any_rank_stops_all_after_saving(model, strategy, tmp_path):
    run = steps(tmp_path, model, 60).train(*layout(2, strategy))
    unbroken = outcome(run.path)
    shutil.rmtree(run.path)
    process = run.start(*layout(2, strategy))
    run.wait_for_step(process, 2)
    (other,) = children(process)
    os.kill(other, signal.SIGTERM)
    assert "Stopped on a signal" in process.communicate()[1]
    assert process.returncode == 143 and not is_running(other)
    assert outcome(run.resume().path) == unbroken


@pytest.mark.parametrize("victim", [0, 2])
def test_a_dead_rank_ends_the_others(model, victim, tmp_path):
    run = steps(tmp_path, model, 10**6)
    process = run.start(*layout(3, "shard"))
    run.wait_for_step(process, 2)
    pids = [process.pid, *sorted(children(process))]
    assert all(listening_addresses(pid) == {"0100007F"} for pid in pids)
    os.kill(pids[victim], signal.SIGKILL)
    log = process.communicate(timeout=30)[1]  # It ends when the last rank closes its log.
    if victim:
        assert "error: rank 2 was killed by SIGKILL" in log and log.count("error: ") == 1
        assert process.returncode == 1 and not any(map(is_running, pids))
    else:
        assert "error: rank 0 is gone" in log


def test_a_rank_that_hangs_runs_into_the_timeout(model, tmp_path):
    """It is stopped again and again, until that catches it where gradients are waited for."""
    run = steps(tmp_path, model, 10**6, dist_env={"timeout_minutes": 0.02})
    process = run.start(*layout(2, "replicate"))
    run.wait_for_step(process, 2)
    (other,) = children(process)
    for _ in range(20):
        os.kill(other, signal.SIGSTOP)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(timeout=6)
            break
        os.kill(other, signal.SIGCONT)
        time.sleep(0.05)
    process.kill()
    assert "dist_env.timeout_minutes" in process.communicate()[1]
    assert process.returncode == 1 and not is_running(other)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_slow_disk_is_not_a_dead_rank(model, strategy, tmp_path):
    """Rank 0's files of tensors, which are written side by side, take longer than the timeout."""
    library = tmp_path / "slow_disk.so"
    compile_it = ["g++", "-shared", "-fPIC", "-x", "c++", "-", "-o", library]
    subprocess.run(compile_it, input=SLOW_DISK, text=True, check=True)
    run = steps(tmp_path, model, 2, dist_env={"timeout_minutes": 0.04})
    words = ["--step_scheduler.ckpt_every_steps=1", *layout(2, strategy)]
    started = time.monotonic()
    run.train(*words, env=os.environ | {"LD_PRELOAD": str(library)})
    assert run.saved_steps() == [1, 2] and time.monotonic() - started > 2 * 3


def test_bad_input_is_said_once_and_writes_nothing(model, tmp_path):
    run = Run(tmp_path, model, [{"input_ids": [peer.VOCABULARY, 1]}])
    run.train(*layout(3, "shard"), status=2)
    assert run.log.count("error: ") == 1 and "train.jsonl:1" in run.log
    assert not run.path.exists()


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_reward_that_raises_stops_all_after_saving(strategy, tmp_path):
    rewards = (
        "def share_of_a(completions, trainer_state, **rest):\n"
        "    return [len(text) / (2 - trainer_state.global_step) for text in completions]\n"
    )
    run = letters.run(tmp_path, letters.save_model(tmp_path / "model"), rewards)
    run.train(*layout(2, strategy), status=1)
    assert run.log.count("error: ") == 1 and "ZeroDivisionError" in run.log
    assert run.saved_steps() == [2]


@pytest.mark.parametrize("launcher", ["srun", "mpirun"])
def test_ranks_take_their_places_from_a_launcher(model, launcher, tmp_path):
    run = steps(tmp_path, model, 3, distributed={"ranks": 5, "strategy": "shard"})
    expected = outcome(run.train("--distributed.ranks=2").path)
    port = free_port()
    processes = [launched(run, launcher, rank, port, "--overwrite") for rank in range(2)]
    first, second = (process.communicate() for process in processes)
    assert [process.returncode for process in processes] == [0, 0], (first, second)
    assert first[0] == f"{run.final}\n" and second == ("", "")
    assert outcome(run.path) == expected


def test_under_a_launcher_the_others_name_a_dead_rank(model, tmp_path):
    run = steps(tmp_path, model, 10**6)
    port = free_port()
    first, second = (launched(run, "srun", rank, port) for rank in range(2))
    run.wait_for_step(first, 2)
    assert listening_addresses(first.pid) == listening_addresses(second.pid) == {"0100007F"}
    second.kill()
    second.communicate()
    assert "error: rank 1 is gone" in first.communicate(timeout=30)[1]
    assert first.returncode == 1


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"RANK": "2", "WORLD_SIZE": "2"}, 'RANK is "2"; expected a number from 0 to 1'),
        ({"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": ""}, "MASTER_ADDR isn't set"),
    ],
)
def test_a_broken_launch_is_named(model, variables, message, tmp_path):
    run = steps(tmp_path, model, 1)
    assert message in ftune("sft", run.recipe, status=2, env=os.environ | variables).stderr


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_torchrun_on_two_hosts(model, strategy, tmp_path):
    """The hosts are two new network namespaces, joined by a cable and by nothing else."""
    isolated = ["unshare", "--user", "--map-root-user", "--net"]
    cable = "ip link add here type veth peer name there"
    if not shutil.which("unshare") or subprocess.call([*isolated, "sh", "-c", cable]) != 0:
        pytest.skip("needs network namespaces and iproute2")
    run = steps(tmp_path, model, 3, distributed={"strategy": strategy}, verify={})
    alone = run.train("--verify=false").metrics()
    shutil.rmtree(run.path)

    def host(number, cable_end):
        words = [*TORCHRUN, "--nnodes=2", f"--node-rank={number}", "--master-addr=10.9.0.1"]
        words += [str(BUILD / "ftune"), "sft", str(run.recipe)]
        return f"""until ip address add 10.9.0.{number + 1}/24 dev {cable_end}; do sleep 0.1; done
            ip link set lo up; ip link set {cable_end} up; {shlex.join(words)}"""

    script = f"""set -e
        {cable}
        unshare --net sh -ec {shlex.quote(host(1, "there"))} & other=$!
        while [ "$(readlink /proc/$other/ns/net)" = "$(readlink /proc/$$/ns/net)" ]; do :; done
        ip link set there netns $other
        {host(0, "here")}
        wait $other"""
    subprocess.run([*isolated, "sh", "-c", script], check=True, timeout=300)
    assert_same_steps(run, alone)
    assert run.checks()["resume"]["result"] == "passed"
