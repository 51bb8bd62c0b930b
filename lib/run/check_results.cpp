// How the checks of run/checks.hpp are shown and recorded.
#include <algorithm>
#include <array>

#include <fmt/format.h>

#include "run/checks.hpp"
#include "support/json.hpp"

namespace ftune {
namespace {

const char* word_for(Check::Status status) {
  constexpr std::array kWords{"passed", "failed", "inconclusive", "not run"};
  return kWords.at(static_cast<std::size_t>(status));
}

}  // namespace

bool any_missed(const std::vector<Check>& checks) {
  return std::ranges::any_of(checks, [](const Check& check) {
    return check.status == Check::Status::failed || check.status == Check::Status::not_run;
  });
}

bool any_missed(const Path& file) {
  if (!is_regular_file(file)) return true;
  const Json checks = Json::parse(read_file(file), nullptr, /*allow_exceptions=*/false);
  return !checks.is_object() || std::ranges::any_of(checks, [](const Json& check) {
    const std::string result = check.value("result", "");
    return result != word_for(Check::Status::passed) &&
           result != word_for(Check::Status::inconclusive);
  });
}

std::string to_table(const std::vector<Check>& checks) {
  const auto figure = [](const std::optional<double>& number) {
    return number ? fmt::format("{:.3g}", *number) : "-";
  };
  std::string table =
      fmt::format("{:14}{:14}{:>10}{:>11}\n", "check", "result", "largest", "threshold");
  for (const Check& check : checks) {
    table += fmt::format("{:14}{:14}{:>10}{:>11}\n", check.name, word_for(check.status),
                         figure(check.value), figure(check.threshold));
    if (check.untrained_kl) {
      table += fmt::format("  untrained, the KL is {}; training moved the model by {}\n",
                           figure(check.untrained_kl), figure(check.training_kl));
    }
    if (!check.note.empty()) table += fmt::format("  {}\n", check.note);
  }
  return table;
}

std::string to_json(const std::vector<Check>& checks) {
  Json json = Json::object();
  for (const Check& check : checks) {
    Json& entry = json[check.name];
    entry["result"] = word_for(check.status);
    for (const auto& [key, number] : {std::pair("value", check.value),
                                      {"threshold", check.threshold},
                                      {"untrained_kl", check.untrained_kl},
                                      {"training_kl", check.training_kl}}) {
      if (number) entry[key] = *number;
    }
    if (!check.note.empty()) entry["note"] = check.note;
  }
  return json.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) + '\n';
}

}  // namespace ftune
