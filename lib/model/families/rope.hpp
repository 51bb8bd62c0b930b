#pragma once

#include <cstdint>
#include <vector>

#include "weights/config.hpp"

namespace ftune::families {

struct Rope {
  Config settings;
  double theta;  // Unless the settings have their own.
};

// The one of all layers, from either layout of config.json: `rope_theta` with `rope_scaling`, or
// `rope_parameters`.
Rope shared_rope(const Config& config);

struct RopeTable {
  std::vector<float> frequencies;  // head_size / 2 of them.
  double amplitude = 1;            // Multiplies both queries and keys.
};
RopeTable rope_table_of(const Config& config, const Rope& rope, std::int64_t head_size);

}  // namespace ftune::families
