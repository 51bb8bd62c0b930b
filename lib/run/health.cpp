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

  // Near a loss of 0, one hard example multiplies a step's loss and gradient a hundredfold. So such
  // steps are no measure for others.
  constexpr double kNearZero = 0.2;
  constexpr double kSmallestSpike = 3 * kNearZero;
  const bool has_loss = objective_->headline.field == "loss";
  std::vector<Spike> spikes;
  if (const auto usual = has_loss ? losses_.add(metrics.loss) : std::nullopt;
      usual && metrics.loss > kSmallestSpike)
    spikes.push_back({"loss", metrics.loss, *usual});
  const bool is_near_zero = has_loss && metrics.loss < kNearZero;
  if (const auto usual = is_near_zero ? gradient_norms_.judge(metrics.grad_norm)
                                      : gradient_norms_.add(metrics.grad_norm))
    spikes.push_back({"gradient norm", metrics.grad_norm, *usual});
  last_update_spiked_ = !spikes.empty();
  if (spikes.empty()) sound_step_ = metrics.step - 1;

  constexpr std::int64_t kFewestToWarn = 8;
  if (watched_++ < kFewestToWarn) spikes.clear();
  return spikes;
}

}  // namespace ftune
