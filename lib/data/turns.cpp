#include "data/turns.hpp"

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>

#include "data/masks.hpp"
#include "data/messages.hpp"
#include "support/error.hpp"

namespace ftune {
namespace {

// Adds the text, the masks and the calls of `more` to `reply`, with `gap` between texts.
void extend(Json& reply, const Json& more, std::string_view gap) {
  for (const char* key : {"content", "reasoning_content"}) {
    const std::string added = more.value(key, "");
    if (added.empty()) continue;
    std::string text = reply.value(key, "");
    if (!text.empty()) text += gap;
    for (const auto [begin, end] : masked_bytes(more, key)) {
      mask(reply, key, {text.size() + begin, text.size() + end});
    }
    reply[key] = text + added;
  }
  for (const Json& call : more.value("tool_calls", Json())) reply["tool_calls"].push_back(call);
}

void join_call(Json& reply, const Json& caller) {
  if (is_trained_on(reply) != is_trained_on(caller)) {
    if (is_trained_on(reply) || reply.contains("tool_calls")) {
      throw InputError(
          "a call is one turn with the reply before it, but only one of the two is masked. Mask "
          "both or neither");
    }
    for (const char* key : {"content", "reasoning_content"}) {
      mask(reply, key, {0, reply.value(key, "").size()});
    }
    reply.erase("weight");
  }
  extend(reply, caller, "\n\n");
}

// A table may keep the whole conversation as its completion, as preference sets do.
bool repeats_prompt(const Json& completion, const Json& prompt) {
  return completion.size() > prompt.size() &&
         std::equal(prompt.begin(), prompt.end(), completion.begin());
}

}  // namespace

void join_calls(Json& messages) {
  Json joined = Json::array();
  for (Json& message : messages) {
    if (message.contains("tool_calls") && !joined.empty() && is_reply(joined.back())) {
      join_call(joined.back(), message);
    } else {
      joined.push_back(std::move(message));
    }
  }
  messages = std::move(joined);
}

bool is_begun_reply(const Json& message) {
  return is_reply(message) && !message.contains("tool_calls");
}

std::size_t append_completion(Json& prompt, Json completion) {
  std::size_t whole = prompt.size();
  std::size_t next = repeats_prompt(completion, prompt) ? prompt.size() : 0;
  if (next == 0 && is_begun_reply(prompt.back()) && is_reply(completion.front())) {
    Json& begun = prompt[--whole];
    const Json& rest = completion[next++];
    if (rest.contains("reasoning_content") && !content_of(begun).empty()) {
      throw InputError(
          "the completion has reasoning, but the prompt has begun the answer that comes after it. "
          "Remove one of the two");
    }
    if (rest.contains("reasoning_content")) {
      mask(begun, "reasoning_content", {0, begun.value("reasoning_content", "").size()});
    } else if (!content_of(begun).empty() || begun.contains("reasoning_content")) {
      set_begun_size(begun, content_of(begun).size());
    }
    begun["weight"] = is_trained_on(rest) ? 1 : 0;
    extend(begun, rest, "");
  }
  for (; next < completion.size(); ++next) prompt.push_back(std::move(completion[next]));
  return whole;
}

}  // namespace ftune
