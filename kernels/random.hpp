// The counter-based generator behind every random choice, the same on the host and on a GPU.
// A value depends on its key and its counter alone, never on what was generated before it.
#pragma once

#include <cstdint>

namespace ftune::kernels {

// SplitMix64's output function: a bijection in which every input bit reaches every output bit.
constexpr std::uint64_t scramble(std::uint64_t bits) {
  bits = (bits ^ (bits >> 30U)) * 0xbf58476d1ce4e5b9U;
  bits = (bits ^ (bits >> 27U)) * 0x94d049bb133111ebU;
  return bits ^ (bits >> 31U);
}

// 64 random bits. They also serve as the key of a stream of their own.
constexpr std::uint64_t random_bits(std::uint64_t key, std::uint64_t counter) {
  return scramble(key ^ scramble((counter + 1) * 0x9e3779b97f4a7c15U));
}

// Uniform in [0, 1), in steps of 2^-24.
constexpr float random_unit(std::uint64_t key, std::uint64_t counter) {
  return static_cast<float>(random_bits(key, counter) >> 40U) * 0x1p-24F;
}

}  // namespace ftune::kernels
