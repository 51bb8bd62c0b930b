#pragma once

#include <cstdint>
#include <fstream>
#include <string>
#include <string_view>
#include <vector>

#include "support/files.hpp"

namespace ftune {

struct NamedValue {
  std::string field;
  double value = 0;  // NaN if it wasn't measured.
};

// What step 1's line puts before the fields of the validation that came before it.
inline constexpr std::string_view kInitial = "initial_";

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
  std::vector<NamedValue> own;         // The objective's.
  std::vector<NamedValue> validation;  // The score comes first. Empty if none was due.
  std::vector<NamedValue> initial;     // In step 1, the same from before it.

  // Of the loss, or of one of the objective's own or validation fields. NaN for any other.
  double value_of(std::string_view field) const;
};

// Numbers read back exactly; one that isn't finite is null.
std::string to_json_line(const StepMetrics& metrics);
// The other way, but with any validation among the objective's own fields.
StepMetrics parse_metrics(std::string_view text);

// Each line is flushed as it is added, so that the file can be followed.
class MetricsFile {
 public:
  // Replaces the file with the lines of `earlier`.
  MetricsFile(Path path, std::string earlier);

  void add(const StepMetrics& metrics);
  // Gives the last line the validation that it went without, and returns a line with only that.
  std::string add_to_last(const std::vector<NamedValue>& validation);
  const std::string& text() const { return text_; }

 private:
  Path path_;
  std::string text_;
  std::ofstream file_;
};

}  // namespace ftune
