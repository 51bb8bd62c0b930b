#include "report/history.hpp"

#include <algorithm>
#include <array>
#include <fstream>
#include <string_view>
#include <utility>

#include "report/excerpts.hpp"
#include "report/metrics.hpp"
#include "support/error.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

constexpr std::size_t kGroupsShown = 8;
constexpr std::size_t kShownOfAGroup = 8;

void add_line(History& history, const Json& line) {
  history.last_step = line.at("step").get<std::int64_t>();
  for (const auto& [name, value] : line.items()) {
    if (!value.is_number() || name == "step") continue;
    if (const std::string field = initial_field(name); !field.empty()) {
      std::vector<Point>& points = history.series[field];
      points.insert(points.begin(), {0, value.get<double>()});
    } else {
      history.series[name].push_back({history.last_step, value.get<double>()});
    }
  }
  if (line.value("skipped", false)) history.skipped.push_back(history.last_step);
  const auto tokens = line.value<std::int64_t>("tokens", 0);
  history.tokens += tokens;
  if (const Json speed = line.value("tokens_per_s", Json()); speed.is_number() && speed > 0)
    history.seconds += static_cast<double>(tokens) / speed.get<double>();
}

// Each message of an episode, with a reply's reasoning and calls as messages of their own.
Json turns_of(const Json& messages) {
  Json turns = Json::array();
  const auto add = [&](const std::string& label, const Json& text) {
    if (!text.is_null() && text != Json(""))
      turns.push_back({{"label", printable(label)}, {"text", shortened(text_of(text))}});
  };
  for (const Json& message : messages) {
    if (!message.is_object()) continue;
    add("reasoning", message.value("reasoning_content", message.value("thinking", Json())));
    add(message.contains("name") ? "result of " + text_of(message["name"]) : "reply",
        message.value("content", Json()));
    for (const Json& call : message.value("tool_calls", Json::array())) {
      if (!call.contains("function") || !call["function"].is_object()) continue;
      const Json& function = call["function"];
      add("call of " + text_of(function.value("name", Json())),
          function.value("arguments", Json()));
    }
  }
  return turns;
}

// Whole lines, found by any offset in them.
struct Lines {
  std::string_view text;

  std::size_t start(std::size_t offset) const {
    return offset == 0 ? 0 : text.rfind('\n', offset - 1) + 1;
  }
  std::size_t next(std::size_t offset) const { return text.find('\n', offset) + 1; }
  // Empty for a line that isn't a completion.
  Json parse(std::size_t offset) const {
    const std::size_t from = start(offset);
    Json line = Json::parse(text.substr(from, next(offset) - from), nullptr, false);
    const bool sound = std::ranges::all_of(std::array{"step", "source", "prompt", "completion"},
                                           [&](const char* key) { return line.contains(key); });
    return sound ? line : Json();
  }
};

bool in_one_group(const Json& first, const Json& other) {
  return !other.is_null() && other["step"] == first["step"] && other["source"] == first["source"];
}

// Of a step's groups with pictures, the first has thumbnails, in its first line.
std::size_t with_thumbnails(const Lines& lines, std::size_t offset) {
  const Json member = lines.parse(offset);
  if (member.is_null() || !lacks_thumbnails(member)) return offset;
  for (std::size_t at = lines.start(offset); at > 0;) {
    at = lines.start(at - 1);
    const Json line = lines.parse(at);
    if (line.is_null() || line["step"] != member["step"]) break;
    if (line.contains("pictures")) return at;
  }
  return offset;
}

Json group_at(const Lines& lines, std::size_t offset, const Json& member) {
  offset = lines.start(offset);
  while (offset > 0 && in_one_group(member, lines.parse(offset - 1)))
    offset = lines.start(offset - 1);
  Json completions = Json::array();
  for (; offset < lines.text.size() && completions.size() < kShownOfAGroup;
       offset = lines.next(offset)) {
    Json line = lines.parse(offset);
    if (!in_one_group(member, line)) break;
    completions.push_back({{"text", shortened(text_of(line["completion"]))},
                           {"reward", line["reward"]},
                           {"rewards", line["rewards"]},
                           {"finished", line["finished"]}});
    if (line["messages"].is_array()) completions.back()["turns"] = turns_of(line["messages"]);
  }
  Json group{{"step", member["step"]},
             {"source", printable(text_of(member["source"]))},
             {"prompt", shortened(prompt_text(member["prompt"]))},
             {"completions", std::move(completions)}};
  if (member.contains("pictures")) group["pictures"] = thumbnails_in(member);
  return group;
}

}  // namespace

std::string initial_field(std::string_view field) {
  if (!field.starts_with(kInitial)) return {};
  field.remove_prefix(kInitial.size());
  return field.starts_with("val_") ? std::string(field) : "";
}

History read_history(const Path& metrics) {
  std::ifstream file(metrics);
  if (!file) throw InputError("{}: can't read it: {}", metrics.string(), last_system_error());
  History history;
  std::int64_t number = 0;
  for (std::string line; std::getline(file, line).good();) {
    ++number;
    try {
      add_line(history, Json::parse(line));
    } catch (const Json::exception& error) {
      throw InputError("{}:{}: this is not a line of metrics: {}. Remove it", metrics.string(),
                       number, describe(error));
    }
  }
  return history;
}

Json sample_completions(const Path& completions) {
  Json groups = Json::array();
  if (!exists(completions)) return groups;
  const MappedFile file(completions);
  const Lines lines{file.bytes().substr(0, file.bytes().rfind('\n') + 1)};
  for (std::size_t i = 0; i < kGroupsShown && !lines.text.empty(); ++i) {
    const std::size_t offset =
        with_thumbnails(lines, (lines.text.size() - 1) * i / (kGroupsShown - 1));
    const Json member = lines.parse(offset);
    if (!member.is_null() && (groups.empty() || groups.back()["step"] != member["step"]))
      groups.push_back(group_at(lines, offset, member));
  }
  return groups;
}

}  // namespace ftune
