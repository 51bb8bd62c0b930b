"""The grpo section, and what it means for the rest of a recipe."""

import json

import pytest
import yaml

from recipe.resolving import resolve

LEAST = "model: {name: owner/model}\ndataset: {path: train.jsonl}\n"
GRPO = LEAST + "grpo:\n  rewards: [{type: json}]\n"


@pytest.fixture
def run(tmp_path):
    """Loads a recipe's text, from a folder other than the recipe's."""
    for name in ["train.jsonl", "rewards.py", "grader", "rules.txt"]:
        (tmp_path / name).touch()

    def run(text, *overrides, command="load"):
        (tmp_path / "recipe.yaml").write_text(text)
        return resolve(command, tmp_path / "recipe.yaml", *overrides, cwd="/")

    return run


@pytest.fixture
def load(run):
    """The recipe as resolved, which must resolve to itself."""

    def load(*arguments, **options):
        result = run(*arguments, **options)
        assert (result.returncode, result.stderr) == (0, "")
        again = run(result.stdout)
        assert (again.stdout, again.stderr) == (result.stdout, "")
        return yaml.safe_load(result.stdout)

    return load


def test_the_defaults_are_trls(load):
    assert load(GRPO)["grpo"] == yaml.safe_load("""
        {num_generations: 8, max_prompt_length: 1024, max_completion_length: 512, temperature: 1,
         top_p: 1, top_k: 0, min_p: 0, stop: [], include_stop: false, loss_type: dapo,
         epsilon: 0.2, epsilon_high: 0.2, num_iterations: 1, scale_rewards: group,
         importance_sampling_level: token, mask_truncated_completions: false, beta: 0,
         importance_sampling_correction: null,
         sapo_temperature_pos: 1, sapo_temperature_neg: 1.05, derived_columns: [], tools: [],
         environment: null, max_turns: 8, max_result_length: 1024, overlap_tokens: 128,
         max_kl: null, rewards: [{type: json, name: json, weight: 1}]}""")
    assert load(GRPO)["optimizer"]["lr"] == 1e-6
    assert load(GRPO, "--lora")["optimizer"]["lr"] == 5e-6
    assert load(GRPO)["dataset"]["too_long"] == "drop"


def test_every_key_is_kept(load):
    section = yaml.safe_load(r"""
        {num_generations: 4, max_prompt_length: 9, max_completion_length: 7, temperature: 0.6,
         top_p: 0.9, top_k: 20, min_p: 0.1, stop: ["</a>", "\n\n", "a, b", "null"],
         include_stop: true, loss_type: dr_grpo, epsilon: 0.1, epsilon_high: 0.3,
         num_iterations: 2, scale_rewards: none, importance_sampling_level: sequence,
         importance_sampling_correction: true,
         mask_truncated_completions: true, beta: 0.04, max_kl: 2.5, sapo_temperature_pos: 1,
         sapo_temperature_neg: 1.05, derived_columns: [{name: n, from: gold, pattern: '#(.+)'}],
         tools: [{run: [finder, -v], timeout_s: 2, workers: 3, concurrency: auto}],
         environment: {run: [game], timeout_s: 4, workers: 1, concurrency: 5},
         max_turns: 2, max_result_length: 9, overlap_tokens: 0, rewards: [
           {type: exact_match, name: a, weight: 2, column: gold, ignore_case: true},
           {type: number_match, name: b, weight: 0, column: gold, tolerance: 0.5},
           {type: regex, name: "c: d", weight: -1, pattern: '^\s*[{"#],$'},
           {type: math_match, name: m, weight: 1, column: gold, python: python3, timeout_s: 9,
            workers: 2, concurrency: 3, retries: 4},
           {type: length, name: e, weight: 1, target: 7}]}""")
    assert load(f"{LEAST}grpo: {json.dumps(section)}")["grpo"] == section


@pytest.mark.parametrize(
    ("overrides", "key", "value"),
    [
        (["--grpo.top_k=-1"], "top_k", 0),
        (["--grpo.top_k=null"], "top_k", 0),
        (["--grpo.scale_rewards=false"], "scale_rewards", "none"),
        (["--grpo.scale_rewards=True"], "scale_rewards", "group"),
        (["--grpo.stop", "a, b"], "stop", ["a, b"]),
        (["--grpo.epsilon=0.1", "--grpo.num_iterations=2"], "epsilon_high", 0.1),
        (["--grpo.loss_type=cispo"], "epsilon_high", 5),
    ],
)
def test_other_spellings(load, overrides, key, value):
    assert load(GRPO, *overrides)["grpo"][key] == value


def test_rewards_find_their_files_and_get_names_of_their_own(load, tmp_path):
    rewards = """--grpo.rewards=[
        {type: python, file: rewards.py, function: reward, workers: 2},
        {type: command, run: [./grader, --rules, rules.txt, grader, 1.5], timeout_s: 9},
        {type: json}, {type: json, name: json}]"""
    function, command, *others = load(GRPO, rewards)["grpo"]["rewards"]
    assert (function["name"], function["file"]) == ("reward_2", str(tmp_path / "rewards.py"))
    assert (function["workers"], command["timeout_s"]) == (2, 9)
    files = [str(tmp_path / name) for name in ["grader", "rules.txt"]]
    assert command["run"] == [files[0], "--rules", files[1], "grader", "1.5"]
    assert [reward["name"] for reward in others] == ["json_2", "json"]


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("--grpo.num_generations=1", "expected a whole number from 2 up"),
        ("--grpo.num_generations=6", "a multiple of grpo.num_generations, 6, such as 18"),
        ("--model.max_seq_length=1535", "max_completion_length 512 make 1536"),
        ("--grpo.temperature=0", "expected a number above 0"),
        ("--grpo.top_k=-2", "mean off"),
        ("--dataset.format=tokens", "rows that have no prompt"),
        ("--grpo.rewards=[]", "expected a list of rewards"),
        ("--grpo.tools=[search]", 'grpo.tools[0] is "search"; expected a map such as {file:'),
        ("--grpo.tools=[{file: rewards.py}]", "grpo.tools[0].function is missing"),
        ("--grpo.tools=[{run: [a], function: f}]", "a command takes run, timeout_s"),
        ("--grpo.environment={file: rewards.py, function: f}", "takes file, factory"),
        ("--grpo.rewards=[json]", 'grpo.rewards[0] is "json"; expected a map'),
        ("--grpo.rewards=[{weight: 1}]", "grpo.rewards[0].type is missing"),
        ("--grpo.rewards=[{type: json}, {type: regex}]", "grpo.rewards[1].pattern is missing"),
        ("--grpo.rewards=[{type: regex, patern: a}]", 'Did you mean "pattern"?'),
        ("--grpo.rewards=[{type: json, workers: 2}]", "the type json takes type, name, weight"),
        ("--grpo.rewards=[{type: json, weight: 0}]", "every reward has a weight of 0"),
        ("--grpo.rewards=[{type: json, name: loss}]", "already that of a reward or a metric"),
        ("--grpo.rewards=[{type: json, name: a}, {type: json, name: a}]", '"a" is already'),
        ("--grpo.rewards=[{type: length, target: 513}]", "at most grpo.max_completion_length"),
        ("--grpo.rewards=[{type: python, file: no.py, function: f}]", "no such file"),
        ("--grpo.rewards=[{type: command, run: ./grader -v}]", "expected a list of words"),
    ],
)
def test_a_mistake_is_refused(run, override, expected):
    result = run(GRPO, override)
    assert result.returncode == 2
    assert expected in result.stderr


@pytest.mark.parametrize(
    "override",
    [
        "dataset.train_on=all",
        "dataset.response_marker=A",
        "dataset.too_long=truncate",
        "grpo.include_stop=true",
        "grpo.max_turns=2",
        "grpo.sapo_temperature_pos=2",
        "grpo.epsilon=0.1",
        "grpo.epsilon_high=0.28",
    ],
)
def test_an_idle_key_gets_one_notice(run, override):
    result = run(GRPO, f"--{override}", "--validation_dataset.fraction=0.1")
    assert result.returncode == 0
    (notice,) = result.stderr.splitlines()
    assert f"{override.partition('=')[0]} has no effect" in notice


def test_cispo_refuses_a_bound_that_clips_every_ratio(run):
    result = run(GRPO, "--grpo.loss_type=cispo", "--grpo.epsilon_high=0.28")
    assert result.returncode == 2 and "expected a number from 1 up" in result.stderr
    assert not run(GRPO, "--grpo.loss_type=cispo").stderr


def test_each_command_takes_only_its_own_recipes(run, load):
    assert "run it with `ftune grpo`" in run(GRPO, command="sft").stderr
    assert "grpo" not in load(GRPO, "--grpo=false", command="sft")
    assert "grpo.rewards is missing" in run(LEAST, command="grpo").stderr
    assert load(LEAST, "--grpo.rewards=[{type: json}]", command="grpo") == load(GRPO)
    assert "no reply to learn from" in run(LEAST, "--dataset.format=prompt").stderr
    automodel = "model: {_target_: nemo_automodel.NeMoAutoModelForCausalLM.from_pretrained}"
    assert "for `ftune sft` only" in run(automodel, command="grpo").stderr
    assert "for `ftune sft` only" in run(automodel, "--grpo.beta=1").stderr


def test_changes_are_listed_by_key(run):
    overrides = ["--grpo.beta=0.1", "--grpo.rewards=[{type: json, weight: 2}]"]
    changes = run(run(GRPO).stdout, *overrides, command="changes").stdout
    assert changes.split() == ["grpo.beta", "grpo.rewards"]
