"""Other people's files train: NeMo Automodel's recipes, with only the model, the data and the
job's size changed, and data sets of every kind, under a template that writes tool calls."""

import json
import shutil

import pytest
import yaml
from safetensors.torch import load_file
from transformers import LlamaConfig, LlamaForCausalLM

import peer
from ranks import layout
from runs import ftune, read_rows, token_rows, write_rows

SQUAD = "data/squad_xquad_en.json"
SQUAD_PATHS = {"dataset.dataset_name": SQUAD, "validation_dataset.dataset_name": SQUAD}
CHAT_PATHS = {
    "dataset.path_or_dataset_id": "chat/foundry_stock_toolcall.jsonl",
    "validation_dataset.path_or_dataset_id": "chat/openai_toy_chat.jsonl",
}


@pytest.fixture(scope="module")
def model(smollm, tmp_path_factory):
    """A tiny random model with SmolLM2's tokenizer."""
    folder = tmp_path_factory.mktemp("model")
    config = LlamaConfig(
        vocab_size=json.loads((smollm / "config.json").read_text())["vocab_size"],
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    LlamaForCausalLM(config).save_pretrained(folder)
    for name in ["tokenizer.json", "tokenizer_config.json"]:
        shutil.copyfile(smollm / name, folder / name)
    return folder


@pytest.mark.parametrize(
    ("name", "paths", "weights"),
    [
        ("llama3_2_1b_squad", SQUAD_PATHS, "model"),
        ("llama3_2_1b_squad_peft", SQUAD_PATHS, "adapter_model"),
        ("customizer_nemotron_nano_full_sft_chat", CHAT_PATHS, "model"),
    ],
)
def test_a_sample_recipe_trains(samples, model, tmp_path, name, paths, weights):
    ftune(
        "sft",
        samples / f"automodel/{name}.yaml",
        f"--model.pretrained_model_name_or_path={model}",
        *[f"--{key}={samples / path}" for key, path in paths.items()],
        "--step_scheduler.max_steps=2",
        "--step_scheduler.global_batch_size=8",
        cwd=tmp_path,
    )
    (final,) = tmp_path.rglob("final")
    recipe = yaml.safe_load((final.parent / "recipe.yaml").read_text())
    assert recipe["seed"] == 1111
    assert ("verify" in recipe) == name.startswith("customizer")
    steps = read_rows((final.parent / "metrics.jsonl").read_text())
    assert [line["step"] for line in steps] == [1, 2]
    assert steps[0]["lr"] == recipe["optimizer"]["lr"]
    assert (final / f"{weights}.safetensors").exists()


def test_the_nemotron_recipe_trains_its_own_family_on_two_ranks(samples, smollm, tmp_path):
    vocabulary = json.loads((smollm / "config.json").read_text())["vocab_size"]
    sizes = {"vocab_size": vocabulary, "hidden_size": 16, "hybrid_override_pattern": "ME*"}
    model = peer.save_random_model(tmp_path / "model", "nemotron_h", **sizes)
    for name in ["tokenizer.json", "tokenizer_config.json"]:
        shutil.copyfile(smollm / name, model / name)
    shutil.copyfile(samples / "templates/nemotron_3_nano.jinja", model / "chat_template.jinja")
    done = ftune(
        "sft",
        samples / "automodel/customizer_nemotron_nano_full_sft_chat.yaml",
        f"--model.pretrained_model_name_or_path={model}",
        *[f"--{key}={samples / path}" for key, path in CHAT_PATHS.items()],
        "--step_scheduler.max_steps=2",
        "--step_scheduler.global_batch_size=2",
        "--verify.no_check_resume=false",
        *layout(2, "shard"),
        cwd=tmp_path,
    )
    assert "shard over 2 ranks, experts over 2" in done.stderr
    (file,) = tmp_path.rglob("verify.json")
    checks = json.loads(file.read_text())
    assert checks["reload"]["result"] == checks["resume"]["result"] == "passed"


@pytest.mark.parametrize(
    ("peft", "adapted"),
    [
        ("{target_modules: '*_proj'}", {"self_attn"}),
        ("{match_all_linear: true}", {"self_attn", "lm_head"}),
        ("{target_modules: ['*']}", {"self_attn", "lm_head", "experts"}),
    ],
)
def test_a_packed_recipe_adapts_the_modules_that_automodel_would(tmp_path, peft, adapted):
    model = peer.save_random_model(tmp_path / "model", "qwen3_moe")
    write_rows(tmp_path / "rows.jsonl", token_rows(4, peer.VOCABULARY))
    (tmp_path / "r.yaml").write_text(
        f"model: {{_target_: a.from_pretrained, pretrained_model_name_or_path: {model}}}\n"
        "dataset: {_target_: a.ChatDataset, path_or_dataset_id: rows.jsonl}\n"
        "packed_sequence: {packed_sequence_size: 64}\n"
        "step_scheduler: {global_batch_size: 2, max_steps: 1}\n"
        f"optimizer: {{_target_: torch.optim.Adam}}\npeft: {peft}"
    )
    assert "1 step of up to 128 tokens" in ftune("sft", "r.yaml", cwd=tmp_path).stderr
    names = " ".join(load_file(tmp_path / "runs/r/final/adapter_model.safetensors"))
    assert {kind for kind in ("self_attn", "lm_head", "experts") if kind in names} == adapted


def test_every_sample_data_file_trains(samples, model, tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text("step_scheduler: {max_steps: 1, global_batch_size: 1}")
    files = [*(samples / "chat").iterdir(), *(samples / "data").iterdir()]
    assert files
    for file in files:
        words = [f"--model.name={model}", f"--dataset.path={file}", f"--output_dir={file.stem}"]
        template = f"--dataset.chat_template={samples}/templates/qwen2_5.jinja"
        ftune("sft", recipe, *words, template, cwd=tmp_path)
        (step,) = read_rows((tmp_path / file.stem / "metrics.jsonl").read_text())
        assert step["loss"] > 0


@pytest.mark.parametrize("words", [["-c", "r.yaml"], ["--config", "r.yaml"], ["--config=r.yaml"]])
def test_the_recipe_may_be_named_as_automodel_names_it(model, tmp_path, words):
    write_rows(tmp_path / "rows.jsonl", [{"text": "a"}, {"text": "b"}, {"text": "c"}])
    (tmp_path / "r.yaml").write_text(f"model: {{name: {model}}}\ndataset: {{path: rows.jsonl}}")
    limit = ["--dataset.limit", "2"]
    for line in [[*words, *limit], [*limit, *words]]:
        assert len(read_rows(ftune("inspect", "--json", *line, cwd=tmp_path).stdout)) == 2
    assert "other.yaml" in ftune("inspect", "other.yaml", *words, status=2, cwd=tmp_path).stderr
