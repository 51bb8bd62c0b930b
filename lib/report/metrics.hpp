#pragma once

#include <cmath>
#include <cstdint>
#include <fstream>
#include <map>
#include <optional>
#include <string>

#include "support/files.hpp"

namespace ftune {

// What GRPO adds to a line. Whatever wasn't measured is NaN.
struct PolicyMetrics {
  double reward = 0;
  std::map<std::string, double> by_name;  // Each reward, unweighted, and what it measured besides.
  double kl = NAN;
  double completion_length = 0;
  double truncated_share = 0;
  double flat_group_share = 0;
  double clipped_share = 0;
  double logprob_gap = NAN;
};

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
  std::optional<PolicyMetrics> policy;
  std::optional<double> val_reward;
};

// Numbers read back exactly; one that isn't finite is null.
std::string to_json_line(const StepMetrics& metrics);

// Each line is flushed as it is added, so that the file can be followed.
class MetricsFile {
 public:
  // Replaces the file with the lines of `earlier`.
  MetricsFile(Path path, std::string earlier);

  void add(const StepMetrics& metrics);
  // Gives the last line the validation that it went without, and returns a line with only that.
  std::string add_to_last(double val_reward);
  const std::string& text() const { return text_; }

 private:
  Path path_;
  std::string text_;
  std::ofstream file_;
};

}  // namespace ftune
