#include "report/replies.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "report/completions.hpp"
#include "report/excerpts.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

using Replies = std::vector<Json>;

// A validation's lines are written together, and the last may be on its way.
std::map<std::int64_t, std::vector<std::string_view>> lines_by_step(std::string_view text) {
  std::map<std::int64_t, std::vector<std::string_view>> lines;
  for (std::size_t end = 0; (end = text.find('\n')) != std::string_view::npos;
       text.remove_prefix(end + 1)) {
    if (const auto step = step_of_line(text)) lines[*step].push_back(text.substr(0, end));
  }
  return lines;
}

Replies parse(const std::vector<std::string_view>& lines) {
  Replies replies;
  for (const std::string_view text : lines) {
    Json line = Json::parse(text, nullptr, /*allow_exceptions=*/false);
    if (std::ranges::all_of(std::array{"source", "prompt", "expected", "reply", "scores"},
                            [&](const char* key) { return line.contains(key); }))
      replies.push_back(std::move(line));
  }
  return replies;
}

// Some are spread evenly, and some are those that the first metric scores worst in the end. Of
// rows with pictures, only a sample has thumbnails, and the choice is among those.
std::set<std::size_t> choose_rows(const Replies& last) {
  constexpr std::size_t kOfEachKind = 5;
  std::set<std::size_t> chosen;
  std::multimap<double, std::size_t> by_score;
  std::vector<std::size_t> candidates;
  for (std::size_t i = 0; i < last.size(); ++i) {
    if (lacks_thumbnails(last[i])) continue;
    candidates.push_back(i);
    const Json& scores = last[i]["scores"];
    if (!scores.empty() && scores.front().is_number()) by_score.emplace(scores.front(), i);
  }
  for (const auto& [score, index] : by_score) {
    if (chosen.size() < kOfEachKind && score < by_score.rbegin()->first) chosen.insert(index);
  }
  for (std::size_t i = 0; i < kOfEachKind && !candidates.empty(); ++i)
    chosen.insert(candidates[candidates.size() * i / kOfEachKind]);
  return chosen;
}

// Null if this validation had other rows.
Json reply_to(const Json& row, const Replies& replies) {
  const auto found = std::ranges::find_if(replies, [&](const Json& reply) {
    return reply["source"] == row["source"] && reply["prompt"] == row["prompt"];
  });
  if (found == replies.end()) return {};
  return {{"text", shortened(text_of((*found)["reply"]))},
          {"scores", (*found)["scores"]},
          {"finished", found->value("finish_reason", Json()) != "length"}};
}

// A row for each expected label. Its last count is of the replies that are no label.
Json confusion_of(const Replies& replies) {
  const auto label_of = [](const Json& cell) { return std::string(trim(text_of(cell))); };
  std::map<std::string, std::size_t> places;
  for (const Json& reply : replies) {
    if (reply.contains("predicted")) places[label_of(reply["expected"])];
  }
  if (places.empty()) return {};
  std::vector<std::string> labels;
  for (auto& [label, place] : places) {
    place = labels.size();
    labels.push_back(printable(label));
  }
  std::vector counts(labels.size(), std::vector<std::int64_t>(labels.size() + 1));
  for (const Json& reply : replies) {
    if (!reply.contains("predicted")) continue;
    const Json& predicted = reply["predicted"];
    const auto found = predicted.is_null() ? places.end() : places.find(label_of(predicted));
    ++counts[places.at(label_of(reply["expected"]))]
            [found == places.end() ? labels.size() : found->second];
  }
  return {{"labels", labels}, {"counts", counts}};
}

}  // namespace

Json describe_replies(const Path& file, std::int64_t best_step) {
  if (!is_regular_file(file)) return {};
  const MappedFile text(file);
  const auto lines = lines_by_step(text.bytes());
  if (lines.empty()) return {};
  std::set steps{lines.begin()->first, lines.rbegin()->first};
  if (lines.contains(best_step)) steps.insert(best_step);

  std::vector<Replies> validations;
  Json confusion = Json::array();
  for (const std::int64_t step : steps)
    confusion.push_back(confusion_of(validations.emplace_back(parse(lines.at(step)))));
  Json rows = Json::array();
  for (const std::size_t index : choose_rows(validations.back())) {
    const Json& row = validations.back()[index];
    Json replies = Json::array();
    for (const Replies& validation : validations) replies.push_back(reply_to(row, validation));
    rows.push_back(
        {{"source", printable(text_of(row["source"]))},
         {"prompt", shortened(prompt_text(row["prompt"]))},
         {"expected", row["expected"].is_null() ? "" : shortened(text_of(row["expected"]))},
         {"replies", replies}});
    if (row.contains("pictures")) rows.back()["pictures"] = thumbnails_in(row);
  }
  return {{"steps", steps}, {"rows", rows}, {"confusion", confusion}};
}

}  // namespace ftune
