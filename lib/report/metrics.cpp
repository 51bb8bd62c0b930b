#include "report/metrics.hpp"

#include <utility>

#include "support/error.hpp"
#include "support/json.hpp"

namespace ftune {

std::string to_json_line(const StepMetrics& metrics) {
  Json line{{"step", metrics.step},
            {"loss", metrics.loss},
            {"grad_norm", metrics.grad_norm},
            {"lr", metrics.lr},
            {"tokens", metrics.tokens},
            {"target_tokens", metrics.target_tokens},
            {"tokens_per_s", metrics.tokens_per_s},
            {"peak_memory_bytes", metrics.peak_memory_bytes},
            {"skipped", metrics.skipped}};
  if (metrics.val_loss) line["val_loss"] = *metrics.val_loss;
  if (const auto& policy = metrics.policy) {
    line["reward"] = policy->reward;
    for (const auto& [name, value] : policy->by_name) line[name] = value;
    line["kl"] = policy->kl;
    line["completion_length"] = policy->completion_length;
    line["truncated_share"] = policy->truncated_share;
    line["flat_group_share"] = policy->flat_group_share;
    line["clipped_share"] = policy->clipped_share;
    line["logprob_gap"] = policy->logprob_gap;
  }
  if (metrics.val_reward) line["val_reward"] = *metrics.val_reward;
  return line.dump() + '\n';
}

MetricsFile::MetricsFile(Path path, std::string earlier)
    : path_(std::move(path)), text_(std::move(earlier)) {
  write_file(path_, text_);
  file_.open(path_, std::ios::app);
}

void MetricsFile::add(const StepMetrics& metrics) {
  const std::string line = to_json_line(metrics);
  text_ += line;
  if (!(file_ << line << std::flush)) {
    throw Error("{}: can't write it: {}", path_.string(), last_system_error());
  }
}

std::string MetricsFile::add_to_last(double val_reward) {
  const Json last = Json::parse(text_.substr(text_.rfind('\n', text_.size() - 2) + 1));
  text_.insert(text_.rfind('}'), R"(,"val_reward":)" + Json(val_reward).dump());
  *this = MetricsFile(path_, text_);
  return Json{{"step", last.at("step")}, {"val_reward", val_reward}}.dump() + '\n';
}

}  // namespace ftune
