"""Rewards that run in child processes."""

import hashlib
import json
import os
import signal
import sys
import time
from pathlib import Path

import pytest

import letters
from rewards.probed_rewards import ROW, command_reward, python_reward
from rewards.real_runs import short_run

CHAT = {"prompt": [{"role": "user", "content": "Hi"}], "answer": "42", "tags": {"level": [1]}}

RECORDS_ITS_ARGUMENTS = """
    import json, pathlib
    def score(trainer_state, log_extra, log_metric, **others):
        others["state"] = [trainer_state.global_step, trainer_state.max_steps]
        pathlib.Path(__file__).with_name("seen.json").write_text(json.dumps(others))
        return [0.5, None]
"""

# It leaves its own id and its child's in a file, and hangs on the completion "hang".
HAS_A_CHILD = """
    import os, pathlib, subprocess, time
    child = subprocess.Popen(["sleep", "60"])
    def score(completions, **others):
        draft = pathlib.Path(__file__).with_name("draft")
        draft.write_text(f"{os.getpid()} {child.pid}")
        draft.rename(draft.with_name("ids"))
        if "hang" in completions:
            time.sleep(60)
        return [1.0] * len(completions)
"""


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def process_ids(folder):
    wait_until((folder / "ids").exists)
    return [int(word) for word in (folder / "ids").read_text().split()]


def test_a_function_gets_trls_arguments(python, tmp_path):
    rewards = python(RECORDS_ITS_ARGUMENTS)
    assert rewards.ask([(ROW, "a"), (ROW, b"b\xff")], step=7)["scores"] == [[0.5, None]]
    assert json.loads((tmp_path / "seen.json").read_text()) == {
        "prompts": [ROW["prompt"]] * 2,
        "completions": ["a", "b\ufffd"],
        "completion_ids": [[97], [98, 255]],
        "answer": ["42", "42"],
        "state": [7, 50],
    }
    rewards.scores("a", "b", row=CHAT)
    seen = json.loads((tmp_path / "seen.json").read_text())
    assert seen["prompts"] == [CHAT["prompt"]] * 2
    assert seen["completions"] == [[{"role": "assistant", "content": text}] for text in "ab"]
    assert seen["tags"] == [CHAT["tags"]] * 2


@pytest.mark.parametrize(
    "source",
    [
        "def score(completions, answer): return [c == a for c, a in zip(completions, answer)]",
        "import numpy\ndef score(**_): return numpy.array([1, 0], dtype='float32')",
        "from beside import score",
        "class Judge:\n  def __call__(self, completions, **_): return (1, 0)\nscore = Judge()",
        """
        import asyncio
        loops = set()
        async def score(**_):
            await asyncio.sleep(0)
            loops.add(asyncio.get_running_loop())
            return [len(loops), 0]
        """,
        """
        from __future__ import annotations
        import dataclasses, multiprocessing
        @dataclasses.dataclass
        class Check:
            answer: str
        def is_right(text): return text == Check("42").answer
        def score(completions, **_):
            with multiprocessing.Pool(1) as pool:
                return pool.map(is_right, completions)
        if __name__ == "__main__":
            raise SystemExit("this would train")
        """,
    ],
    ids=["few arguments", "array", "import", "object", "async", "pool"],
)
def test_functions_of_every_shape_run(python, tmp_path, source):
    (tmp_path / "beside.py").write_text("def score(**_): return [1.0, 0.0]")
    rewards = python(source)
    assert [rewards.scores("42", "41") for _ in range(2)] == [[1, 0]] * 2


def test_logged_metrics_and_columns_come_back(python):
    rewards = python("""
        def score(completions, answer, log_metric, log_extra, **_):
            log_metric("gold", float(answer[0]))
            if answer[0] == "2":
                log_extra("parsed", [completions[0].upper(), float("nan")])
            return [0, 0]
    """)
    reply = rewards.ask([({**ROW, "answer": answer}, text) for answer in "12" for text in "ab"])
    assert reply["metrics"] == {"score/gold": 1.5}
    assert reply["extras"] == {"parsed": ["null", "null", '"A"', "null"]}


def test_workers_share_the_groups_and_change_no_score(python):
    source = """
        import os, time
        def score(completions, log_extra, **_):
            time.sleep(0.05)
            log_extra("process", [os.getpid()] * len(completions))
            return [len(text) / sum(map(len, completions)) for text in completions]
    """
    pairs = [({**ROW, "id": i}, "x" * (i + j)) for i in range(9) for j in (1, 2, 3)]
    one = python(source).ask(pairs)
    rewards = python(source, workers=3)
    three = [rewards.ask(pairs) for _ in range(3)]
    assert one["scores"] == [[(i + j) / (3 * i + 6) for i in range(9) for j in (1, 2, 3)]]
    assert all(reply["scores"] == one["scores"] for reply in three)
    assert len({pid for reply in three for pid in reply["extras"]["process"]}) == 3


@pytest.mark.parametrize(
    ("kind", "pause", "keys"),
    [("async def", "await asyncio.sleep", {}), ("def", "time.sleep", {"concurrency": 8})],
)
def test_a_function_is_called_for_many_prompts_at_once(python, kind, pause, keys):
    """None returns until all eight have begun, and then the last is the first."""
    source = f"""
        import asyncio, time
        begun = []
        {kind} score(completions, id=None, **_):
            begun.append(id)
            while id and len(begun) < 9:
                {pause}(0.01)
            {pause}((8 - id[0]) / 100 if id else 0)
            return id or [0, 0]
    """
    rewards = python(source, timeout_s=10, **keys)
    rewards.try_on(ROW)
    reply = rewards.ask([({**ROW, "id": i}, "a") for i in range(8)])
    assert reply["scores"] == [list(range(8))]


@pytest.mark.parametrize("work", ["time.sleep(0.2)", "await queue(); await queue()"])
def test_the_time_limit_is_for_each_call_alone(python, work):
    source = f"""
        import asyncio, time
        lock = asyncio.Lock()
        async def queue():
            async with lock:
                await asyncio.sleep(0.2)
        async def score(id=None, **_):
            if id:
                {work}
            return id or [0, 0]
    """
    rewards = python(source, timeout_s=1.5)
    rewards.try_on(ROW)
    assert rewards.ask([({**ROW, "id": i}, "a") for i in range(9)])["scores"] == [list(range(9))]


def test_a_logged_number_that_no_float_holds_is_text(python):
    rewards = python("def score(log_extra, **_): log_extra('n', [10**400]); return [0]")
    assert rewards.ask([(ROW, "a")])["extras"] == {"n": [f'"{10**400}"']}


def test_separate_rewards_run_at_the_same_time(start, tmp_path):
    source = """
        import os, pathlib, time
        def score(**_):
            folder = pathlib.Path(__file__).parent
            (folder / f"{os.getpid()}.here").touch()
            while len(list(folder.glob("*.here"))) < 2:
                time.sleep(0.01)
            return [1]
    """
    reward = python_reward(tmp_path, source, timeout_s=10)
    assert start(reward, reward).ask([(ROW, "a")])["scores"] == [[1], [1]]


@pytest.mark.parametrize("failure", ["raise OSError('429')", "os._exit(1)"])
def test_a_retry_repeats_only_what_failed(python, tmp_path, failure):
    source = f"""
        import os, pathlib
        def score(id, **_):
            calls = pathlib.Path(__file__).with_name("calls")
            with calls.open("a") as file:
                file.write(str(id[0]))
            if id[0] == 9 or calls.read_text() == "01":
                {failure}
            return id
    """
    rewards = python(source, retries=1)
    assert rewards.ask([({**ROW, "id": i}, "a") for i in range(3)])["scores"] == [[0, 1, 2]]
    assert sorted((tmp_path / "calls").read_text()) == list("0112")
    assert "retry 1 of 1 comes in 1 s" in rewards.log
    assert "reward score failed" in rewards.ask([({**ROW, "id": 9}, "a")])["reward_error"]


def test_a_derived_column_reaches_every_reward(tmp_path):
    source = "def score(answer, **_): return [float(each or -1) for each in answer]"
    rows = [{"prompt": "a", "answer": "6 * 7 = 42\n#### 42"}, {"prompt": "b", "answer": "None."}]
    run = short_run(tmp_path, python_reward(tmp_path, source), {"type": "number_match"}, rows=rows)
    derive = "--grpo.derived_columns=[{{name: answer, from: {}, pattern: '{}'}}]".format
    assert "matches no row" in run.train(derive("answer", "@"), status=2).log
    assert 'no column "gold"' in run.train(derive("gold", "4"), status=2).log
    run.train(derive("answer", "#### (.+)"), "--step_scheduler.global_batch_size=4")
    assert "it is null in 1 of 2 rows" in run.log
    assert {line["rewards"]["score"] for line in letters.completions(run)} == {42, -1}


def test_what_a_function_prints_reaches_the_log_and_breaks_nothing(python):
    rewards = python(r"""
        import os, sys
        print("loading")
        def score(completions, **_):
            print('{"rewards": [9, 9]}')
            os.write(1, b"raw \xff \x1b[2J\n")
            os.system("echo from a child")
            assert sys.stdin.read() == ""
            if completions[0] == "flood":
                print("noise\n" * 100_000)
            print("unfinished", end="")
            return [1, 2]
    """)
    assert rewards.scores("a", "b") == [1, 2]
    lines = ["loading", '{"rewards": [9, 9]}', "raw \ufffd \\x1b[2J", "from a child", "unfinished"]
    assert rewards.log.splitlines() == [f"score: {line}" for line in lines]
    assert rewards.scores("flood", "b") == [1, 2]
    assert len(rewards.log.splitlines()) < 300


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("1 / 0", ["raised ZeroDivisionError", 'scoring.py", line 4, in score', "1 / 0"]),
        ("sys.exit(3)", ["raised SystemExit", "line 4, in score"]),
        ("print('bye'); os._exit(3)", ["exited with status 3", "bye"]),
        ("os.abort()", ["signal 6", "line 4 in score"]),
        ("return [float('inf'), 1]", ["returned inf for completion 0"]),
        ("return ['1', 1]", ["returned '1' for completion 0"]),
        ("return [1]", ["1 scores for 2 completions"]),
        ("return 1.0", ["returned 1.0; expected a list"]),
        ("return", ["returned None; expected a list"]),
    ],
)
def test_a_failure_is_reported_by_name_and_the_next_call_works(
    python, refusal, tmp_path, statement, expected
):
    source = f"""\
        import os, sys
        def score(completions, **_):
            if completions[0] != "a":
                {statement}
            return [1, 1]
    """
    rewards = python(source, name="judge", workers=2)
    message = rewards.error("fail", "b")
    assert message.startswith("reward judge failed: ")
    assert all(part in message for part in expected), message
    assert "<ftune>" not in message or "abort" in statement
    assert rewards.scores("a", "b") == [1, 1]
    message = refusal(python_reward(tmp_path, source))
    assert all(part in message for part in expected), message


@pytest.mark.parametrize("nan", ["function", "NaN", "-nan"])
def test_a_nan_is_no_score(tmp_path, nan):
    line = f'{{"rewards": [{nan}, 2], "metrics": {{"m": {nan}}}, "extra": {{"e": ["NaN", 1]}}}}'
    function = """
        def score(log_extra, **_):
            log_extra("e", ["NaN", 1])
            return [float("nan"), 2]
    """
    reward = (
        python_reward(tmp_path, function)
        if nan == "function"
        else command_reward(
            tmp_path, f"import sys\nfor _ in sys.stdin: print({line!r}, flush=True)"
        )
    )
    first, second = letters.completions(short_run(tmp_path, reward).train())
    assert (first["reward"], first["advantage"], second["reward"]) == (None, 0, 2)
    assert first["extras"] == {"e": "NaN"}


def test_a_function_needs_no_temporary_file_and_imports_nothing_from_the_working_directory(
    tmp_path,
):
    folders = [tmp_path / "temporary", tmp_path / "working"]
    for folder in folders:
        folder.mkdir()
    for name in ["json", "asyncio", "__future__"]:
        (folders[1] / f"{name}.py").write_text("raise SystemExit(9)")
    source = """
        import os
        def score(**_): return [len(os.listdir(os.environ["TMPDIR"]))] * 2
    """
    run = short_run(tmp_path, python_reward(tmp_path, source))
    run.train(cwd=folders[1], env=os.environ | {"TMPDIR": str(folders[0])})
    assert run.metrics("reward") == [0]


def test_a_hang_is_reported_with_its_place_and_leaves_no_process(python, tmp_path):
    message = python(HAS_A_CHILD, timeout_s=2).error("hang")
    assert "no reply within its timeout_s of 2 s" in message
    assert 'scoring.py", line 9 in score' in message
    wait_until(lambda: not any(map(is_running, process_ids(tmp_path))))


@pytest.mark.parametrize(
    ("source", "keys", "expected"),
    [
        ("def scores(**_): pass", {}, 'no function "score". Did you mean "scores"?'),
        ("def score(:", {}, "SyntaxError"),
        ("import no_such_module", {}, "No module named 'no_such_module'"),
        ("def score(solution, **_): pass", {}, "'solution'; it can have answer, prompts"),
        ("", {"python": "no-such-python"}, "can't run no-such-python"),
    ],
)
def test_a_trial_finds_a_broken_reward(refusal, tmp_path, source, keys, expected):
    message = refusal(python_reward(tmp_path, source, **keys))
    assert "reward score failed on a trial reply" in message
    assert expected in message


def test_the_environment_names_the_python_unless_the_recipe_does(start, refusal, tmp_path):
    environment = os.environ | {"FTUNE_PYTHON": "no-such-python"}
    reward = python_reward(tmp_path, "def score(**_): return [1, 1]")
    assert start(reward, env=environment).scores("a", "b") == [1, 1]
    assert "no-such-python" in refusal({**reward, "python": None}, env=environment)


def test_the_files_that_rewards_name_are_hashed(python, command, tmp_path):
    def digest(name):
        return hashlib.sha256((tmp_path / name).read_bytes()).hexdigest()

    hashes = python("def score(**_): return [1, 1]").try_on(ROW)["hashes"]
    assert hashes == {str(tmp_path / "scoring.py"): digest("scoring.py")}
    hashes = command("""input(); print('{"rewards": [1, 1]}')""").try_on(ROW)["hashes"]
    assert hashes[str(tmp_path / "grader.py")] == digest("grader.py")


@pytest.mark.parametrize("ending", ["exit", "kill"])
def test_children_and_their_children_end_with_the_parent(python, tmp_path, ending):
    rewards = python(HAS_A_CHILD)
    rewards.send([(ROW, "hang" if ending == "kill" else "a")])
    ids = process_ids(tmp_path)
    assert all(map(is_running, ids))
    if ending == "kill":
        rewards.process.kill()
    else:
        rewards.close()
    wait_until(lambda: not any(map(is_running, ids)))


def test_ctrl_c_reaches_only_the_parent_which_abandons_the_call(python, tmp_path):
    rewards = python(HAS_A_CHILD)
    rewards.send([(ROW, "hang")])
    assert os.getpgid(process_ids(tmp_path)[0]) != rewards.process.pid
    os.killpg(rewards.process.pid, signal.SIGINT)
    assert rewards.receive() == {"abandoned": True}
    assert rewards.log == ""


def test_a_program_starts_with_no_signal_ignored_and_only_sigusr1_blocked(start):
    show = 'BEGIN { while (getline < "/proc/self/status") if (/^Sig[BI]/) print > "/dev/stderr" }'
    rewards = start({"type": "command", "run": ["awk", show]})
    lines = rewards.error().splitlines()
    masks = [int(line.split()[1], 16) for line in lines if line.startswith("Sig")]
    # The C library keeps the next two.
    assert [mask & 0x7FFFFFFF for mask in masks] == [1 << signal.SIGUSR1 - 1, 0]


def test_a_command_gets_its_words_and_the_completions_as_data(command, tmp_path):
    source = """
        import json, sys
        for line in sys.stdin:
            request = json.loads(line)
            extra = {"seen": [request, sys.argv[1:]]}
            print(json.dumps({"rewards": [0.25, None], "extra": extra}), flush=True)
    """
    words = ["a b", "$(echo c); *", ""]
    texts = ['"\n$(echo d)`echo e`\0\u2028', "é" * 200_000]
    reply = command(source, *words).ask([(CHAT, text) for text in texts], step=3)
    assert reply["scores"] == [[0.25, None]]
    request, arguments = map(json.loads, reply["extras"]["seen"])
    assert arguments == words
    ids = [list(text.encode()) for text in texts]
    expected = {"step": 3, "max_steps": 50, "row": CHAT, "completions": texts}
    assert request == {**expected, "completion_ids": ids}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("Loading the grader", "replied `Loading the grader`"),
        ('{"rewards": [Infinity, 1]}', "with no infinity"),
        ('{"rewards": [1e999, 1]}', "with no infinity"),
        ('{"rewards": ["1", 1]}', 'gave "1" as a score'),
        ('{"rewards": 1}', "expected a list"),
        ('{"rewards": [1, 1], "metrics": [1]}', "expected an object"),
        ('{"rewards": [1, 1], "extra": {"note": [1]}}', "1 values of note for 2"),
        ('{"rewards": ' + "[" * 200 + "]" * 200 + "}", "levels deep"),
        ('{"error": "no licence"}', "reward command failed on a trial reply: no licence"),
    ],
    ids=lambda text: text[:30],
)
def test_a_reply_outside_the_protocol_is_explained(refusal, tmp_path, line, expected):
    assert expected in refusal(command_reward(tmp_path, f"input(); print({line!r})"))


def test_a_second_reply_is_not_taken_for_the_next_prompts(command):
    rewards = command(r"""
        import os, sys
        for line in sys.stdin:
            os.write(1, b'{"rewards": [1, 1]}\n' * 2)
    """)
    assert rewards.scores("a", "b") == [1, 1]
    assert "a second line for one request" in rewards.error()


def test_a_program_that_never_reads_or_heeds_sigterm_is_ended(start, refusal):
    source = "import signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(60)"
    reward = {"type": "command", "run": [sys.executable, "-c", source], "timeout_s": 0.5}
    assert "no reply within" in start(reward).error("x" * 100_000)
    assert "no reply within" in refusal(reward)
