#pragma once

#include <cstdint>
#include <fstream>
#include <optional>
#include <string>

#include "support/files.hpp"

namespace ftune {

// One line of metrics.jsonl. docs/runs.md describes the fields.
struct StepMetrics {
  std::int64_t step = 0;
  double loss = 0;
  double grad_norm = 0;
  double lr = 0;
  std::int64_t tokens = 0;
  std::int64_t target_tokens = 0;
  double tokens_per_s = 0;
  std::int64_t peak_memory_bytes = 0;
  bool skipped = false;
  std::optional<double> val_loss;
};

// Numbers read back exactly; one that isn't finite is null.
std::string to_json_line(const StepMetrics& metrics);

// Each line is flushed as it is added, so that the file can be followed.
class MetricsFile {
 public:
  // Replaces the file with the lines of `earlier`.
  MetricsFile(Path path, std::string earlier);

  void add(const StepMetrics& metrics);
  const std::string& text() const { return text_; }

 private:
  Path path_;
  std::string text_;
  std::ofstream file_;
};

}  // namespace ftune
