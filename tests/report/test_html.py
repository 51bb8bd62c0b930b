"""report.html, as a browser shows it."""

import json
import time

import pytest

from browser import Browser
from runs import ftune

HOSTILE = (
    "</script><script>window.hit=1</script><!--<script><img src=x onerror='window.hit=1'>"
    '</pre><a href="javascript:hit=1">&amp;</a><style>*{display:none}</style>{}\u2028'
)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    browser = Browser(tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


def report(*runs, status=0):
    file = runs[0].parent / "made.html"
    done = ftune("report", *runs, "--to", file, status=status)
    return done.stderr if status else file


def write_lines(file, lines):
    file.parent.mkdir(exist_ok=True)
    file.write_text("".join(json.dumps(line) + "\n" for line in lines))


def tiles(page):
    parts = page.each(".tile", "[...it.children].map(part => part.textContent)")
    return {title: (value, remark) for title, value, remark in parts}


def completion(step, text, prompt="Why?", source="train.jsonl:1", **fields):
    return {"step": step, "source": source, "prompt": prompt, "completion": text} | fields


def test_the_figures_and_curves_are_the_runs(browser, stand_in, steps):
    lines = steps(1, 40)
    lines[9] |= {"val_loss": 0.5}
    lines[19] |= {"loss": None, "grad_norm": None, "skipped": True}
    lines[39] |= {"val_loss": 0.75}
    page = browser.open(stand_in().follow(lines, end="stopped").path / "report.html")
    assert page.texts("header .badge") == ["stopped"]
    assert tiles(page) == {
        "Step": ("40 / 100", "1m20s in steps"),
        "Loss": ("0.2", "from 8 at first"),
        "Validation loss": ("0.75", "best: 0.5 at step 10"),
        "Tokens a second": ("50", "4,000 in all"),
        "Peak memory": ("3 GiB", ""),
        "Skipped steps": ("1", "the first is step 20"),
    }
    training, validation = page.each(".whole polyline", "[...it.points].map(p => [p.x, p.y])")
    assert (len(training), len(validation), len(page.texts(".skip"))) == (39, 2, 1)
    heights = [y for _, y in training]
    assert heights == sorted(heights)
    assert validation[0] == [training[9][0], training[15][1]]  # The loss of step 16 is 0.5.

    box = page.each(".whole .plot", "it.getBoundingClientRect().toJSON()")[0]
    pointer = {"x": box["x"] + training[3][0], "y": box["y"] + 50}
    page.call("Input.dispatchMouseEvent", type="mouseMoved", **pointer)
    assert page.texts(".whole .tip div")[0] == "training: 2 at step 4"


def test_hostile_text_stays_text(browser, stand_in, steps):
    name = "<img src=x onerror=hit=1>"
    run = stand_in(name)
    run.recipe["dataset"]["system_prompt"] = HOSTILE
    run.follow(steps(1, 3, reward=1, **{HOSTILE: 1, "__proto__": 2}))
    chat = [{"role": "user", "content": HOSTILE}]
    sample = completion(3, HOSTILE + "\x1b[2J\0", chat, HOSTILE, rewards={HOSTILE: 1})
    write_lines(run.path / "completions.jsonl", [sample])
    reply = {"step": 0, "source": HOSTILE, "prompt": chat, "scores": {HOSTILE: 1}}
    reply |= dict.fromkeys(["expected", "reply", "predicted"], HOSTILE)
    (run.path / "val_replies.jsonl").write_text(json.dumps(reply, separators=(",", ":")) + "\n")
    write_lines(run.path / "verify.json", [{HOSTILE: {"result": HOSTILE, "note": HOSTILE}}])
    write_lines(run.path / "summary.json", [dict.fromkeys(["state", "base_model"], HOSTILE)])
    other = stand_in().follow(steps(1, 3))

    for runs in [(run.path,), (run.path, other.path)]:
        page = browser.open(report(*runs))
        assert page.evaluate("window.hit") is None
        assert page.texts("img, a, main script, main style") == []
        assert page.evaluate("document.title").startswith(name)
        assert page.texts(".sample pre") == [HOSTILE + r"\x1b[2J\x00"]
        assert page.texts(".replies pre") == ["user: " + HOSTILE, HOSTILE, HOSTILE]
        assert page.texts(".prompt") == ["user: " + HOSTILE]
        assert {HOSTILE, "__proto__"} < set(page.texts("h3"))
        assert page.texts("td").count(HOSTILE) >= 3
        assert page.texts(".recipe")[0] == (run.path / "recipe.yaml").read_text()


def test_an_episode_is_shown_whole_and_as_text(browser, stand_in, steps):
    run = stand_in().follow(steps(1, 2, reward=1, turns=2, tool_error_share=0.5))
    call = {"function": {"name": HOSTILE, "arguments": {"n": 1}}}
    messages = [
        {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "name": "find", "content": HOSTILE},
        {"role": "assistant", "content": "Done."},
    ]
    write_lines(run.path / "completions.jsonl", [completion(2, "Done.") | {"messages": messages}])
    page = browser.open(report(run.path))
    assert page.evaluate("window.hit") is None
    assert page.texts(".sample pre") == ["Hm.", '{"n":1}', HOSTILE, "Done."]
    assert {f"call of {HOSTILE}", "result of find"} < set(page.texts(".sample p"))
    assert {"Replies in an episode", "Tool calls that failed"} < set(page.texts("h3"))


def test_samples_span_the_run_in_whole_groups(browser, stand_in, steps):
    run = stand_in().follow(steps(1, 50, reward=0.5))
    samples = [
        completion(step, f"{step}.{row}.{n}", source=f"train.jsonl:{row}", reward=n)
        for step in range(1, 51)
        for row in (1, 2)
        for n in range(3)
    ]
    samples[-1]["completion"] = "a" + "é" * 50_000 + " the answer"
    write_lines(run.path / "completions.jsonl", samples)
    with (run.path / "completions.jsonl").open("a") as file:
        file.write('{"step":51,"sou')
    page = browser.open(report(run.path))
    *short, long = page.texts(".sample pre")
    assert short == ["50.2.0", "50.2.1"]
    assert long.endswith("é the answer") and "bytes left out" in long and "\ufffd" not in long
    assert len(long) < 2000
    page.evaluate("document.querySelector('nav button').click()")
    assert page.texts(".sample pre") == ["1.1.0", "1.1.1", "1.1.2"]
    assert page.texts(".sample b") == ["0", "1", "2"]


def test_runs_are_overlaid_with_their_differences(browser, stand_in, steps):
    first = stand_in("first").follow(steps(1, 30))
    second = stand_in("second").follow(steps(1, 10), "--optimizer.lr=0.5", end="failed")
    page = browser.open(report(first.path, second.path))
    assert page.texts(".badge") == ["finished", "failed"]
    assert page.each(".whole polyline", "it.points.length") == [30, 10]
    assert len(set(page.each(".whole polyline", "getComputedStyle(it).stroke"))) == 2
    assert page.texts("section td") == ["optimizer.lr", "2.0e-05", "0.5"]


def test_a_comparison_has_best_values_and_logarithmic_axes(browser, stand_in, steps):
    runs = []
    for name, losses in [("first", [4, 1, 2]), ("second", [4, 3, 0.5])]:
        lines = steps(1, 100)
        for line, field, loss in zip([0, 9, 99], ["initial_", "", ""], losses, strict=True):
            lines[line][field + "val_loss"] = loss
        runs.append(stand_in(name).follow(lines, "--validation_dataset.fraction=0.1").path)
    told = json.loads(ftune("report", *runs, "--json").stdout)
    assert [
        [run["scores"]["val_loss"][key] for key in ["initial", "best", "last"]] for run in told
    ] == [
        [4, 1, 2],
        [4, 0.5, 0.5],
    ]
    page = browser.open(report(*runs))
    assert {"1 (step 10)", "0.5 (step 100)"} < set(page.texts("td"))

    page.each(".axes input", "it.click()")
    curve = page.each(".wide .curve.raw", "[...it.points].map(p => [p.x, p.y])")[0]
    # The loss is 8 / step, and the steps' axis is that of log(1 + step).
    for axis, steps_apart in [(1, [1, 10, 100]), (0, [1, 7, 31])]:
        a, b, c = (curve[step - 1][axis] for step in steps_apart)
        assert b - a == pytest.approx(c - b, abs=0.3)
    assert page.evaluate("location.hash") == "#log-values,log-steps"


def test_a_long_run_makes_a_small_page_that_keeps_a_spike(browser, tmp_path, steps):
    lines = steps(1, 30_000, loss=1.0)
    lines[12_344]["loss"] = 97.0
    write_lines(tmp_path / "run/metrics.jsonl", lines)
    file = report(tmp_path / "run")
    assert file.stat().st_size < 300_000
    assert "100" in browser.open(file).texts(".whole text")


@pytest.mark.parametrize("losses", [[], [0], [None, None], [-3, -3], [1e-300, 1e300]], ids=str)
@pytest.mark.parametrize("width", [360, 1280])
def test_odd_runs_are_drawn_within_the_window(browser, tmp_path, steps, losses, width):
    lines = [steps(n, n, loss=loss)[0] for n, loss in enumerate(losses, 1)]
    write_lines(tmp_path / "run/metrics.jsonl", lines)
    page = browser.open(report(tmp_path / "run"), width)
    assert not any(word in page.each("main", "it.innerHTML")[0] for word in ["NaN", "undefined"])
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    page.each(".axes input", "it.click()")
    assert "NaN" not in page.each("main", "it.innerHTML")[0]


def test_the_page_follows_a_run_and_reloads_itself(browser, stand_in, steps):
    run = stand_in().start().add(steps(1, 1))
    file = run.path / "report.html"
    while not file.exists():
        time.sleep(0.01)
    page = browser.open(file)
    assert (tiles(page)["Step"][0], page.texts("header .badge")) == ("1 / 100", ["training"])
    run.add(steps(2, 5))
    for _ in range(6):
        page.events.clear()
        page.wait_for_load()
        if tiles(page)["Step"][0] == "5 / 100":
            break
    assert tiles(page)["Step"][0] == "5 / 100"
    run.end()
    assert browser.open(file).texts("header .badge") == ["finished"]


def test_a_report_that_cant_be_written_is_mentioned_once(stand_in, steps):
    run = stand_in()
    (run.path / "report.html/in the way").mkdir(parents=True)
    assert run.follow(steps(1, 5)).log.count("the report is not up to date") == 1


def test_bad_folders_are_refused_and_a_cut_line_is_not(tmp_path, steps):
    run = tmp_path / "run"
    assert "is not a run's folder" in report(run, status=2)
    write_lines(run / "metrics.jsonl", steps(1, 2))
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "lo')
    report(run)
    with (run / "metrics.jsonl").open("a") as file:
        file.write("\n")
    assert "metrics.jsonl:3: this is not a line of metrics" in report(run, status=2)
