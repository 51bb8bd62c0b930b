"""SmolLM2-135M-Instruct, with its own tokenizer and chat template."""

import json
import shutil

import pytest
import torch
from transformers import AutoTokenizer

import cards
import peer
from harness import ROOT
from runs import Run, ftune, read_rows, write_rows


def inspect(run, *words):
    return read_rows(ftune("inspect", run.recipe, "--json", *words).stdout)


def assert_learns_like_peer(run, smollm, steps, batch_size):
    """The first steps match the peer's, validation improves, and PEFT agrees on the result."""
    untrained = run.path.with_name("untrained")
    warm_up = ["--step_scheduler.max_steps=1", "--lr_scheduler.warmup_steps=1"]
    run.train(*warm_up, f"--output_dir={untrained}")
    before = read_rows((untrained / "metrics.jsonl").read_text())[0]["val_loss"]

    expected = peer.load(smollm, untrained / "final", trainable=True)
    batches = peer.in_batches(inspect(run), batch_size)[:5]
    losses, norms = peer.train(expected, batches, 2e-4, total_steps=steps)
    run.train()
    assert run.metrics("loss")[:5] == pytest.approx(losses, rel=1e-4)
    assert run.metrics("grad_norm")[:5] == pytest.approx(norms, rel=1e-4)

    after = run.metrics("val_loss")[-1]
    print(f"validation loss {before} -> {after}")
    assert after < 0.95 * before
    in_peft = peer.mean_loss(peer.load(smollm, run.final), inspect(run, "--validation"))
    assert in_peft == pytest.approx(after, rel=1e-4)


def greedy_reply(model, tokenizer, messages, length):
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    with torch.no_grad():
        ids = model.generate(**prompt, max_new_tokens=length, do_sample=False)
    return tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)


def test_lora_on_the_shipped_data_and_its_replies(smollm, tmp_path):
    data = ROOT / "recipes/data"
    system = {"role": "system", "content": "Be brief."}
    run = Run(
        tmp_path,
        smollm,
        read_rows((data / "quickstart_train.jsonl").read_text()),
        lora={},
        dataset={"shuffle": False, "system_prompt": system["content"]},
        validation_dataset={"path": str(data / "quickstart_validation.jsonl"), "limit": 4},
        step_scheduler={"global_batch_size": 2, "max_steps": 6},
    )
    assert_learns_like_peer(run, smollm, steps=6, batch_size=2)

    question = {"role": "user", "content": "Why is the sky blue?"}
    tokenizer = AutoTokenizer.from_pretrained(run.final)
    expected = greedy_reply(peer.load(smollm, run.final), tokenizer, [system, question], 12)
    command = ["generate", "--ckpt", run.path, "--max_new_tokens=12", "--device=cpu"]
    assert ftune(*command, "--prompt", question["content"]).stdout == expected + "\n"
    assert ftune(*command, input=question["content"] + "\n").stdout == expected + "\n"
    rows = write_rows(tmp_path / "questions.jsonl", [{"id": 7, "messages": [question]}])
    answer = json.loads(ftune(*command, "--input", rows).stdout)
    assert (answer["id"], answer["reply"]) == (7, expected)


def test_generate_the_cards_code_and_the_next_stage_all_ask_as_the_run_did(smollm, tmp_path):
    system, pattern = "Answer with one word.", "Is this spam, yes or no? {text}"
    run = Run(
        tmp_path,
        smollm,
        [{"text": "Win a prize!", "completion": "yes"}, {"text": "Hello!", "completion": "no"}],
        model={"quantization": "nf4"},
        lora={"rank": 4},
        dataset={"system_prompt": system, "prompt_pattern": pattern},
        step_scheduler={"global_batch_size": 2, "max_steps": 3},
        optimizer={"lr": 2e-3},
    ).train()
    result = shutil.copytree(run.final, tmp_path / "result")
    messages = [
        {"role": "system", "content": system},
        {"role": "user", "content": pattern.format(text="Hello!")},
    ]
    tokenizer = AutoTokenizer.from_pretrained(smollm)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]

    printed, names = cards.run_code(result)
    command = ["generate", "--model", result, "--device=cpu", "--prompt"]
    assert ftune(*command, "Hello!").stdout == printed
    assert ftune(*command, "Win a prize!").stdout == names["reply"]("Win a prize!") + "\n"
    given = []
    embedding = names["model"].get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, inputs: given.append(inputs[0][0].tolist()))
    names["reply"]("Hello!")
    assert given[0] == prompt

    sampling = {"num_generations": 2, "temperature": 0.01, "max_completion_length": 4}
    later = Run(
        tmp_path / "later",
        result,
        [{"text": "Hello!"}],
        step_scheduler={"global_batch_size": 2},
        grpo=sampling | {"rewards": [{"type": "length", "target": 2}]},
    )
    assert inspect(later)[0]["input_ids"] == prompt
    assert "on a 4-bit base" in later.train().log
    sampled = read_rows((later.path / "completions.jsonl").read_text())
    assert printed.startswith(sampled[0]["completion"]) and sampled[0]["completion"]


def test_sampling_follows_the_seed_and_stops_at_the_end_of_the_turn(smollm, tmp_path):
    def reply(prompt, *words):
        rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": prompt}])
        command = ["generate", "--model", smollm, "--input", rows, "--max_new_tokens=16"]
        return json.loads(ftune(*command, *words).stdout)

    assert reply("What is the capital of France?")["finish_reason"] == "stop"
    first, again, other = (reply("Tell a story.", "--temperature=1", f"--seed={n}") for n in "112")
    assert first == again != other


def test_lora_on_gsm8k(smollm, samples, tmp_path):
    run = Run(
        tmp_path,
        smollm,
        read_rows((samples / "data/gsm8k_train.jsonl").read_text())[:32],
        lora={},
        dataset={"shuffle": False, "columns": {"prompt": "question", "completion": "answer"}},
        validation_dataset={"path": str(samples / "data/gsm8k_test.jsonl"), "limit": 8},
        step_scheduler={"global_batch_size": 2},
    )
    assert_learns_like_peer(run, smollm, steps=16, batch_size=2)
