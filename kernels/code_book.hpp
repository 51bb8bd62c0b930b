// bitsandbytes' code books, the same on the host and on a GPU. A number is stored as the code of
// the entry nearest to its share of the largest magnitude in its block.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>

namespace ftune::kernels {

template <unsigned kSize>
struct CodeBook {
  static constexpr CodeBook of(const std::array<float, kSize>& ascending) {
    CodeBook book{.values = ascending};
    for (unsigned node = 1; node < kSize; ++node) {
      const unsigned width = kSize / std::bit_floor(node);  // How many entries are below the node.
      const unsigned middle = node * width - kSize + width / 2;
      book.splits[node] = (ascending[middle - 1] + ascending[middle]) / 2;
    }
    return book;
  }

  // A tie goes to the lower entry.
  constexpr std::uint8_t nearest(float share) const {
    unsigned node = 1;
    for (unsigned width = kSize; width > 1; width /= 2) {
      node = 2 * node + (splits[node] < share ? 1 : 0);
    }
    return static_cast<std::uint8_t>(node - kSize);
  }

  // Likewise, but a negative number never becomes zero.
  constexpr std::uint8_t nearest_of_same_sign(float share) const {
    const std::uint8_t code = nearest(share);
    return share < 0 && values[code] == 0 ? code - 1 : code;
  }

  std::array<float, kSize> values;
  // The midpoints between entries, as a search tree in heap order. A level's nodes are neighbours,
  // so the searches of a warp fall into different banks of shared memory.
  std::array<float, kSize> splits;
};

// Unlike fmax, this keeps a NaN, so that a damaged weight can't hide in its block.
constexpr float larger(float left, float right) {
  return left < right || std::isnan(right) ? right : left;
}

// What turns the numbers of a block into shares. A block of zeros stays one.
constexpr float inverse_scale(float largest) { return 1 / std::max(largest, 1e-38F); }

// Quantiles of the normal distribution, with an exact zero.
inline constexpr auto kNf4 = CodeBook<16>::of(
    {-1.0F, -0.6961928009986877F, -0.5250730514526367F, -0.39491748809814453F,
     -0.28444138169288635F, -0.18477343022823334F, -0.09105003625154495F, 0.0F,
     0.07958029955625534F, 0.16093020141124725F, 0.24611230194568634F, 0.33791524171829224F,
     0.44070982933044434F, 0.5626170039176941F, 0.7229568362236023F, 1.0F});

// The "dynamic" books have 0, 1, and seven decades, each cut twice as finely as the one below it.
// The signed one has no −1.
using DynamicBook = CodeBook<256>;
inline constexpr int kDynamicBlock = 256;  // How many numbers share a scale.

constexpr DynamicBook dynamic_book(bool is_signed) {
  std::array<float, 256> values{0, 1};
  std::size_t count = 2;
  double top = 1e-6;
  for (int decade = 0; decade < 7; ++decade, top *= 10) {
    const int parts = (is_signed ? 1 : 2) << decade;
    for (int part = 0; part < parts; ++part) {
      const auto middle = static_cast<float>(top * (0.1 + 0.9 * (part + 0.5) / parts));
      values[count++] = middle;
      if (is_signed) values[count++] = -middle;
    }
  }
  std::sort(values.begin(), values.end());  // NOLINT(modernize-use-ranges): nvcc compiles this.
  return DynamicBook::of(values);
}

inline constexpr DynamicBook kSignedBook = dynamic_book(true);
inline constexpr DynamicBook kUnsignedBook = dynamic_book(false);

}  // namespace ftune::kernels
