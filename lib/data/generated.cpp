#include "data/generated.hpp"

#include <algorithm>
#include <charconv>
#include <vector>

#include <fmt/format.h>

#include "data/json_text.hpp"

namespace ftune {
namespace {

constexpr std::string_view finish_key = "finish_reason";

std::string numbered(std::string_view name, int number) {
  return number == 1 ? std::string(name) : fmt::format("{}_{}", name, number);
}

// A table's header is tested with empty cells.
std::vector<int> numbers_in(const Json& row) {
  std::vector<int> numbers;
  for (const auto& [key, value] : row.get_ref<const Json::object_t&>()) {
    if (!key.starts_with(finish_key) || (value != "stop" && value != "length" && value != Json("")))
      continue;
    int number = 1;
    if (key.size() > finish_key.size())
      std::from_chars(key.data() + finish_key.size() + 1, key.data() + key.size(), number);
    const ReplyColumns columns(number);
    if (key == columns.finish_reason && row.contains(columns.reply)) numbers.push_back(number);
  }
  return numbers;
}

}  // namespace

ReplyColumns::ReplyColumns(int number)
    : reply(numbered("reply", number)),
      finish_reason(numbered(finish_key, number)),
      episode(reply + "_episode") {}

bool ReplyColumns::is_free_in(Json& row) const {
  return find_loosely(row, reply) == nullptr && find_loosely(row, finish_reason) == nullptr &&
         !row.contains(episode);
}

void ReplyColumns::write(Json& row, std::string_view text, bool finished) const {
  row[reply] = text;
  row[finish_reason] = finished ? "stop" : "length";
}

bool ReplyColumns::was_cut_off(const Json& row) const {
  return row.value(finish_reason, Json()) == "length";
}

// A program that sorts the keys leaves no telling, and puts the two the other way round.
bool ReplyColumns::come_after(const std::string& key, const Json& row) const {
  const auto place = [&](const std::string& name) {
    return std::distance(row.begin(), row.find(name));
  };
  return place(key) < place(reply) && place(reply) < place(finish_reason);
}

std::optional<ReplyColumns> find_reply_columns(const Json& row) {
  const std::vector<int> numbers = numbers_in(row);
  if (numbers.empty()) return std::nullopt;
  return ReplyColumns(std::ranges::max(numbers));
}

bool is_reply_column(const std::string& key, const Json& row) {
  return std::ranges::any_of(numbers_in(row), [&](int number) {
    const ReplyColumns columns(number);
    return key == columns.reply || key == columns.finish_reason || key == columns.episode;
  });
}

}  // namespace ftune
