#include "stages/health.hpp"

#include <cmath>
#include <sstream>
#include <string>

#include "support/json.hpp"

namespace ftune {
namespace {

// The fields that `Health` reads.
StepMetrics parse_metrics(const std::string& text) {
  const Json line = Json::parse(text);
  const auto number = [&](const char* key) {
    return line.at(key).is_number() ? line.at(key).get<double>() : NAN;
  };
  StepMetrics metrics{.step = line.at("step"),
                      .loss = number("loss"),
                      .grad_norm = number("grad_norm"),
                      .lr = number("lr"),
                      .skipped = line.at("skipped")};
  if (line.contains("reward"))
    metrics.policy = {.reward = number("reward"), .flat_group_share = number("flat_group_share")};
  return metrics;
}

}  // namespace

Health::Health(std::string_view metrics) {
  std::istringstream lines{std::string(metrics)};
  for (std::string line; std::getline(lines, line);) add(parse_metrics(line));
}

std::vector<Health::Spike> Health::add(const StepMetrics& metrics) {
  const auto& policy = metrics.policy;
  has_completions_ = policy.has_value();
  has_score_ = has_score_ || (policy && std::isfinite(policy->reward));
  if (metrics.skipped) return {};
  last_update_ = metrics.step;
  has_moved_ = has_moved_ || (metrics.lr > 0 && metrics.grad_norm > 0);
  if (policy && policy->flat_group_share >= 1) return {};  // It has no gradient to judge by.

  std::vector<Spike> spikes;
  const auto watch = [&](SpikeDetector& detector, std::string_view what, double value) {
    if (const auto usual = detector.add(value)) spikes.push_back({what, value, *usual});
  };
  if (!policy) watch(losses_, "loss", metrics.loss);  // A policy's loss is near zero.
  watch(gradient_norms_, "gradient norm", metrics.grad_norm);
  last_update_spiked_ = !spikes.empty();
  if (spikes.empty()) sound_step_ = metrics.step - 1;

  constexpr std::int64_t kFewestToWarn = 8;
  if (watched_++ < kFewestToWarn) spikes.clear();
  return spikes;
}

}  // namespace ftune
