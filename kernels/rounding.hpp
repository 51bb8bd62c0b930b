// Two ways to hold fp32 numbers in bf16 and lose no small addition to them, the same on the host
// and on a GPU. A bf16 number is given as its bits.
#pragma once

#include <bit>
#include <cstdint>

#include "kernels/random.hpp"

namespace ftune::kernels {

constexpr float widen(std::uint16_t bf16) {
  return std::bit_cast<float>(std::uint32_t{bf16} << 16U);
}

// Stochastic rounding: to either neighbour, with the chances that keep the mean. It uses the low 16
// bits of `noise`. A number is finite afterwards if and only if it was before.
constexpr std::uint16_t round_stochastically(float number, std::uint64_t noise) {
  constexpr std::uint32_t kLargest = 0x7f7f0000;
  constexpr std::uint32_t kInfinity = 0x7f800000;
  constexpr std::uint16_t kNan = 0x7fc0;
  const auto bits = std::bit_cast<std::uint32_t>(number);
  const std::uint32_t magnitude = bits & 0x7fffffffU;
  if (magnitude > kInfinity) return kNan;
  const std::uint32_t push = magnitude < kLargest ? static_cast<std::uint16_t>(noise) : 0U;
  return static_cast<std::uint16_t>((bits + push) >> 16U);
}

// The noise for element `index` of a tensor. Four neighbours share one draw.
constexpr std::uint64_t rounding_noise(std::uint64_t key, std::uint64_t index) {
  return random_bits(key, index / 4) >> (16 * (index % 4));
}

// A split master is the nearest bf16 `value`, and as its remainder the signed count of fp32 steps
// from there. Only a tie that rounds towards zero needs a 17th bit, and it moves by one step.
constexpr std::int16_t remainder_of(float master, std::uint16_t value) {
  const auto steps = static_cast<std::int32_t>(std::bit_cast<std::uint32_t>(master) -
                                               (std::uint32_t{value} << 16U));
  return static_cast<std::int16_t>(steps > INT16_MAX ? INT16_MAX : steps);
}

constexpr float master_of(std::uint16_t value, std::int16_t remainder) {
  return std::bit_cast<float>((std::uint32_t{value} << 16U) +
                              static_cast<std::uint32_t>(std::int32_t{remainder}));
}

}  // namespace ftune::kernels
