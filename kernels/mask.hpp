// Dropout's mask, the same on the host and on a GPU. It is made again wherever it is used, so it
// has to be cheap: a pack of 8 neighbouring elements takes 7 multiplications of 32 bits.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/matrix.hpp"

namespace ftune::kernels {

// Each element draws a whole number below this.
inline constexpr std::uint32_t kMaskLevels = 1U << 15U;

// A word for each pair of a pack's elements, with the first in its lower half. The top bit of a
// half says that its element is kept.
struct Verdicts {
  std::array<std::uint32_t, kPack / 2> words;

  constexpr bool keeps(unsigned element) const {
    return (words[element / 2] & (kMaskLevels << (element % 2 * 16))) != 0;
  }
};

// Without `row_keys`, nothing is dropped.
struct Mask {
  const std::int64_t* row_keys = nullptr;
  std::uint64_t key = 0;
  std::uint32_t dropped_levels = 0;

  // The rounds are Philox's on two words. They need no keys of their own, since they start from
  // random bits. The first ones mix in the pack's number, and each later one gives two draws.
  constexpr Verdicts of_pack(std::uint64_t row_key, std::uint32_t pack) const {
    constexpr std::uint64_t kMultiplier = 0xd256d193U;
    constexpr int kMixingRounds = 3;
    constexpr std::uint32_t kBothHalves = 0x10001U;
    std::uint32_t left = static_cast<std::uint32_t>(row_key ^ key) + pack;
    auto right = static_cast<std::uint32_t>((row_key ^ key) >> 32U);
    const auto advance = [&] {
      const std::uint64_t product = left * kMultiplier;
      left = static_cast<std::uint32_t>(product >> 32U) ^ right;
      right = static_cast<std::uint32_t>(product);
      return left;
    };
    for (int i = 0; i < kMixingRounds; ++i) advance();
    Verdicts verdicts{};
    // A draw that is too low borrows the top bit of its half.
    for (std::uint32_t& word : verdicts.words)
      word = (advance() | kMaskLevels * kBothHalves) - dropped_levels * kBothHalves;
    return verdicts;
  }
};

}  // namespace ftune::kernels
