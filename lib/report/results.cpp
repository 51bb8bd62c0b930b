#include "report/results.hpp"

#include <algorithm>
#include <vector>

#include <fmt/format.h>

#include "recipe/scores.hpp"

namespace ftune {
namespace {

// The summaries of earlier releases don't list them, and then the first decides.
std::vector<Score> scores_in(const Json& summary) {
  const Json listed =
      summary.value("higher_is_better", Json{{"val_reward", true}, {"val_loss", false}});
  std::vector<Score> scores;
  for (const auto& item : listed.items()) scores.push_back({item.key(), item.value() == true});
  return scores;
}

Json value_at(const std::vector<Point>& points, const Json& step) {
  const auto found =
      std::ranges::find_if(points, [&](const Point& point) { return step == point.step; });
  return found == points.end() ? Json() : Json(found->value);
}

Json describe(const Score& score, const std::vector<Point>& points) {
  const Point* best = nullptr;
  for (const Point& point : points) {
    if (point.step > 0 && (best == nullptr || score.prefers(point.value, best->value)))
      best = &point;
  }
  const bool is_trained = best != nullptr;
  return {{"higher_is_better", score.higher_is_better},
          {"initial", value_at(points, 0)},
          {"best", is_trained ? Json(best->value) : Json()},
          {"best_step", is_trained ? Json(best->step) : Json()},
          {"last", is_trained ? Json(points.back().value) : Json()},
          {"last_step", is_trained ? Json(points.back().step) : Json()}};
}

}  // namespace

Json results_of(const History& history, const Json& summary) {
  Json scores = Json::object();
  for (const Score& score : scores_in(summary)) {
    if (const auto found = history.series.find(score.field); found != history.series.end())
      scores[score.field] = describe(score, found->second);
  }
  Json best_by = summary.value("best_by", Json());
  Json best_step = summary.value("best_step", Json());
  if (best_by.is_null() && !scores.empty()) {
    best_by = scores.begin().key();
    best_step = scores.front()["best_step"];
  }
  for (const auto& item : scores.items())
    item.value()["at_best_step"] = value_at(history.series.at(item.key()), best_step);
  return {{"best_by", best_by}, {"best_step", best_step}, {"scores", scores}};
}

std::string results_table(const Json& results) {
  const Json& scores = results["scores"];
  if (scores.empty()) return {};
  std::size_t width = 0;
  for (const auto& item : scores.items()) width = std::max(width, item.key().size());
  const auto line = [&](std::string_view name, std::string_view before, std::string_view best,
                        std::string_view last) {
    return fmt::format("{:{}} {:>10} {:>19} {:>19}\n", name, width, before, best, last);
  };
  const auto head = [](std::string_view name, const Json& step) {
    return step.is_null() ? std::string(name) : fmt::format("{} (step {})", name, step.dump());
  };
  std::string table = line("", "before", head("best", results["best_step"]),
                           head("last", scores.front()["last_step"]));
  for (const auto& item : scores.items()) {
    const auto cell = [&](const char* key) {
      const Json& value = item.value()[key];
      return value.is_null() ? "-" : fmt::format("{:.4f}", value.get<double>());
    };
    table += line(item.key(), cell("initial"), cell("at_best_step"), cell("last"));
  }
  return table;
}

}  // namespace ftune
