// The input is a chat template. It renders one conversation, and its last reply is looked for.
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
  const auto [text, turn, prompt] = parsed.render_last_reply(conversation);
  require(text == parsed.render(conversation, false), "training sees the same text");
  require(turn.begin <= turn.end && turn.end <= text.size(), "the turn lies in the text");
}

}  // namespace ftune::fuzz
