#pragma once

#include <cstdint>
#include <string_view>

#include "kernels/random.hpp"

namespace ftune {

// Names a stream of random numbers: RandomKey(seed).with("shuffle").with(epoch). No stream has a
// state, so there is nothing to save in a checkpoint and no order of draws to keep.
class RandomKey {
 public:
  constexpr explicit RandomKey(std::uint64_t seed = 0) : key_(seed) {}

  constexpr RandomKey with(std::uint64_t number) const { return RandomKey(bits(number)); }
  constexpr RandomKey with(std::string_view name) const {
    RandomKey key = with(name.size());
    for (const char letter : name) key = key.with(static_cast<unsigned char>(letter));
    return key;
  }

  constexpr std::uint64_t value() const { return key_; }
  constexpr std::uint64_t bits(std::uint64_t counter) const {
    return kernels::random_bits(key_, counter);
  }
  // Uniform in [0, 1).
  constexpr float unit(std::uint64_t counter) const { return kernels::random_unit(key_, counter); }

 private:
  std::uint64_t key_;
};

}  // namespace ftune
