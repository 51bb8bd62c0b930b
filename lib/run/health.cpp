#include "run/health.hpp"

#include <cmath>
#include <sstream>
#include <string>

namespace ftune {

Health::Health(const ObjectiveDeclaration& objective, std::string_view metrics)
    : objective_(&objective) {
  std::istringstream lines{std::string(metrics)};
  for (std::string line; std::getline(lines, line);) add(parse_metrics(line));
}

std::vector<Health::Spike> Health::add(const StepMetrics& metrics) {
  const MetricLimit& limit = objective_->limit;
  is_past_limit_ = limit.most && metrics.value_of(limit.metric.field) > *limit.most;
  has_score_ = has_score_ || std::isfinite(metrics.value_of(objective_->headline.field));
  if (metrics.skipped) return {};
  last_update_ = metrics.step;
  has_moved_ = has_moved_ || (metrics.lr > 0 && metrics.grad_norm > 0);
  if (metrics.value_of(objective_->idle_share) >= 1) return {};  // It has no gradient to judge by.

  std::vector<Spike> spikes;
  const auto watch = [&](SpikeDetector& detector, std::string_view what, double value) {
    if (const auto usual = detector.add(value)) spikes.push_back({what, value, *usual});
  };
  if (objective_->headline.field == "loss") watch(losses_, "loss", metrics.loss);
  watch(gradient_norms_, "gradient norm", metrics.grad_norm);
  last_update_spiked_ = !spikes.empty();
  if (spikes.empty()) sound_step_ = metrics.step - 1;

  constexpr std::int64_t kFewestToWarn = 8;
  if (watched_++ < kFewestToWarn) spikes.clear();
  return spikes;
}

}  // namespace ftune
