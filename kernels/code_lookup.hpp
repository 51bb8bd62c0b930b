// Finds the code of a dynamic book with two reads, where its search tree takes eight.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <limits>

#include "kernels/code_book.hpp"

namespace ftune::kernels {

// The leading bits of a share name its cell, which is too narrow to hold more than two codes.
template <bool kSigned>
struct alignas(16) CodeLookup {
  static constexpr unsigned kShift = kSigned ? 17 : 16;
  static constexpr unsigned kFirst = 0x34000000U >> kShift;             // 2^-23
  static constexpr unsigned kCells = (0x40000000U >> kShift) - kFirst;  // Of each sign, up to 2.

  static constexpr CodeLookup of(const DynamicBook& book) {
    CodeLookup lookup{.values = book.values};
    for (unsigned code = 0; code < 255; ++code) {
      const float next = book.values[code + 1];
      lookup.ends[code] =
          next == 0 ? -std::numeric_limits<float>::denorm_min() : (book.values[code] + next) / 2;
    }
    lookup.ends[255] = std::numeric_limits<float>::infinity();
    const auto edge = [](unsigned cell) { return std::bit_cast<float>((kFirst + cell) << kShift); };
    for (unsigned cell = 0; cell < kCells; ++cell) {
      lookup.least_codes[cell] = book.nearest(edge(cell));
      if constexpr (kSigned)
        lookup.least_codes[kCells + cell] = book.nearest_of_same_sign(-edge(cell + 1));
    }
    return lookup;
  }

  // The book's `nearest_of_same_sign`.
  constexpr std::uint8_t code_of(float share) const {
    const auto bits = std::bit_cast<std::uint32_t>(share);
    const unsigned leading = (bits & 0x7fffffffU) >> kShift;
    const unsigned cell = std::min(leading > kFirst ? leading - kFirst : 0U, kCells - 1);
    const std::uint8_t least = least_codes[kSigned ? (bits >> 31U) * kCells + cell : cell];
    return static_cast<std::uint8_t>(least + (ends[least] < share ? 1 : 0));
  }

  std::array<float, 256> values;
  std::array<float, 256> ends;  // The largest share that has each code.
  std::array<std::uint8_t, (kSigned ? 2 : 1) * kCells> least_codes;
};

}  // namespace ftune::kernels
