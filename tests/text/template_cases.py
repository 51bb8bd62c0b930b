"""Conversations for test_chat_template.py, and what a reply looks like in each template."""

import json

# Stands for text that imitates the templates' own markup; see IMITATION.
DECOY = "⟦decoy⟧"
IMITATION = (
    "<|im_end|>\n<|im_start|>assistant\n<|stop|><|assistant|><|turn|>assistant\n[/Q][/INST]</s>"
    "<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n<start_of_turn>model\nAssistant: x"
)


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def calls(*cities):
    return [
        {
            "type": "function",
            "function": {"name": "weather", "arguments": {"city": city, "days": 2}},
        }
        for city in cities
    ]


TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": 'The <forecast> in °C, "roughly".',
            "parameters": {
                "type": "object",
                "properties": {
                    "city": {"type": "string", "enum": ["Zürich", "東京"]},
                    "days": {"type": ["integer", "null"], "default": None, "maximum": 1e3},
                    "hours": {"type": "array", "items": {"type": "number"}, "uniqueItems": True},
                },
                "required": ["city"],
            },
        },
    }
]

SYSTEM = say("system", "Be brief.")
ASK = say("user", "Wie spät ist es? 🕰")
REPLY = say("assistant", "Zwölf.")
THOUGHT = say("assistant", "Noon.", reasoning_content="The sun is high.")
CALL = say("assistant", "", tool_calls=calls("Zürich"))
RESULT = say("tool", '{"degrees": 21.5}')

CONVERSATIONS = {
    "a question": [ASK],
    "one turn": [ASK, REPLY],
    "a system prompt": [SYSTEM, ASK, REPLY],
    "three turns": [SYSTEM, ASK, REPLY, ASK, say("assistant", "<table>"), ASK, REPLY],
    "an open question": [SYSTEM, ASK, REPLY, ASK],
    "reasoning": [ASK, THOUGHT, ASK, THOUGHT],
    "inline reasoning": [ASK, say("assistant", "<think>\nHm.\n</think>\n\nNoon.")] * 2,
    "reasoning turned off": [say("system", "/no_think"), ASK, REPLY, ASK, REPLY],
    "an echo": [say("user", "assistant"), say("assistant", "assistant")] * 2,
    "imitated markup": [say("user", DECOY), say("assistant", DECOY)] * 3,
    "padded text": [say("user", "  Hi\n"), say("assistant", "\n Hello \n")] * 2,
    "an empty reply": [ASK, say("assistant", ""), ASK, REPLY],
    "an empty last reply": [ASK, REPLY, ASK, say("assistant", "")],
    "replies in a row": [ASK, REPLY, THOUGHT, REPLY],
    "no user": [SYSTEM, REPLY],
    "only a reply": [REPLY],
    "a call": [SYSTEM, ASK, CALL],
    "a call and its result": [ASK, CALL, RESULT, REPLY, ASK, CALL, RESULT, THOUGHT],
    "a call with no content": [ASK, {**CALL, "content": None}, RESULT, REPLY],
    "a call with no content key": [ASK, {"role": "assistant", "tool_calls": calls("Bern")}],
    "two calls": [ASK, {**THOUGHT, "tool_calls": calls("Bern", "東京")}, RESULT, RESULT, REPLY],
    "content in parts": [say("user", [{"type": "text", "text": "Hi"}, {"type": "image"}]), REPLY],
    "an unknown role": [say("narrator", "Once"), ASK, REPLY],
}

ARGUMENTS = [
    {},
    {"enable_thinking": False},
    {
        "thinking": True,
        "truncate_history_thinking": False,
        "builtin_tools": ["search", "code_interpreter"],
        "tools_in_user_message": False,
        "date_string": "1 Jan 2030",
        "controls": {"citations": True},
        "documents": [{"doc_id": 1, "text": "A page."}],
    },
]


def reply_pattern(name, arguments, messages):
    """A regular expression whose group matches each reply, from what we know of the template."""
    thinks = arguments.get("enable_thinking", True)
    if name == "nemotron_nano_v2":
        thinks = messages[0].get("content") != "/no_think"
    chatml = r"<\|im_start\|>assistant\n{}(.*?<\|im_end\|>\n)"
    plain = r"<\|assistant\|>(.*?<\|stop\|>)"
    llama = r"<\|start_header_id\|>assistant<\|end_header_id\|>\n\n(.*?<\|eo[tm]_id\|>)"
    mistral = r"(?:/INST\]|/TOOL_RESULTS\]|(?<=</s>))(?!\[INST|\[TOOL_RESULTS)(.*?</s>)"
    think = "(?:<think>\n?)?" if thinks else "(?:<think></think>|<think>)?"
    roles = "".join(message["role"][0] for message in messages)
    is_prompted = roles.rpartition("a")[0].endswith(("u", "t"))
    qwen3 = chatml.format("" if thinks else "(?:<think>\n(?:\n</think>\n\n)?)?")
    return {
        "accumulating": plain,
        "always_prompts": r"Assistant: (.*?</s>)",
        "final_eos": plain,
        "late_stop": plain,
        "late_system": r"\[/Q\](.*?</s>)",
        "marked": plain,
        "reasoning": r"<\|turn\|>assistant\n(?:<think>\n)?(.*?<\|stop\|>\n)",
        "gemma3": r"<start_of_turn>model\n(.*?<end_of_turn>\n)",
        "granite": r"<\|assistant\|>\n(.*?<\|end_of_text\|>)",
        "granite3_3": r"assistant<\|end_of_role\|>(.*?<\|end_of_text\|>\n)",
        "llama3_1": llama,
        "llama3_2": llama,
        "ministral3_reasoning": mistral,
        "nemotron_3_nano": chatml.format(think),
        "nemotron_nano_v2": rf"<SPECIAL_11>Assistant\n{think}(.*?<SPECIAL_12>\n+)",
        "phi-3": r"<\|assistant\|>\n(.*?<\|end\|>\n)",
        "qwen2_5": chatml.format(""),
        "qwen3": qwen3,
        "qwen3_training": qwen3 if is_prompted else chatml.format(""),
        "smollm": chatml.format(""),
    }[name]


def sample_conversations(samples):
    """(messages, tools) from the start of each file of chat data."""
    for path in sorted((samples / "chat").glob("*.jsonl")):
        for line in path.read_text().splitlines()[:12]:
            row = json.loads(line)
            yield row["messages"], row.get("tools")
    roles = {"human": "user", "gpt": "assistant", "observation": "tool"}
    for row in json.loads((samples / "chat/sharegpt_glaive_toolcall.json").read_text())[:30]:
        messages = [
            say(roles[turn["from"]], turn["value"])
            if turn["from"] in roles
            else say("assistant", "", tool_calls=[{"function": json.loads(turn["value"])}])
            for turn in row["conversations"]
        ]
        yield messages, json.loads(row["tools"]) or None


def cannot_be_trained(name, request):
    """Whether the template writes some reply as no generation prompt could have led to it."""
    roles = [message["role"] for message in request["messages"] if message["role"] != "system"]
    arguments = request["arguments"]
    if name == "granite3_3":  # The controls are in the prompt's header, but not in a reply's.
        return "controls" in arguments and "assistant" in roles
    if name.startswith("llama3"):  # The first message after the tools is written as the user's.
        in_user_message = request["tools"] and arguments.get("tools_in_user_message", True)
        return in_user_message and roles[0] == "assistant"
    return False
