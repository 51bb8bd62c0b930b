"""One process that splits a model's layers over devices trains the model that one device would."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import letters
import peer
from ranks import METHODS, ROWS, assert_same_steps, five_steps, layout
from runs import Run, ftune, outcome, token_rows


def on_gpu(devices):
    return pytest.param(devices, marks=pytest.mark.gpu)


MIXED = [on_gpu("cuda:0,cpu"), on_gpu("cpu,cuda:0")]
# A device that is named twice counts as two.
PAIRS = ["cpu,cpu", on_gpu("cuda:0,cuda:0"), *MIXED]


def split(devices):
    """The budget makes a GPU and the host so much alike that each gets layers."""
    words = ["--distributed.strategy=split_layers", f"--distributed.devices={devices}"]
    return [*words, "--device=auto", *(["--memory.budget=8GiB"] if "cuda" in devices else [])]


def assert_split(log, devices):
    (line,) = (line for line in log.splitlines() if "Strategy: split_layers, " in line)
    parts = [part.split(" on ") for part in line.partition(", ")[2].split(" and ")]
    assert [device for _, device in parts] == devices.split(",")
    assert all(int(layers) > 0 for layers, _ in parts), line


def letters_run(folder, **sections):
    return letters.run(
        folder,
        letters.save_model(folder / "model"),
        functions=("share_of_a", "brevity"),
        validation_dataset={"fraction": 0.25},
        grpo={"beta": 0.1, "num_iterations": 2},
        **sections,
    )


@pytest.mark.parametrize("devices", PAIRS)
@pytest.mark.parametrize("method", METHODS)
def test_sft_takes_the_steps_of_one_device(method, devices, tmp_path):
    run = five_steps(tmp_path, method)
    alone = run.train().metrics()
    assert_split(run.train("--overwrite", *split(devices)).log, devices)
    assert_same_steps(run, alone)
    assert run.checks()["reload"]["value"] == 0


@pytest.mark.parametrize("devices", ["cpu,cpu", *MIXED])
def test_random_weights_in_fp8_can_be_split(devices, tmp_path):
    run = five_steps(tmp_path, "lora")
    words = ["--model.quantization=fp8", "--model.random_weights=true"]
    alone = run.train(*words).metrics("loss")
    assert_split(run.train("--overwrite", *words, *split(devices)).log, devices)
    # Where two devices round a sum differently, a code can flip.
    assert run.metrics("loss") == pytest.approx(alone, rel=1e-2 if "cuda" in devices else 0)
    assert run.checks()["reload"]["value"] == 0


@pytest.mark.parametrize("devices", ["cpu,cpu", *MIXED])
@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_moe", "nemotron_h"])
def test_every_kind_of_block_can_be_split(family, devices, tmp_path):
    """The experts' balance loss is a sum over the layers of all devices."""
    balanced = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    model = peer.save_random_model(
        tmp_path / "model", family, **balanced if family == "qwen3_moe" else {}
    )
    steps = {"global_batch_size": 4, "max_steps": 3}
    run = Run(tmp_path, model, ROWS, model={"precision": "fp32"}, step_scheduler=steps)
    alone = run.train().metrics()
    assert_split(run.train("--overwrite", *split(devices)).log, devices)
    assert_same_steps(run, alone)


def test_a_device_may_get_no_layers(tmp_path):
    run = five_steps(tmp_path, "lora")
    alone = run.train().metrics()
    run.train("--overwrite", *split("cpu,cpu,cpu"))
    assert "split_layers, 0 on cpu and 1 on cpu and 1 on cpu" in run.log
    assert_same_steps(run, alone)


@pytest.mark.parametrize("devices", ["cpu,cpu", *MIXED])
def test_clipping_has_the_same_effect(devices, tmp_path):
    run = five_steps(tmp_path, "full-tied")
    unclipped = run.train("--optimizer.max_grad_norm=0").metrics("loss")
    alone = run.train("--overwrite", "--optimizer.max_grad_norm=1e-6").metrics()
    assert run.metrics("loss") != pytest.approx(unclipped, rel=1e-3)
    run.train("--overwrite", "--optimizer.max_grad_norm=1e-6", *split(devices))
    assert_same_steps(run, alone)


@pytest.mark.parametrize("devices", PAIRS)
@pytest.mark.parametrize("sections", [{}, {"lora": {"rank": 4}}], ids=["full", "lora"])
def test_grpo_draws_and_learns_as_one_device(sections, devices, tmp_path):
    run = letters_run(
        tmp_path,
        model={"precision": "fp32"},
        step_scheduler={"max_steps": 4},
        optimizer={"lr": 3e-4},
        **sections,
    ).train()
    alone, completions = run.metrics(), letters.completions(run)
    assert all(line["grad_norm"] > 0 for line in alone)
    assert_split(run.train("--overwrite", *split(devices)).log, devices)
    assert letters.completions(run) == completions
    assert_same_steps(run, alone, ["loss", "grad_norm", "reward", "val_reward"])


@pytest.mark.parametrize("devices", PAIRS)
@pytest.mark.parametrize("method", ["full-tied", "qlora-8bit"])
def test_any_layout_resumes_a_checkpoint(method, devices, tmp_path):
    run = five_steps(tmp_path, method).train(*split(devices))
    unbroken, lines = outcome(run.path), run.metrics()
    kept = shutil.copytree(run.checkpoint(2), tmp_path / "kept")
    log = ftune("resume", "--ckpt", run.checkpoint(2), "--overwrite").stderr
    assert outcome(run.path) == unbroken and "rounding" not in log

    def resume(checkpoint, *words):
        return ftune(
            "resume", "--ckpt", checkpoint, "--output_dir", run.path, "--overwrite", *words
        ).stderr

    for words in [layout(2, "shard"), layout(1, "auto")]:
        log = resume(kept, "--device=cpu", "--distributed.devices=auto", *words)
        assert "the strategy was split_layers" in log
        assert_same_steps(run, lines)
    whole = shutil.copytree(run.checkpoint(4), tmp_path / "whole")
    assert_split(resume(whole, *split(devices)), devices)
    assert_same_steps(run, lines)


@pytest.mark.parametrize("devices", PAIRS)
def test_grpo_in_fp16_resumes_exactly(devices, tmp_path):
    sections = {"model": {"precision": "fp16"}, "step_scheduler": {"ckpt_every_steps": 3}}
    run = letters_run(tmp_path, lora={}, **sections).train(*split(devices))
    unbroken = outcome(run.path)
    log = ftune("resume", "--ckpt", run.checkpoint(3), "--overwrite").stderr
    assert outcome(run.path) == unbroken and "rounding" not in log


@pytest.mark.parametrize("devices", ["cpu,cpu", *MIXED])
def test_a_bad_example_skips_the_step_on_all_devices(devices, tmp_path):
    model = peer.save_random_model(tmp_path / "model", "qwen2")
    weights = load_file(model / "model.safetensors")
    weights["model.embed_tokens.weight"][-1] = torch.nan
    save_file(weights, model / "model.safetensors")
    rows = token_rows(6, peer.VOCABULARY - 1)
    rows[3] = {"input_ids": [peer.VOCABULARY - 1, 3]}
    sections = {"model": {"precision": "fp32"}, "dataset": {"shuffle": False}, "lora": {}}
    run = Run(tmp_path, model, rows, step_scheduler={"global_batch_size": 2}, **sections)
    alone = run.train().metrics("loss")
    run.train("--overwrite", *split(devices))
    assert run.metrics("skipped") == [False, True, False]
    assert "embedding (forward), for train.jsonl:4" in run.log
    assert run.metrics("loss")[2] == pytest.approx(alone[2], rel=1e-5)


@pytest.mark.parametrize("devices", ["cpu,cpu", *MIXED])
def test_a_split_run_is_verified_evaluated_and_merged(devices, tmp_path):
    run = five_steps(tmp_path, "lora").train("--optimizer.lr=1e-2", *split(devices))
    checks = json.loads(ftune("verify", "--ckpt", run.path, "--json").stdout)
    assert {check["result"] for check in checks.values()} == {"passed"} and len(checks) == 3

    words = ["eval", run.recipe, "--ckpt", run.checkpoint(4), "--json", *split(devices)]
    assert json.loads(ftune(*words).stdout)["val_loss"] == pytest.approx(
        run.metrics("val_loss")[1], rel=1e-6
    )

    def merged(name, *words):
        ftune("export", "--ckpt", run.path, "--merge", "--to", tmp_path / name, *words)
        return load_file(tmp_path / name / "model.safetensors")

    whole = merged("whole", "--device=cpu", "--distributed.devices=auto")
    torch.testing.assert_close(merged("split"), whole)


@pytest.mark.parametrize("devices", PAIRS)
def test_generate_says_the_same(devices, tmp_path):
    run = letters_run(tmp_path, model={"precision": "fp32"}, step_scheduler={"max_steps": 1})
    run.train()

    def replies(device):
        words = ["--input", run.data, "--precision=fp32", "--temperature=1", "--max_new_tokens=20"]
        return ftune("generate", "--ckpt", run.path, "--device", device, *words).stdout

    assert replies(devices) == replies("cpu")


class TestPlan:
    """For GPUs that aren't there. The weights take 4 GiB, and with all their state 20."""

    @pytest.fixture
    def plan(self, tmp_path, monkeypatch):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 32}
        model = letters.save_model(tmp_path / "model", vocab_size=32768, **sizes)
        run = Run(tmp_path, model, [{"input_ids": [1] * 99}], model={"random_weights": True})

        def planned(budget, *words, gpus=2, **options):
            devices = ",".join(f"cuda:{index}" for index in range(gpus))
            words = [f"--memory.budget={budget}", f"--distributed.devices={devices}", *words]
            done = ftune("plan", run.recipe, "--device=auto", *words, **options)
            return json.loads(done.stdout) if "--json" in words else done.stdout + done.stderr

        return planned

    def test_auto_splits_only_what_one_gpu_cannot_hold(self, plan):
        whole, halves = plan("60GiB", "--json"), plan("13GiB", "--json")
        assert "devices" not in whole and halves["strategy"] == "split_layers"
        first, second = halves["devices"]
        assert (first["device"], second["device"]) == ("cuda:0", "cuda:1")
        # The embedding and the head weigh a little more than two layers.
        assert (first["layers"], second["layers"]) == (15, 17)
        assert max(first["peak_bytes"], second["peak_bytes"]) == halves["peak_bytes"] <= 13 << 30
        for part in ["weights", "training_state"]:
            assert first["parts"][part] + second["parts"][part] == whole["parts"][part]
        # Out and back, forward and backward, in two bytes.
        assert halves["traffic"] == {"each_micro_batch": 4 * 99 * 2048 * 2}
        text = plan("13GiB")
        assert all(words in text for words in ["On cuda:1", "Peak on cuda:0", "between the dev"])

    def test_a_refusal_names_the_device_and_what_would_fit(self, plan):
        refusal = plan("8GiB", "--memory.host_budget=2.5GiB", status=2)
        assert "split over 2 devices, the part on cuda:" in refusal
        assert "would fit with a lora section" in refusal
        assert len(plan("8GiB", "--json", gpus=4)["devices"]) == 4


def test_settings_that_cannot_work_are_refused_or_mentioned(model, tmp_path):
    run = Run(tmp_path, model, ROWS, step_scheduler={"max_steps": 1})
    for words, message in [
        (layout(2, "split_layers"), "is for one process, but there are 2 ranks"),
        (["--distributed.devices=cpu,gpu"], "expected auto, or a list of cpu and cuda:N"),
        (["--distributed.devices=cpu,cuda:99"], "distributed.devices is [cpu, cuda:99], and one"),
    ]:
        assert message in run.train(*words, status=2).log
    for words, message in [
        (["--distributed.strategy=split_layers"], "no effect, since there is one device"),
        ([*layout(2, "auto"), "--distributed.devices=cpu,cpu"], "devices has no effect"),
        (["--distributed.devices=cpu,cpu"], "device has no effect"),
    ]:
        log = run.train("--overwrite", *words).log
        assert message in log and "Strategy: split_layers" not in log
