#include "report/progress.hpp"

#include <algorithm>
#include <cmath>

#include "support/log.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

// On-policy, GRPO's loss is near zero however well the run goes, so it isn't shown.
std::string headline(const StepMetrics& metrics) {
  const auto& policy = metrics.policy;
  if (!policy) return fmt::format("loss {:.4f}  grad norm {:.3g}", metrics.loss, metrics.grad_norm);
  std::string text =
      fmt::format("reward {:.3f}  grad norm {:.3g}  length {:.0f}  flat {:.0f}%", policy->reward,
                  metrics.grad_norm, policy->completion_length, 100 * policy->flat_group_share);
  if (!std::isnan(policy->kl)) text += fmt::format("  KL {:.2g}", policy->kl);
  return text;
}

}  // namespace

Progress::~Progress() { log::status(""); }

std::string Progress::show(const StepMetrics& metrics) {
  // The first step also warms everything up, so the second one replaces it in the average.
  constexpr std::int64_t kStepsAveraged = 20;
  const double seconds = static_cast<double>(metrics.tokens) / metrics.tokens_per_s;
  const std::int64_t averaged = std::clamp<std::int64_t>(steps_seen_++, 1, kStepsAveraged);
  seconds_each_ += (seconds - seconds_each_) / static_cast<double>(averaged);

  std::string line = fmt::format(
      "step {}/{}  {}  {} tokens/s  {}  {} left", metrics.step, total_steps_, headline(metrics),
      human_count(std::llround(metrics.tokens_per_s)), human_bytes(metrics.peak_memory_bytes),
      human_duration(seconds_each_ * static_cast<double>(total_steps_ - metrics.step)));
  if (metrics.val_loss) line += fmt::format("  val loss {:.4f}", *metrics.val_loss);
  if (metrics.val_reward) line += fmt::format("  val reward {:.3f}", *metrics.val_reward);

  const bool due = steps_seen_ == 1 || metrics.step % log_every_steps_ == 0;
  if (metrics.val_loss || metrics.val_reward || metrics.step == total_steps_ ||
      (due && !log::on_terminal())) {
    log::status("");
    log::info("{}", line);
  } else {
    log::status(line);
  }
  return line;
}

}  // namespace ftune
