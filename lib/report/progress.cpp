#include "report/progress.hpp"

#include <algorithm>
#include <cmath>
#include <span>

#include "support/log.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

std::string shown(const Metric& metric, double value) {
  return fmt::format(fmt::runtime(metric.format), metric.format_scale * value);
}

// Each after two blanks, if it was measured.
std::string shown(const std::vector<Metric>& list, const StepMetrics& metrics) {
  std::string text;
  for (const Metric& metric : list) {
    const double value = metrics.value_of(metric.field);
    if (!metric.format.empty() && !std::isnan(value)) text += "  " + shown(metric, value);
  }
  return text;
}

std::string figures(const ObjectiveDeclaration& objective, const StepMetrics& metrics) {
  return fmt::format("{}  grad norm {:.3g}{}",
                     shown(objective.headline, metrics.value_of(objective.headline.field)),
                     metrics.grad_norm, shown(objective.metrics, metrics));
}

}  // namespace

std::string describe_validation(const ObjectiveDeclaration& objective,
                                const std::vector<NamedValue>& values) {
  std::string text = "  " + shown(objective.validation, values.front().value) +
                     shown(objective.validation_metrics, {.validation = values});
  for (const auto& [field, value] : std::span(values).subspan(1)) {
    if (std::ranges::count(objective.validation_metrics, field, &Metric::field) == 0)
      text += fmt::format("  val {} {:.4f}", field.substr(field.find('_') + 1), value);
  }
  return text;
}

Progress::~Progress() { log::status(""); }

std::string Progress::show(const StepMetrics& metrics) {
  // The first step also warms everything up, so the second one replaces it in the average.
  constexpr std::int64_t kStepsAveraged = 20;
  const double seconds = static_cast<double>(metrics.tokens) / metrics.tokens_per_s;
  const std::int64_t averaged = std::clamp<std::int64_t>(steps_seen_++, 1, kStepsAveraged);
  seconds_each_ += (seconds - seconds_each_) / static_cast<double>(averaged);

  std::string line =
      fmt::format("step {}/{}  {}  {} tokens/s  {}  {} left", metrics.step, total_steps_,
                  figures(objective_, metrics), human_count(std::llround(metrics.tokens_per_s)),
                  human_bytes(metrics.peak_memory_bytes),
                  human_duration(seconds_each_ * static_cast<double>(total_steps_ - metrics.step)));
  const bool validated = !metrics.validation.empty();
  if (validated) line += describe_validation(objective_, metrics.validation);

  const bool due = steps_seen_ == 1 || metrics.step % log_every_steps_ == 0;
  if (validated || metrics.step == total_steps_ || (due && !log::on_terminal())) {
    log::status("");
    log::info("{}", line);
  } else {
    log::status(line);
  }
  return line;
}

}  // namespace ftune
