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
  return line.dump() + '\n';
}

MetricsFile::MetricsFile(Path path) : path_(std::move(path)), file_(path_) {}

void MetricsFile::add(const StepMetrics& metrics) {
  if (!(file_ << to_json_line(metrics) << std::flush)) {
    throw Error("{}: can't write it: {}", path_.string(), last_system_error());
  }
}

}  // namespace ftune
