#pragma once

#include <cstdint>
#include <vector>

#include "weights/config.hpp"

namespace ftune::families {

// The head_size / 2 frequencies of the rotary positions, from either layout of config.json:
// `rope_theta` with `rope_scaling`, or `rope_parameters`.
std::vector<float> rope_frequencies(const Config& config, std::int64_t head_size);

}  // namespace ftune::families
