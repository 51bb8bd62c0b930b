#include "data/numpy_shuffle.hpp"

#include <array>
#include <bit>
#include <numeric>
#include <utility>

namespace ftune {
namespace {

using Word = std::uint32_t;
using Wide = __uint128_t;

// Hashes each word under a key that changes with every call.
struct RollingHash {
  Word key;
  Word step;

  Word operator()(Word word) {
    word ^= key;
    key *= step;
    word *= key;
    return word ^ (word >> 16U);
  }
};

// NumPy's SeedSequence, which spreads a seed over 256 bits.
std::array<std::uint64_t, 4> spread(std::uint64_t seed) {
  std::array<Word, 4> pool{static_cast<Word>(seed), static_cast<Word>(seed >> 32U), 0, 0};
  RollingHash going_in{0x43b0d7e5, 0x931e8875};
  for (Word& word : pool) word = going_in(word);
  for (const Word& source : pool) {
    for (Word& target : pool) {
      if (&target == &source) continue;
      target = 0xca01f9ddU * target - 0x4973f715U * going_in(source);
      target ^= target >> 16U;
    }
  }
  RollingHash going_out{0x8b51f9dd, 0x58f38ded};
  std::array<std::uint64_t, 4> words{};
  for (std::size_t i = 0; i < 2 * words.size(); ++i)
    words[i / 2] |= std::uint64_t{going_out(pool[i % pool.size()])} << (32 * (i % 2));
  return words;
}

Wide join(std::uint64_t high, std::uint64_t low) { return (Wide{high} << 64U) | low; }

// PCG64 with the XSL RR output, handed out in halves.
class Pcg64 {
 public:
  explicit Pcg64(const std::array<std::uint64_t, 4>& seed)
      : increment_((join(seed[2], seed[3]) << 1U) | 1U),
        state_(increment_ + join(seed[0], seed[1])) {
    advance();
  }

  Word next() {
    if (std::exchange(has_half_, !has_half_)) return static_cast<Word>(output_ >> 32U);
    advance();
    output_ = std::rotr(static_cast<std::uint64_t>(state_ ^ (state_ >> 64U)),
                        static_cast<int>(state_ >> 122U));
    return static_cast<Word>(output_);
  }

 private:
  void advance() { state_ = state_ * join(0x2360ed051fc65da4, 0x4385df649fccf645) + increment_; }

  Wide increment_;
  Wide state_;
  std::uint64_t output_ = 0;
  bool has_half_ = false;
};

}  // namespace

std::vector<std::uint32_t> numpy_permutation(std::uint64_t seed, std::size_t count) {
  std::vector<Word> order(count);
  std::iota(order.begin(), order.end(), Word{0});
  Pcg64 generator(spread(seed));
  for (std::size_t left = count; left > 1; --left) {
    const std::size_t mask = std::bit_ceil(left) - 1;
    std::size_t drawn = left;
    while (drawn >= left) drawn = generator.next() & mask;
    std::swap(order[left - 1], order[drawn]);
  }
  return order;
}

}  // namespace ftune
