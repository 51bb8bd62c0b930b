// The input is a chat template. It renders one conversation, and the replies are looked for.
#include "tests/fuzz/fuzz.hpp"
#include "text/chat_template.hpp"

namespace ftune::fuzz {

void chat_template(std::string_view input) {
  static const Conversation conversation{.messages = Json::parse(R"([
      {"role": "user", "content": "Go up é"},
      {"role": "assistant", "content": "",
       "tool_calls": [{"function": {"name": "fly", "arguments": {"z": 1.5, "a": [null]}}}]},
      {"role": "tool", "content": "ok"},
      {"role": "assistant", "content": "<think>a</think>Done."}])"),
                                         .tools = Json::parse(R"([{"name": "fly"}])")};
  const ChatTemplate parsed(std::string(input), "input",
                            {.special_tokens = {{"eos_token", "</s>"}}});
  const RenderedChat rendered = parsed.render_for_training(conversation);
  require(rendered.assistant_turns.size() == 2, "each reply has a turn");
  require(rendered.text == parsed.render(conversation, false), "training sees the same text");
  for (const Span turn : rendered.assistant_turns) {
    require(turn.begin <= turn.end && turn.end <= rendered.text.size(), "a turn lies in the text");
  }
}

}  // namespace ftune::fuzz
