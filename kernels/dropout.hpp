#pragma once

#include "kernels/mask.hpp"
#include "kernels/random.hpp"

namespace ftune::kernels {

// output = scale · input where that is kept, and 0 elsewhere; plus `keep` · output.
struct Dropout {
  Matrix input;
  Mask mask;
  float format_1_probability;  // Unless it is 0, each element is drawn as checkpoint format 1 did.
  float scale;
  float keep;
  Matrix output;
  bool packed;  // Whether both matrices can be moved in whole packs.

  constexpr Verdicts of_pack(std::int64_t row, std::uint32_t pack) const {
    if (format_1_probability == 0) return mask.of_pack(mask.row_keys[row], pack);
    const std::uint64_t key = random_bits(mask.key, mask.row_keys[row]);
    Verdicts verdicts{};
    for (unsigned i = 0; i < kPack; ++i) {
      if (random_unit(key, std::uint64_t{pack} * kPack + i) >= format_1_probability)
        verdicts.words[i / 2] |= kMaskLevels << (i % 2 * 16);
    }
    return verdicts;
  }
};
void dropout(const Dropout& job, Stream stream);

}  // namespace ftune::kernels
