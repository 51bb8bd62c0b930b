"""NeMo Automodel's recipes resolve to what they ask for, or are refused by key."""

import pytest
import yaml

from recipe.resolving import resolve

RECIPE = """\
recipe: TrainFinetuneRecipeForNextTokenPrediction
model:
  _target_: nemo_automodel.NeMoAutoModelForCausalLM.from_pretrained
  pretrained_model_name_or_path: ${oc.env:MODEL,owner/model}
  torch_dtype: torch.bfloat16
rng: {_target_: nemo_automodel.components.training.rng.StatefulRNG, seed: 7, ranked: true}
distributed: {dp_size: none, tp_size: 2}
step_scheduler: {global_batch_size: 4, local_batch_size: 2}
dataset:
  _target_: nemo_automodel.components.datasets.llm.chat_dataset.ChatDataset
  path_or_dataset_id: owner/chats
  split: train[:100]
  seq_length: 512
optimizer: {_target_: torch.optim.AdamW, lr: 1e-4}
"""
DATASETS = "nemo_automodel.components.datasets.llm"


@pytest.fixture
def load(tmp_path):
    def run(*words, more="", status=0):
        (tmp_path / "r.yaml").write_text(RECIPE + more)
        done = resolve("load", "r.yaml", *words, cwd=tmp_path, env={})
        assert done.returncode == status, done.stderr
        run.log = done.stderr
        return yaml.safe_load(done.stdout)

    return run


def holds(section, **values):
    return {key: section[key] for key in values} == values


def test_keys_are_translated_and_automodels_defaults_filled_in(load):
    recipe = load()
    assert recipe["seed"] == 7
    assert holds(recipe["model"], name="owner/model", precision="bf16", max_seq_length=512)
    assert holds(recipe["dataset"], path="owner/chats", split="train", limit=100, shuffle=True)
    assert holds(recipe["step_scheduler"], global_batch_size=4, ckpt_every_steps="epoch")
    assert holds(recipe["optimizer"], lr=1e-4, weight_decay=0.01, max_grad_norm=1)
    assert holds(recipe["lr_scheduler"], type="constant", warmup_steps=0)
    assert recipe["checkpoint"]["keep_last"] == "all"
    assert not {"lora", "verify", "validation_dataset"} & recipe.keys()


def test_each_key_is_listed(load):
    load()
    _, used, *idle = load.log.splitlines()
    assert all(key in used for key in ["rng.seed", "dataset.seq_length", "optimizer.lr"])
    assert all("of no effect" in line for line in idle)
    assert all(key in "".join(idle) for key in ["rng.ranked", "distributed.*"])


def test_the_schedules_defaults_follow_an_overridden_rate(load):
    schedule = load("--optimizer.lr", "0.5", more="lr_scheduler: {}")["lr_scheduler"]
    assert holds(schedule, type="cosine", warmup_steps="auto", start_lr=0.05, min_lr=0.005)


def test_overrides_take_either_programs_keys(load):
    recipe = load(
        "--step_scheduler.max_steps=50",
        "--step_scheduler.global_batch_size=8",
        *["--peft.dim", "4", "--peft.target_modules=['*.q_proj', 'v_proj']", "--peft.use_triton"],
        "--dataset.mask_history=True",
        "--checkpoint.checkpoint_dir=out",
        *["--device=cpu", "--model.name=a/b", "--validation_dataset.fraction=0.5"],
    )
    assert holds(recipe["step_scheduler"], max_steps=50, global_batch_size=8)
    assert holds(recipe["lora"], rank=4, alpha=32, targets=["q_proj", "v_proj"])
    assert holds(recipe, output_dir="out", device="cpu", validation_dataset={"fraction": 0.5})
    assert (recipe["model"]["name"], recipe["dataset"]["train_on"]) == ("a/b", "last_turn")
    assert "lora" not in load("--peft=none", more="peft: {dim: 2}")


def test_checkpoint_robustness_becomes_verify(load):
    recipe = load(more="ci: {checkpoint_robustness: {no_check_resume: true, tokenizer_name: a}}")
    assert recipe["verify"] == {"kl_threshold": 0, "hf_kl_threshold": 5e-3, "no_check_resume": True}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            f"_target_: {DATASETS}.squad.make_squad_dataset, limit_dataset_samples: 64",
            {"path": "rajpurkar/squad", "format": "squad", "limit": 64},
        ),
        (
            f"_target_: {DATASETS}.hellaswag.HellaSwag, path_or_dataset: a/b, split: validation",
            {"format": "hellaswag", "split": "validation", "chat_template": "none"},
        ),
        (
            "_target_: a.ColumnMappedTextInstructionDataset, path_or_dataset_id: a/b, "
            "column_mapping: {context: c, question: q, answer: a}",
            {"prompt_pattern": "{c} {q} ", "columns": {"completion": "a"}},
        ),
    ],
)
def test_a_data_set_class_becomes_a_format(load, theirs, ours):
    assert holds(load(more=f"validation_dataset: {{{theirs}}}")["validation_dataset"], **ours)


def test_what_cannot_be_honoured_is_refused_together(load):
    words = {
        "peft.use_dora": "true",
        "peft.target_modules": "*.layers.*.q_proj",
        "packed_sequence.packed_sequence_size": "1024",
        "checkpoint.restore_from": "LATEST",
        "dataset.split": "train[5:9]",
        "lr_scheduler.lr_decay_steps": "3",
        "loss_fn._target_": "a.KDLoss",
        "step_scheduler.max_step": "1",
    }
    load(*[f"--{key}={value}" for key, value in words.items()], more="qat: {a: 1}", status=2)
    assert all(f"command line: {key} is" in load.log for key in words)
    assert "r.yaml:15: qat is not a key" in load.log
    assert 'Did you mean "step_scheduler.max_steps"' in load.log


def test_a_key_that_works_differently_gets_a_warning(load):
    load("--optimizer._target_=torch.optim.Adam", "--optimizer.weight_decay=0.1")
    assert "decays the weights as AdamW does" in load.log
    load("--peft.dropout=0.1")
    assert "drops an adapter's inputs" in load.log


def test_the_wandb_section_switches_the_logger_on(load):
    section = "wandb: {project: p, entity: e, name: n, save_dir: elsewhere}\n"
    wandb = {"project": "p", "entity": "e", "name": "n"}
    assert load(more=section)["logging"] == {"report_to": ["wandb"], "wandb": wandb}
    assert "wandb.save_dir" in load.log
    assert load()["logging"]["report_to"] == []
    assert load("--wandb.enable=false", more=section)["logging"]["report_to"] == []
    load("--wandb.mode=offline", more=section, status=2)
    assert "WANDB_MODE" in load.log
