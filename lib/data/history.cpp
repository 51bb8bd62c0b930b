#include "data/history.hpp"

#include <algorithm>
#include <utility>
#include <vector>

#include "data/messages.hpp"
#include "data/pictures/marks.hpp"

namespace ftune {
namespace {

bool fits(const EncodedRow& row, std::int64_t max_length) {
  return std::ranges::all_of(
      row.examples, [&](const Example& example) { return std::ssize(example.ids) <= max_length; });
}

// Without the messages from `first` up to `end`.
Chat without(Chat chat, std::ptrdiff_t first, std::ptrdiff_t end) {
  Json& messages = chat.conversation.messages;
  messages.erase(messages.begin() + first, messages.begin() + end);
  const auto prompt = static_cast<std::ptrdiff_t>(chat.prompt_size);
  chat.prompt_size = prompt - (std::clamp(prompt, first, end) - first);
  return chat;
}

}  // namespace

EncodedRow encode_latest_exchanges(const ChatEncoder& encoder, Chat chat, std::int64_t max_length) {
  EncodedRow whole = encoder.encode(chat, max_length);
  if (fits(whole, max_length)) return whole;

  Json& messages = chat.conversation.messages;
  if (std::ranges::none_of(messages, is_reply)) return whole;
  while (!is_reply(messages.back())) messages.erase(messages.size() - 1);
  std::ptrdiff_t first = 0;
  while (messages[first]["role"] == "system") ++first;
  std::vector<std::ptrdiff_t> starts{first};
  for (std::ptrdiff_t i = first + 1; i < std::ssize(messages); ++i) {
    if (messages[i]["role"] == "user") starts.push_back(i);
  }

  const auto from = [&](std::ptrdiff_t start) {
    return encoder.encode(without(chat, first, start), max_length);
  };
  const std::ptrdiff_t start =
      *std::partition_point(starts.begin(), starts.end() - 1,
                            [&](std::ptrdiff_t each) { return !fits(from(each), max_length); });
  EncodedRow row = from(start);
  if (start > first) row.remarks.try_emplace(Remark::history_cut);
  if (!marked_pictures(Json(messages.begin() + first, messages.begin() + start)).empty())
    row.remarks.try_emplace(Remark::pictures_cut);
  return row;
}

}  // namespace ftune
