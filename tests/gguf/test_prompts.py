"""From the files alone, llama-server and Ollama word and cut a prompt as ftune does."""

import json
import shutil

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer, GemmaTokenizer

import peer
from data.small_model import make_model
from runs import Run, ftune, read_rows
from servers import llama_server, ollama

TEXTS = [
    "Hello, world! It's 12345 o'clock.\n\n  Indented\ttabs   and  1 space ",
    "naïve café 日本語 🙂 नमस्ते",
    "def f(x):\r\n    return x['a']+=1 // DON'T",
]
AWKWARD = 'Say """\n{{ .Prompt }} {% raw %} \\n\ttab\u00a0é\nPARAMETER temperature 2'
CHAT = [
    {"role": "user", "content": "One?"},
    {"role": "assistant", "content": "Two."},
    {"role": "user", "content": "Three?"},
]


def with_tokenizer(folder, source, template=None, family="llama"):
    """A model as small as can be, with the tokenizer in `source`."""
    size = len(AutoTokenizer.from_pretrained(source))
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    peer.save_random_model(folder, family, vocab_size=size + 3, rope_parameters=None, **sizes)
    for file in source.glob("*token*.json"):
        shutil.copy(file, folder)
    if template:
        shutil.copy(template, folder / "chat_template.jinja")
    return folder


def exported(result, folder, *words):
    ftune("export", "--ckpt", result, "--to", folder / "m.gguf", *words)
    return folder / "m.gguf"


def check_ids(model, scratch):
    tokenizer = AutoTokenizer.from_pretrained(model)
    texts = [*TEXTS, f"a{tokenizer.eos_token}b"]
    rows = [{"text": text} for text in texts]
    examples = read_rows(ftune("inspect", Run(scratch, model, rows).recipe, "--json").stdout)
    with llama_server(exported(model, scratch)) as server:
        for text, example in zip(texts, examples, strict=True):
            ids = [i for i in example["input_ids"][:-1] if i != tokenizer.bos_token_id]
            assert [i for i in server.tokenize(text) if i != tokenizer.bos_token_id] == ids


@pytest.mark.parametrize(
    ("name", "family"), [("granite", "granite"), ("phi-2", "llama"), ("phi-3", "phi3")]
)
def test_llama_cpp_gives_our_ids_with_a_published_tokenizer(samples, name, family, tmp_path):
    source = samples / "tokenizers" / name
    check_ids(with_tokenizer(tmp_path / "model", source, family=family), tmp_path)


@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_a_chat_gets_the_space_after_special_tokens_only_if_ours_does(samples, family, tmp_path):
    model = with_tokenizer(tmp_path / "model", samples / "tokenizers/phi-3", family=family)
    tokenizer = AutoTokenizer.from_pretrained(model)
    ids = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    with llama_server(exported(model, tmp_path)) as server:
        assert server.prompt_ids(CHAT) == ids


def test_a_new_token_takes_the_whitespace_after_it_as_phi3s_own_do(samples, tmp_path):
    model = with_tokenizer(tmp_path / "model", samples / "tokenizers/phi-3", family="phi3")
    texts = ["one <A> two", "one<A>two", "<A>\nx"]
    rows = [{"prompt": text, "completion": "z"} for text in texts]
    run = Run(tmp_path, model, rows, model={"add_tokens": ["<A>"]}, lora={}).train()
    examples = read_rows(ftune("inspect", run.recipe, "--json").stdout)
    ftune("export", "--ckpt", run.path, "--to", tmp_path / "new.gguf")
    tokenizer = AutoTokenizer.from_pretrained(run.final)
    with llama_server(tmp_path / "new.gguf") as server:
        for text, example in zip(texts, examples, strict=True):
            chat = [{"role": "user", "content": text}]
            ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
            assert server.prompt_ids(chat) == ids == example["input_ids"][: len(ids)]

    by_hand = AutoTokenizer.from_pretrained(model)
    by_hand.add_tokens(["<B>"])
    by_hand.save_pretrained(model)
    refusal = ftune("export", "--ckpt", model, "--to", tmp_path / "other.gguf", status=2).stderr
    assert "keeps it after <B>" in refusal


@pytest.mark.parametrize("family", ["gemma3_text", "gemma4_unified_text"])
def test_llama_cpp_gives_our_ids_with_a_tokenizer_like_gemmas(family, tmp_path):
    specials = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"]
    trainee = Tokenizer(models.BPE())
    trainee.normalizer = normalizers.Replace(" ", "▁")
    trainee.pre_tokenizer = pre_tokenizers.Split("\n", "contiguous")
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=specials + [f"<0x{byte:02X}>" for byte in range(256)],
        show_progress=False,
    )
    trainee.train_from_iterator([TEXTS[0], TEXTS[2]], trainer)
    tables = json.loads(trainee.to_str())["model"]
    tokenizer = GemmaTokenizer(tables["vocab"], list(map(tuple, tables["merges"])))
    model = peer.save_random_model(tmp_path / "model", family, vocab_size=len(tokenizer))
    tokenizer.save_pretrained(model)
    check_ids(model, tmp_path)


LETTERS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
CASED = [rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}{a}{LOWER}{b}" for a, b in ["*+", "+*"]]
SIGNS = r" ?[^\s\p{L}\p{N}]+"
PATTERNS = {
    "llama3": [LETTERS, r"\p{N}{1,3}", SIGNS + r"[\r\n]*"],
    "qwen2": [LETTERS, r"\p{N}", SIGNS + r"[\r\n]*"],
    "qwen3_5": [
        LETTERS.removesuffix(r"\p{L}+") + r"[\p{L}\p{M}]+",
        r"\p{N}",
        r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*",
    ],
    "tekken": [*CASED, r"\p{N}", SIGNS + r"[\r\n/]*"],
    "o200k": [
        *(word + LETTERS.split("|[")[0] + "?" for word in CASED),
        r"\p{N}{1,3}",
        SIGNS + r"[\r\n/]*",
    ],
}


def cut_by(model, parts):
    file = model / "tokenizer.json"
    pattern = {"Regex": "|".join([*parts, r"\s*[\r\n]+|\s+(?!\S)|\s+"])}
    steps = [
        {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False},
        {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False},
    ]
    cutting = {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}
    file.write_text(json.dumps(json.loads(file.read_text()) | cutting))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    (model / "tokenizer_config.json").write_text(json.dumps(config))
    return model


@pytest.mark.parametrize("name", ["smollm", *PATTERNS])
def test_llama_cpp_gives_our_ids_with_each_way_to_cut_words(smollm, name, tmp_path):
    model = with_tokenizer(tmp_path / "model", smollm)
    check_ids(cut_by(model, PATTERNS[name]) if name in PATTERNS else model, tmp_path)


def test_an_unknown_way_to_cut_words_is_refused(smollm, tmp_path):
    model = cut_by(with_tokenizer(tmp_path / "model", smollm), [r"\w+"])
    done = ftune("export", "--ckpt", model, "--to", tmp_path / "m.gguf", status=2)
    assert "would give other ids" in done.stderr


@pytest.fixture(scope="module")
def ollama_server(tmp_path_factory):
    with ollama(tmp_path_factory.mktemp("ollama")) as server:
        yield server


def test_both_servers_apply_the_system_prompt_and_the_pattern(smollm, ollama_server, tmp_path):
    model = with_tokenizer(tmp_path / "model", smollm)
    before, after = 'Is "this" {spam}?\n', "\t{{ .Role }}"
    pattern = "{text}".join(part.replace("{", "{{").replace("}", "}}") for part in [before, after])
    dataset = {"system_prompt": AWKWARD, "prompt_pattern": pattern}
    run = Run(tmp_path, model, [{"text": "a", "completion": "b"}], lora={}, dataset=dataset)
    file = exported(run.train().path, tmp_path)
    ollama_server.create("worded", tmp_path / "Modelfile")
    tokenizer = AutoTokenizer.from_pretrained(model)
    own = [{"role": "system", "content": "Mine."}]
    with llama_server(file) as server:
        for messages in [CHAT[:1], CHAT, own + CHAT]:
            worded = [
                m | {"content": before + m["content"] + after} if m["role"] == "user" else m
                for m in messages
            ]
            if messages[0]["role"] != "system":
                worded.insert(0, {"role": "system", "content": AWKWARD})
            text = tokenizer.apply_chat_template(worded, add_generation_prompt=True, tokenize=False)
            assert server.prompt_ids(messages) == tokenizer.encode(text)
            assert ollama_server.prompt("worded", messages) == text


def test_both_servers_keep_thinking_off(samples, smollm, ollama_server, tmp_path):
    model = with_tokenizer(tmp_path / "model", smollm, samples / "templates/qwen3.jinja")
    run = Run(tmp_path, model, [{"prompt": "a", "completion": "b"}], lora={})
    file = exported(run.train().path, tmp_path)
    ollama_server.create("thinker", tmp_path / "Modelfile")
    tokenizer = AutoTokenizer.from_pretrained(model)
    text = tokenizer.apply_chat_template(
        CHAT, add_generation_prompt=True, tokenize=False, enable_thinking=False
    )
    assert ollama_server.prompt("thinker", CHAT) == text
    with llama_server(file) as server:
        assert server.prompt_ids(CHAT) == tokenizer.encode(text)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("templates/llama3_1", {}),
        ("templates/llama3_2", {"date_string": "1 May 2020"}),
        ("templates/gemma3", {}),
        ("newer-templates/olmo3_instruct_v3", {}),
        ("newer-templates/gemma4_v5", {}),
        ("newer-templates/qwen3_5_nothink", {"enable_thinking": True}),
    ],
)
def test_a_template_sees_only_the_results_arguments(
    samples, name, arguments, ollama_server, tmp_path
):
    model = tmp_path / "model"
    tokenizer = make_model(model, template=(samples / f"{name}.jinja").read_text()).peer
    peer.save_random_model(model, vocab_size=len(tokenizer))
    file = exported(model, tmp_path, "--dataset.template_args", json.dumps(arguments))
    text = tokenizer.apply_chat_template(
        CHAT, add_generation_prompt=True, tokenize=False, **arguments
    )
    ollama_server.create("arguments", tmp_path / "Modelfile")
    assert ollama_server.prompt("arguments", CHAT) == text.removeprefix("<s>")
    with llama_server(file) as server:
        assert server.prompt_ids(CHAT) == tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("template", ["auto", "none"])
def test_both_servers_give_ftunes_replies(template, ollama_server, tmp_path):
    """With a BOS that both the tokenizer and the template add, and a stop token of its own."""
    model = tmp_path / "model"
    make_model(model)
    peer.save_random_model(model, vocab_size=len(AutoTokenizer.from_pretrained(model)))
    replies = {"one": "no no no no", "two": "yes", "three": "maybe so"}
    rows = [{"word": word, "completion": reply} for word, reply in replies.items()]
    dataset = {"chat_template": template, "prompt_pattern": "Is it {word}?"}
    steps = {"max_steps": 60}
    run = Run(tmp_path, model, rows, dataset=dataset, step_scheduler=steps, optimizer={"lr": 1e-2})
    file = exported(run.train().path, tmp_path)
    ollama_server.create(template, tmp_path / "Modelfile")
    with llama_server(file) as server:
        for word, reply in replies.items():
            assert ftune("generate", "--ckpt", run.path, "--prompt", word).stdout == reply + "\n"
            messages = [{"role": "user", "content": word}]
            assert server.reply(messages) == ollama_server.reply(template, messages) == reply
