"""A small tokenizer and templates, made here."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from data.probed_model import Model, chat

# Like Llama 3's, it writes the BOS itself; like Qwen's, it has no generation tags, and writes a
# call's arguments with `tojson`.
TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}\n{% endif %}"
    "{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
    "<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{{ opening }}{% endif %}"
)
PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:\n{{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)


def tool_chat(arguments):
    call = {"type": "function", "function": {"name": "fly", "arguments": arguments}}
    return [
        *chat("Go up."),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "ok"},
        {"role": "assistant", "content": "Done."},
    ]


def make_model(folder, *, template=TEMPLATE, size=330, adds="<s> $A", marks=(), stops=()):
    """A small byte-level tokenizer that adds a BOS, and pads with its EOS."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size + len(marks) + len(stops),
        special_tokens=["<s>", "</s>", "<|turn|>", "<|end|>", *marks, *stops],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(["user assistant: yes no ### Assistant: hello there"], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(
        single=adds, special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "pad_token": "</s>",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return Model(folder, ["<|end|>", *stops])
