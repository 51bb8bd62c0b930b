// The input is a chat template. It renders one conversation, and the replies are looked for.
#include <cstdlib>

#include "tests/fuzz/fuzz.hpp"
#include "text/chat_template.hpp"

namespace ftune {

void fuzz(std::string_view input) {
  static const Conversation conversation{.messages = Json::parse(R"([
      {"role": "user", "content": "Go up é"},
      {"role": "assistant", "content": "",
       "tool_calls": [{"function": {"name": "fly", "arguments": {"z": 1.5, "a": [null]}}}]},
      {"role": "tool", "content": "ok"},
      {"role": "assistant", "content": "<think>a</think>Done."}])"),
                                         .tools = Json::parse(R"([{"name": "fly"}])")};
  const ChatTemplate chat_template(std::string(input), "input",
                                   {.special_tokens = {{"eos_token", "</s>"}}});
  const RenderedChat rendered = chat_template.render_for_training(conversation);
  for (const Span turn : rendered.assistant_turns) {
    if (turn.begin > turn.end || turn.end > rendered.text.size()) std::abort();
  }
}

}  // namespace ftune
