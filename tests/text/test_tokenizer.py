"""The tokenizer against Hugging Face's: ids, spans, decoding and streaming."""

import itertools
import json
import random
import shutil
import subprocess
import unicodedata

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

from harness import probe

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
LEAD = r"[^\r\n\p{L}\p{N}]?"
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
LLAMA3 = rf"{CONTRACTIONS}|{LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{SYMBOLS}[\r\n]*|{SPACES}"
QWEN = rf"{CONTRACTIONS}|{LEAD}\p{{L}}+|\p{{N}}|{SYMBOLS}[\r\n]*|{SPACES}"
TEKKEN = rf"{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*|\p{{N}}|{SYMBOLS}[\r\n/]*|{SPACES}"
O200K = (
    rf"{LEAD}{UPPER}*{LOWER}+{CONTRACTIONS}?|{LEAD}{UPPER}+{LOWER}*{CONTRACTIONS}?"
    rf"|\p{{N}}{{1,3}}|{SYMBOLS}[\r\n/]*|{SPACES}"
)

WORDS = [
    *("the", "The", "THE", "there", "token", "tokenizer", "camelCase", "HTTPServer", "a", "I"),
    *("naïve", "nai\u0308ve", "Straße", "İstanbul", "ΟΔΟΣ", "привет", "مرحبا", "हिन्दी", "ภาษาไทย"),
    *(
        "日本語。",
        "한국어",
        "\u1112\u1161\u11ab",
        "\uac00\u11a7",
        "ﬁ",
        "Ⅻ",
        "½",
        "²",
        "٣٤",
        "\u212b",
    ),
    *("'s", "'S", "'ſ", "'t", "'Re", "'vE", "'m", "'LL", "'d", "’s", "7", "42", "1234567", "3.14"),
    *("...", "?!", "://", "/\n", "_", "--", "▁", "▁▁", "Ġ", "<0x41>", "\ufffd", "👩‍👩‍👧", "🇳🇴"),
]
WHITESPACE = " \t\n\r\v\f\x1c\x1f\x85\xa0\u1680\u180e\u2003\u200b\u2028\u2029\u202f\u3000\ufeff"
MARKS = "\u0300\u0301\u0308\u0316\u0323\u0327\u0334\u0344\u0345\u05b0\u093c\u0f73\u1abf\u3099\ufe0f"
SURROGATES = range(0xD800, 0xE000)


def random_texts(count, tokens=(), seed=0):
    """Texts that mix words, odd whitespace, marks, `tokens` and characters of every plane."""
    rng = random.Random(seed)

    def character():
        code = rng.randrange(rng.choice([0x80, 0x800, 0x3000, 0x10000, 0x20000, 0x110000]))
        return "?" if code in SURROGATES else chr(code)

    def token():
        whole = rng.choice(tokens or WORDS)
        return whole if rng.random() < 0.8 else whole[:-1]

    makers = {
        lambda: rng.choice(WORDS): 6,
        lambda: " " * rng.choice([1, 1, 1, 2, 3, 9]): 5,
        lambda: rng.choice("\n\t") * rng.randint(1, 3): 1,
        lambda: rng.choice(WHITESPACE): 1,
        lambda: "".join(rng.choices(MARKS, k=rng.randint(1, 3))): 0.5,
        character: 2,
        token: 2,
    }
    return [
        "".join(make() for make in rng.choices([*makers], [*makers.values()], k=rng.randrange(24)))
        for _ in range(count)
    ]


def every_character():
    """All of Unicode but the unassigned and private planes, each between a letter and marks."""
    codes = [*range(0xD800), *range(0xF900, 0x33500), *range(0xE0000, 0xE0200)]
    return [
        "".join(f"a\u0345{chr(code)}\u0334" for code in codes[start : start + 500])
        for start in range(0, len(codes), 500)
    ]


def ask(folder, requests):
    """The probe's summary of the tokenizer, and its reply to each text or list of ids."""
    done = subprocess.run(
        [probe("tokenizer"), folder], input=json.dumps(requests).encode(), capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    summary, *replies = map(json.loads, done.stdout.splitlines())
    return summary, replies


def offsets_are_comparable(reference):
    """Hugging Face's offsets slip past a byte that the vocabulary lacks, and leave out the marks
    that a normal form joins to a letter. Returns a test for texts that have neither."""
    pipeline = repr(reference.normalizer) + repr(reference.pre_tokenizer)
    spell = pre.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
    lacking = {byte for byte in pre.ByteLevel.alphabet() if reference.token_to_id(byte) is None}

    def comparable(text):
        if "ByteLevel" in pipeline and any(lacking & set(word) for word, _ in spell(text)):
            return False
        return "NF" not in pipeline or all(
            unicodedata.is_normalized(form, text) for form in ("NFKC", "NFKD")
        )

    return comparable


def check_spans(text, ends, expected, comparable):
    begins, ends = ends[0::2], ends[1::2]
    assert begins == sorted(begins), text
    assert ends == sorted(ends), text
    offsets = [0, *itertools.accumulate(len(character.encode()) for character in text)]
    assert {*begins, *ends} <= set(offsets), text
    ours = list(zip(begins, ends, expected.special_tokens_mask, strict=True))
    assert all((begin == end) == bool(added) for begin, end, added in ours), text

    theirs = [
        (offsets[begin], offsets[end])
        for (begin, end), added in zip(expected.offsets, expected.special_tokens_mask, strict=True)
        if not added
    ]
    # Theirs run backwards where one added token takes the whitespace that another is made of.
    if comparable and all(a[0] <= b[0] and a[1] <= b[1] for a, b in itertools.pairwise(theirs)):
        assert [(begin, end) for begin, end, added in ours if not added] == theirs, text
        return 1
    return 0


def check(folder, reference, texts=(), count=400, offsets=True):
    """Holds the folder's tokenizer to `reference` on `texts` and on `count` random ones."""
    added = reference.get_added_tokens_decoder()
    size = max(reference.get_vocab().values()) + 1
    texts = [*texts, *random_texts(count, sorted(token.content for token in added.values()))]
    expected = reference.encode_batch(texts)
    rng = random.Random(1)
    id_lists = [encoding.ids for encoding in expected[-count:]]
    id_lists += [rng.choices(range(rng.choice([300, size + 20])), k=8) for _ in range(count)]

    summary, replies = ask(folder, texts + id_lists)
    assert summary["size"] == size
    assert summary["added"] == [[id, t.content, t.special] for id, t in sorted(added.items())]

    comparable = offsets_are_comparable(reference)
    compared = 0
    for text, encoding, reply in zip(texts, expected, replies[: len(texts)], strict=True):
        assert reply["ids"] == encoding.ids, text
        compared += check_spans(text, reply["ends"], encoding, offsets and comparable(text))
    assert compared > count / 10 or not offsets

    for ids, reply in zip(id_lists, replies[len(texts) :], strict=True):
        whole, plain = (reference.decode(ids, skip_special_tokens=skip) for skip in (False, True))
        assert reply == [whole, whole, plain, plain], ids
    return summary


def check_against_transformers(folder, texts=(), **options):
    from transformers import AutoTokenizer

    reference = AutoTokenizer.from_pretrained(folder)
    summary = check(folder, reference.backend_tokenizer, texts, **options)
    assert summary["named"] == reference.special_tokens_map
    for name, id in (("bos", reference.bos_token_id), ("eos", reference.eos_token_id)):
        assert summary[name] == (-1 if id is None else id)


def check_against_tokenizers(folder, tokenizer, texts=(), **options):
    path = str(folder / "tokenizer.json")
    tokenizer.save(path)
    check(folder, Tokenizer.from_file(path), texts, **options)


def save(folder, tokenizer, **files):
    tokenizer.save(str(folder / "tokenizer.json"))
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def train(tokenizer, specials=(), alphabet=(), **options):
    trainer = trainers.BpeTrainer(
        vocab_size=1200,
        special_tokens=list(specials),
        initial_alphabet=list(alphabet),
        show_progress=False,
        **options,
    )
    tokenizer.train_from_iterator(random_texts(400, seed=2), trainer)
    return json.loads(tokenizer.to_str())


def byte_level(*steps, normalizer=None, ignore_merges=False, use_regex=False, prefix=False):
    """Trained without `steps`, so that a cut in the wrong place allows or prevents a merge."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    file = train(tokenizer, alphabet=pre.ByteLevel.alphabet(), max_token_length=12)
    if ignore_merges:
        # Leaves tokens that only a whole word can reach.
        file["model"].update(ignore_merges=True, merges=file["model"]["merges"][::2])
    tokenizer = Tokenizer.from_str(json.dumps(file))
    tokenizer.normalizer = normalizer
    last = pre.ByteLevel(add_prefix_space=prefix, use_regex=use_regex)
    tokenizer.pre_tokenizer = pre.Sequence([*steps, last])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def sentencepiece(specials=("<unk>", "<s>", "</s>"), byte_fallback=True, fuse_unk=True):
    """Like Llama 2's."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.normalizer = norm.Sequence([norm.Prepend("▁"), norm.Replace(" ", "▁")])
    fallback = [f"<0x{byte:02X}>" for byte in range(256)]
    file = train(tokenizer, [*specials, *fallback], limit_alphabet=120, max_token_length=8)
    file["model"].update(byte_fallback=byte_fallback, fuse_unk=fuse_unk)
    file["added_tokens"] = file["added_tokens"][: len(specials)]
    tokenizer = Tokenizer.from_str(json.dumps(file))
    tokenizer.post_processor = template(tokenizer, f"{specials[1]} $A")
    tokenizer.decoder = decoders.Sequence([*unmark(), decoders.Strip(" ", 1, 0)])
    return tokenizer


def unmark():
    return [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]


def template(tokenizer, single):
    names = [name for name in single.split() if name != "$A"]
    return processors.TemplateProcessing(
        single, special_tokens=[(name, tokenizer.token_to_id(name)) for name in names]
    )


def isolate(pattern):
    return pre.Split(Regex(pattern), "isolated")


def qwen():
    tokenizer = byte_level(isolate(QWEN), normalizer=norm.NFC())
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    return tokenizer


def strings_in(value):
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)


@pytest.fixture(scope="module")
def sample_texts(samples):
    """The distinct strings of the sample data; of the longer files, the first 300 rows."""
    rows = []
    for path in sorted([*samples.glob("data/*"), *samples.glob("chat/*")]):
        content = path.read_bytes()
        rows += map(
            json.loads, content.splitlines()[:300] if path.suffix == ".jsonl" else [content]
        )
    return list(dict.fromkeys(strings_in(rows)))


def test_smollm(smollm):
    check_against_transformers(smollm, count=2000)


def test_smollm_on_the_sample_data(smollm, sample_texts):
    check_against_transformers(smollm, sample_texts)


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-4.0-350m"])
def test_published_tokenizers(name, tmp_path):
    from huggingface_hub import hf_hub_download

    for file in ("config", "special_tokens_map", "tokenizer", "tokenizer_config"):
        shutil.copy(hf_hub_download(name, f"{file}.json"), tmp_path)
    check_against_transformers(tmp_path)


@pytest.mark.parametrize("name", ["granite", "phi-2", "phi-3"])
def test_sample_tokenizers(samples, sample_texts, name):
    check_against_transformers(samples / "tokenizers" / name, sample_texts, count=1000)


@pytest.mark.parametrize("name", ["granite", "phi-2", "phi-3"])
def test_sample_files_without_their_configs(samples, tmp_path, name):
    path = shutil.copy(samples / "tokenizers" / name / "tokenizer.json", tmp_path)
    check(tmp_path, Tokenizer.from_file(str(path)))


def test_qwen3_sample_config(samples, tmp_path):
    save(tmp_path, qwen())
    shutil.copy(samples / "tokenizers/qwen3/tokenizer_config.json", tmp_path)
    check_against_transformers(tmp_path)


def test_like_llama3(tmp_path):
    tokenizer = byte_level(isolate(LLAMA3), ignore_merges=True)
    tokenizer.add_special_tokens(["<|begin_of_text|>", "<|eot_id|>"])
    tokenizer.post_processor = processors.Sequence(
        [processors.ByteLevel(trim_offsets=False), template(tokenizer, "<|begin_of_text|> $A")]
    )
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<|begin_of_text|>"}
    save(tmp_path, tokenizer, tokenizer_config=config, config={"model_type": "llama"})
    check_against_transformers(tmp_path, count=2000)


@pytest.mark.parametrize(
    ("name", "family"), [("Qwen2Tokenizer", "qwen3"), ("Qwen3_5Tokenizer", "qwen3_5")]
)
def test_like_qwen(tmp_path, name, family):
    config = {"tokenizer_class": name, "eos_token": "<|im_end|>", "unk_token": None}
    save(tmp_path, qwen(), tokenizer_config=config, config={"model_type": family})
    check_against_transformers(tmp_path, count=2000)


def test_qwen3_5_keeps_its_marks_whatever_class_its_files_name(tmp_path):
    from transformers import AutoTokenizer

    config = {"tokenizer_class": "Qwen3_5Tokenizer", "eos_token": "<|im_end|>", "unk_token": None}
    save(tmp_path, qwen(), tokenizer_config=config, config={"model_type": "qwen3_5"})
    reference = AutoTokenizer.from_pretrained(tmp_path).backend_tokenizer
    config["tokenizer_class"] = "Qwen2Tokenizer"
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    check(tmp_path, reference, count=2000)


def test_like_olmo3(tmp_path):
    tokenizer = byte_level(isolate(LLAMA3))
    tokenizer.add_special_tokens(["<|endoftext|>"])
    config = {"tokenizer_class": "GPT2Tokenizer", "eos_token": "<|endoftext|>"}
    save(tmp_path, tokenizer, tokenizer_config=config, config={"model_type": "olmo3"})
    check_against_transformers(tmp_path, count=2000)


@pytest.mark.parametrize(
    ("family", "name", "pattern", "strips"),
    [
        ("gpt_oss", "PreTrainedTokenizerFast", O200K, {}),
        ("phi3", "GPT2Tokenizer", O200K, {"rstrip": True}),
        ("phi3", "GPT2Tokenizer", LLAMA3, {"lstrip": True, "rstrip": True}),
    ],
    ids=["gpt-oss", "Phi-4-mini", "Phi-4"],
)
def test_like_tiktoken(tmp_path, family, name, pattern, strips):
    """With the classes and options of their published tokenizer_config.json files."""
    tokenizer = byte_level(isolate(pattern), ignore_merges=True)
    tokenizer.add_special_tokens(["<|endoftext|>", AddedToken("<|end|>", special=True, **strips)])
    config = {"tokenizer_class": name, "eos_token": "<|endoftext|>"}
    save(tmp_path, tokenizer, tokenizer_config=config, config={"model_type": family})
    check_against_transformers(tmp_path)


def test_like_tekken(tmp_path):
    tokenizer = byte_level(isolate(TEKKEN), ignore_merges=True)
    tokenizer.add_special_tokens(["<s>", "</s>", "[INST]", "[/INST]"])
    tokenizer.post_processor = template(tokenizer, "<s> $A")
    config = {"tokenizer_class": "LlamaTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    save(tmp_path, tokenizer, tokenizer_config=config, config={"model_type": "mistral"})
    check_against_transformers(tmp_path, count=2000)


@pytest.mark.parametrize("name", ["GemmaTokenizer", "PreTrainedTokenizerFast"])
def test_like_gemma(tmp_path, name):
    tokenizer = sentencepiece(["<unk>", "<bos>", "<eos>", "<pad>", "<start_of_turn>"])
    tokenizer.normalizer = norm.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre.Split(" ", "merged_with_previous")
    tokenizer.decoder = decoders.Sequence(unmark())
    tokenizer.add_tokens([AddedToken(run, normalized=False) for run in ("\n", "\n\n", "▁▁")])
    config = {"tokenizer_class": name, "extra_special_tokens": {"image_token": "<image>"}}
    save(tmp_path, tokenizer, tokenizer_config=config)
    check_against_transformers(tmp_path, count=1000)


def test_like_gemma4(tmp_path):
    tokenizer = sentencepiece(["<unk>", "<bos>", "<eos>", "<pad>", "<turn|>", '<|"|>', "<|video|>"])
    config = {"tokenizer_class": "GemmaTokenizer", "extra_special_tokens": ["<|video|>"]}
    config |= {"eot_token": "<turn|>", "escape_token": '<|"|>'}
    save(tmp_path, tokenizer, tokenizer_config=config, config={"model_type": "gemma4"})
    check_against_transformers(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {}),
        ("llama", {"legacy": True}),
        ("llama", {"add_prefix_space": False}),
        ("llama", {"add_bos_token": False, "add_eos_token": True}),
        ("mistral", {}),
    ],
)
def test_like_llama2(tmp_path, model_type, options):
    config = {"tokenizer_class": "LlamaTokenizer", **options}
    save(tmp_path, sentencepiece(), tokenizer_config=config, config={"model_type": model_type})
    check_against_transformers(tmp_path)


@pytest.mark.parametrize("name", ["GPT2Tokenizer", None])
@pytest.mark.parametrize("model_type", ["llama", "granite", "qwen2", "qwen3"])
def test_the_model_type_has_a_say_in_the_class(tmp_path, model_type, name):
    tokenizer = byte_level(pre.Digits(individual_digits=True), use_regex=True)
    config = {"tokenizer_class": name}
    save(tmp_path, tokenizer, tokenizer_config=config, config={"model_type": model_type})
    check_against_transformers(tmp_path, count=200)


@pytest.mark.parametrize("listed", [True, False])
def test_tokens_that_only_the_other_files_name(tmp_path, listed):
    tokenizer = byte_level(use_regex=True)
    first = tokenizer.get_vocab_size()
    config = {"eos_token": "<stop>", "additional_special_tokens": ["<more>"], "tool_token": "<t>"}
    if listed:
        config["added_tokens_decoder"] = {
            first + 1: {"content": "<stop>", "lstrip": True, "special": True},
            first: {"content": "<word>", "rstrip": True, "special": False},
        }
    older = {"eos_token": {"content": "<end>", "rstrip": True}, "pad_token": "<pad>"}
    save(tmp_path, tokenizer, tokenizer_config=config, special_tokens_map=older)
    check_against_transformers(tmp_path)


def test_added_token_options(tmp_path):
    tokenizer = byte_level(use_regex=True, normalizer=norm.Lowercase())
    names = ("lstrip", "rstrip", "single_word", "normalized")
    for number, flags in enumerate(itertools.product([False, True], repeat=len(names))):
        tokenizer.add_tokens([AddedToken(f"Tag{number}", **dict(zip(names, flags, strict=True)))])
    tokenizer.add_tokens([AddedToken("  ", normalized=False), AddedToken("\t\t"), "the"])
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = template(tokenizer, "<s> $A </s> <s>")
    check_against_tokenizers(tmp_path, tokenizer, count=2000)


@pytest.mark.parametrize("kind", [norm.NFC, norm.NFD, norm.NFKC, norm.NFKD, norm.Lowercase])
def test_unicode_normalizers(tmp_path, kind):
    # Decomposed, the characters that change test composition too.
    changing = [c for c in map(chr, range(0x1FC00)) if unicodedata.decomposition(c)]
    texts = [" ".join(changing), unicodedata.normalize("NFD", " ".join(changing))]
    check_against_tokenizers(tmp_path, byte_level(normalizer=kind()), texts)


def test_every_character(tmp_path):
    tokenizer = byte_level(pre.Digits(), isolate(TEKKEN), normalizer=norm.NFKC())
    check_against_tokenizers(tmp_path, tokenizer, [*every_character(), ""], count=1, offsets=False)


@pytest.mark.parametrize(
    ("normalizer", "offsets"),
    [
        (norm.Strip(left=True, right=False), True),
        (norm.Strip(left=False, right=True), True),
        (norm.Sequence([norm.Replace("e", ""), norm.Strip(), norm.Prepend("> ")]), True),
        # Their replacement comes from the last character of the match; ours, from all of it.
        (norm.Replace(Regex(r"\s{2,}"), " "), False),
    ],
)
def test_other_normalizers(tmp_path, normalizer, offsets):
    check_against_tokenizers(tmp_path, byte_level(normalizer=normalizer), offsets=offsets)


@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize(
    "behavior", ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"]
)
def test_split_behaviors(tmp_path, behavior, invert):
    steps = [pre.Split(pattern, behavior, invert) for pattern in (Regex(r"[^\s\d]|\d+"), ".")]
    for step in steps:
        check_against_tokenizers(tmp_path, byte_level(step), count=150)


@pytest.mark.parametrize(
    "pattern",
    [
        r"\w+|\W",
        r"[^\w\s]+|\S",
        r"\p{Han}+|[\u3040-\u30ff\x{1F300}-\x{1FAFF}]+",
        r"^.|.$",
        r"\d*",
        r"(?=(\d{3})+(?!\d))",
    ],
)
def test_patterns_mean_what_they_do_to_oniguruma(tmp_path, pattern):
    check_against_tokenizers(tmp_path, byte_level(isolate(pattern)))


@pytest.mark.parametrize("individual", [False, True])
def test_digits_and_a_prefix_space(tmp_path, individual):
    tokenizer = byte_level(pre.Digits(individual), use_regex=True, prefix=True)
    check_against_tokenizers(tmp_path, tokenizer)


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("scheme", ["always", "first", "never"])
def test_metaspace(tmp_path, scheme, split):
    tokenizer = sentencepiece()
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre.Metaspace(prepend_scheme=scheme, split=split)
    tokenizer.decoder = decoders.Metaspace(prepend_scheme=scheme, split=split)
    check_against_tokenizers(tmp_path, tokenizer)


@pytest.mark.parametrize("fuse", [False, True])
def test_unknown_characters_and_no_decoder(tmp_path, fuse):
    tokenizer = sentencepiece(byte_fallback=False, fuse_unk=fuse)
    tokenizer.decoder = None
    check_against_tokenizers(tmp_path, tokenizer)


def test_very_long_runs(tmp_path):
    texts = [run * 30_000 + "x" for run in (" ", "\n", "A", "the", "7", "\u0301\u0316")]
    tokenizer = byte_level(isolate(r"(?:the|7)+"), isolate(TEKKEN), normalizer=norm.NFC())
    check_against_tokenizers(tmp_path, tokenizer, texts)
