// Renders chat templates for test_chat_template.py: one JSON request a line in, one answer out.
//   {"source" or "folder", "messages", "tools", "special_tokens", "arguments", "now", "mode"}
// The mode is "plain", "prompt" or "training"; the answer is {"text", "turn", "prompt"} or
// {"error"}.
#include <iostream>
#include <optional>
#include <string>

#include "support/error.hpp"
#include "text/chat_template.hpp"

namespace ftune {
namespace {

Json answer(Json& request) {
  const TemplateContext context{request["special_tokens"], request["arguments"], request["now"]};
  const std::optional<ChatTemplate> chat =
      request.contains("folder") ? ChatTemplate::load(request["folder"].get<std::string>(), context)
                                 : ChatTemplate(request["source"], "test.jinja", context);
  if (!chat) return {{"text", nullptr}};
  const Conversation conversation{request["messages"], request["tools"]};
  if (request["mode"] != "training") {
    return {{"text", chat->render(conversation, request["mode"] == "prompt")}};
  }
  const auto [text, turn, prompt] = chat->render_last_reply(conversation);
  return {{"text", text},
          {"turn", {turn.begin, turn.end}},
          {"prompt", prompt ? Json(*prompt) : Json()}};
}

}  // namespace
}  // namespace ftune

int main() try {
  for (std::string line; std::getline(std::cin, line);) {
    ftune::Json request = ftune::Json::parse(line);
    try {
      std::cout << ftune::answer(request) << '\n';
    } catch (const ftune::InputError& error) {
      std::cout << ftune::Json{{"error", error.what()}} << '\n';
    }
  }
} catch (const std::exception& failure) {
  std::cerr << failure.what() << '\n';
  return 1;
}
