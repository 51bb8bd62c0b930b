// chat_probe MODEL: answers each JSON line of its input, with the folder's tokenizer and template.
//
//   {"reply": TEXT, "tools": [...], "after": TEXT}   reads the reply, which follows that prompt
//   {"results": [MESSAGE...]}                        gives the ids that are appended for them
#include <iostream>
#include <string>

#include "tools/tool_chat.hpp"

namespace ftune::tools {
namespace {

Json answer(const ToolChat& chat, const Json& request) {
  if (request.contains("results")) return chat.results(request["results"], {}).ids;
  const Reply reply =
      read_reply(request["reply"].get<std::string>(), chat.syntax(), request["tools"],
                 opened_thought(request["after"].get<std::string>()));
  Json calls = Json::array();
  for (const auto& [name, arguments, problem] : reply.calls)
    calls.push_back(problem.empty() ? Json{{"name", name}, {"arguments", arguments}}
                                    : Json(problem));
  return {{"reasoning", reply.reasoning}, {"content", reply.content}, {"calls", calls}};
}

void serve(const Path& folder) {
  const Tokenizer tokenizer = Tokenizer::load(folder);
  const ToolChat chat(ChatTemplate::load(folder, {tokenizer.special_tokens()}).value(), tokenizer);
  std::cout << Json(tokenizer.piece(chat.end_of_calls())) << '\n';
  for (std::string line; std::getline(std::cin, line);)
    std::cout << answer(chat, Json::parse(line)) << '\n';
}

}  // namespace
}  // namespace ftune::tools

int main(int /*count*/, char** words) try {
  ftune::tools::serve(words[1]);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
