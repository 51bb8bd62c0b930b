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
    assert recipe["step_scheduler"]["num_epochs"] == 10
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


@pytest.mark.parametrize(
    ("theirs", "targets", "exclude"),
    [
        ("dim: 8", ["*_proj"], ["experts.*"]),
        ("match_all_linear: true", ["*"], ["experts.*"]),
        ("target_modules: ['*']", ["*"], []),
        ("exclude_modules: ['*.out_proj']", ["*"], ["*.out_proj", "experts.*"]),
        ("target_modules: ['.*q_proj', '*.mlp.experts']", ["*q_proj", "mlp.experts.*"], []),
    ],
)
def test_adapters_go_where_automodels_matcher_puts_them(load, theirs, targets, exclude):
    assert holds(load(more=f"peft: {{{theirs}}}")["lora"], targets=targets, exclude=exclude)


def test_a_batch_of_packs_is_counted_in_tokens(load):
    def packed(*words):
        recipe = load(*words, more="packed_sequence: {packed_sequence_size: 1024}")
        steps = recipe["step_scheduler"]
        assert steps["local_batch_size"] == "auto"
        size = steps["global_batch_tokens"] or steps["global_batch_size"]
        return size, recipe["model"]["max_seq_length"], recipe["dataset"]["too_long"]

    assert packed() == (4096, 1024, "drop")
    assert packed("--step_scheduler.global_batch_size=3") == (3072, 1024, "drop")
    assert packed("--dataset.truncation=true") == (4096, 512, "auto")
    # Two padded rows fill a pack.
    assert packed("--dataset.truncation=true", "--dataset.padding=max_length") == (8, 512, "auto")


def test_a_random_sample_of_a_split_is_not_taken_for_its_first_rows(load):
    other = "validation_dataset: {_target_: a.ChatDataset, path_or_dataset_id: a/b, split: 'c[5:]'}"
    recipe = load("--dataset.shuffle_seed=1", more=other)
    assert holds(recipe["dataset"], split="train[:100]", slice_seed=1, limit=None)
    assert holds(recipe["validation_dataset"], split="c[5:]", slice_seed=None)
    # Automodel takes this slice before it shuffles.
    recipe = load("--dataset.shuffle_seed=1", "--dataset.split=train[:10%]")
    assert holds(recipe["dataset"], split="train[:10%]", slice_seed=None)
    words = ["--dataset.shuffle_seed=1", "--dataset.split=train", "--dataloader.shuffle=false"]
    assert load(*words)["dataset"]["shuffle"] is True


def test_row_repair_and_the_experts_rank_are_taken_over(load):
    section = "embedding_row_repair: {max_rows: 9}"
    assert load(more=section)["embedding_row_repair"] == {"min_norm": 1e-6, "max_rows": 9}
    assert "embedding_row_repair" not in load(more="embedding_row_repair: {enabled: false}")
    load("--peft.dim=8", more=section, status=2)
    assert "wouldn't hold the repaired rows" in load.log
    assert load(more="peft: {moe_rank_scaling: true}")["lora"]["moe_rank_scaling"] is True


def test_multi_token_prediction_has_one_module_at_every_depth(load):
    weight, depth = "--model.mtp_loss_scaling_factor=0.3", "--model.num_nextn_predict_layers"
    assert load(weight)["mtp"] == {"depth": 1, "loss_weight": 0.3}
    repeated = load(f"{depth}=2", "--model.mtp_use_repeated_layer=true")
    assert repeated["mtp"] == {"depth": 2, "loss_weight": 0.1}
    for words in [[], [weight, f"{depth}=0"], [weight, "--mtp=false"]]:
        assert "mtp" not in load(*words)
    load(f"{depth}=2", status=2)
    assert "one MTP module" in load.log


def test_neftune_and_the_truncation_side_are_taken_over(load):
    for section, alpha in [("{noise_alpha: 7}", 7), ("7", 7), ("{}", 5)]:
        assert load(more=f"neftune: {section}")["neftune"] == {"noise_alpha": alpha}
    left = "--dataset.tokenizer.truncation_side=left"
    assert load(left)["dataset"]["too_long"] == "truncate_left"
    agent = (
        "validation_dataset: {_target_: a.make_agent_chat_dataset, dataset_name: a/b, "
        "filter_overlong: true, truncate_history: true, tokenizer: {truncation_side: left}}"
    )
    assert holds(load(more=agent)["validation_dataset"], too_long="drop", truncate_history=True)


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
            "_target_: a.make_xlam_dataset, split: 'train[9:]', limit_dataset_samples: 4",
            {"path": "Salesforce/xlam-function-calling-60k", "format": "xlam", "limit": None},
        ),
        (
            "_target_: a.make_agent_chat_dataset, dataset_name: a/b, filter_overlong: true",
            {"path": "a/b", "train_on": "assistant", "too_long": "drop"},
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
        "peft.target_modules": "*.(q|v)_proj",
        "packed_sequence.packed_sequence_size": "-1",
        "model.num_nextn_predict_layers": "2",
        "model.backend.fake_balanced_gate": "true",
        "qat.enabled": "true",
        "dataset.tokenizer.pretrained_model_name_or_path": "other/model",
        "checkpoint.restore_from": "LATEST",
        "dataset.split": "train+test",
        "lr_scheduler.lr_decay_steps": "3",
        "loss_fn._target_": "a.KDLoss",
        "step_scheduler.max_step": "1",
    }
    load(*[f"--{key}={value}" for key, value in words.items()], more="ema: {a: 1}", status=2)
    assert all(f"command line: {key} is" in load.log for key in words)
    assert "r.yaml:15: ema is not a key" in load.log
    assert 'Did you mean "step_scheduler.max_steps"' in load.log


def test_a_key_that_works_differently_gets_a_warning(load):
    load("--optimizer._target_=torch.optim.Adam", "--optimizer.weight_decay=0.1")
    assert "decays the weights as AdamW does" in load.log
    load("--peft.dropout=0.1")
    assert "drops an adapter's inputs" in load.log
    load("--fp8.enabled=true")
    assert "not in FP8" in load.log


def test_the_wandb_section_switches_the_logger_on(load):
    section = "wandb: {project: p, entity: e, name: n, save_dir: elsewhere}\n"
    wandb = {"project": "p", "entity": "e", "name": "n"}
    assert load(more=section)["logging"] == {"report_to": ["wandb"], "wandb": wandb}
    assert "wandb.save_dir" in load.log
    assert load()["logging"]["report_to"] == []
    assert load("--wandb.enable=false", more=section)["logging"]["report_to"] == []
    load("--wandb.mode=offline", more=section, status=2)
    assert "WANDB_MODE" in load.log
