#pragma once

#include <cstdint>
#include <vector>

#include "weights/config.hpp"

namespace ftune::families {

struct Rope {
  Config settings;
  double theta;          // Unless the settings have their own.
  bool is_long = false;  // LongRoPE, as it is within the original context.
};

// The one of all layers, from either layout of config.json: `rope_theta` with `rope_scaling`, or
// `rope_parameters`.
Rope shared_rope(const Config& config);

// How many of a head's elements are rotated. Unless the family has `partial` RoPE, it must be all.
std::int64_t rotated_size(const Config& config, const Rope& rope, std::int64_t head_size,
                          bool partial);

struct RopeTable {
  std::vector<float> frequencies;  // rotated / 2 of them.
  double amplitude = 1;            // Multiplies what is rotated.
};
RopeTable rope_table_of(const Config& config, const Rope& rope, std::int64_t rotated);

}  // namespace ftune::families
