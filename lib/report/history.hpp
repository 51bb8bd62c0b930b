// A run's past, read back from its files. They may be growing meanwhile.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "support/files.hpp"
#include "support/json.hpp"

namespace ftune {

struct Point {
  std::int64_t step = 0;
  double value = 0;
};

// "val_loss" for "initial_val_loss", and empty for a field that isn't from before step 1.
std::string initial_field(std::string_view field);

struct History {
  std::int64_t last_step = 0;
  std::map<std::string, std::vector<Point>> series;  // By field: the finite numbers, from step 0.
  std::vector<std::int64_t> skipped;
  std::int64_t tokens = 0;
  double seconds = 0;  // In steps, without validating and saving.
};

// Leaves out a last line that isn't whole. Throws InputError for any other that isn't metrics.
History read_history(const Path& metrics);

// One group of completions from each of a few steps, the first and the last among them, with long
// texts cut. It reads only those parts of the file, and gives nothing if there is none.
Json sample_completions(const Path& completions);

}  // namespace ftune
