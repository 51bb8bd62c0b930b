// How a run is asked for, and how it ends.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

namespace ftune {

using Overrides = std::span<const std::string>;

// How a command ended, when it didn't throw.
struct Ending {
  std::optional<int> signal;  // It stopped for this one, after saving.
  bool check_missed = false;
};

// What to do when `output_dir` holds an earlier run.
enum class EarlierRun : std::uint8_t { refuse, resume, overwrite };

struct RunOptions {
  EarlierRun earlier = EarlierRun::refuse;
  bool allow_changed_data = false;
  bool trust_code = false;  // Run the programs that a checkpoint from elsewhere names.
  bool profile = false;     // Log where a step's time goes.
};

}  // namespace ftune
