#pragma once

#include <cstdint>
#include <ctime>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "data/position.hpp"
#include "plan/plan.hpp"
#include "support/files.hpp"

namespace ftune {

// The files that make an exported model a checkpoint.
inline constexpr std::string_view kRecordFile = "run.json";
inline constexpr std::string_view kRecipeFile = "recipe.yaml";
inline constexpr std::string_view kMetricsFile = "metrics.jsonl";
inline constexpr std::string_view kOptimizerFile = "optimizer.safetensors";
inline constexpr std::string_view kProbeFile = "probe.safetensors";
inline constexpr std::string_view kReferenceFile = "reference.safetensors";
inline constexpr std::string_view kRolloutsFile = "rollouts.cbor";

// Named values, in the order in which a difference in one explains a difference in the next.
using Facts = std::vector<std::pair<std::string, std::string>>;

inline constexpr const char* kValidationFact = "validation examples";

struct BestStep {
  std::int64_t step = 0;
  std::string metric;  // "val_loss"
  double value = 0;
};

// All of a run's state that isn't a tensor.
struct RunRecord {
  std::int64_t step = 0;  // The last that is done.
  std::int64_t total_steps = 0;
  std::int64_t first_ranks = 1;  // That the run began on.
  std::int64_t consecutive_skips = 0;
  // Empty before step 1, and in format 1, where it follows from the step and the batch size.
  std::optional<DataPosition> position;
  std::optional<BestStep> best;  // So far.
  bool only_as_best = false;     // No save was due, so it doesn't count for keep_last.
  bool owes_validation = false;  // That of `step` was cut short.
  // The run began in format 1, and goes on with the dropout masks that it had then.
  bool format_1_dropout = false;
  std::time_t started = 0;  // The date that chat templates see.
  Chunking chunking;
  std::vector<std::int64_t> layers;  // On each device.
  Facts inputs;                      // Hashes, which a resume must find again.
  Facts environment;                 // What else decides the bytes that a step gives.
};

std::string record_text(const RunRecord& record);
// Of any version of the format.
RunRecord read_record(const Path& checkpoint);

}  // namespace ftune
