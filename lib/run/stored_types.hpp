// An export doesn't round what the run didn't train.
#pragma once

#include <cstdint>
#include <vector>

#include "model/model.hpp"
#include "setup/model_source.hpp"
#include "weights/folder.hpp"

namespace ftune {

// Which weights stay in the type that they came in.
enum class Unrounded : std::uint8_t {
  all,        // That the adapter leaves alone.
  set_apart,  // Those that are in another type than most, as A_log is in fp32 among bf16.
};

// `weights` are those of `model`, which was loaded from `source` and not trained since. Any of them
// that loading or their own type has rounded are read from the source's files instead. A whole
// model's files may hold fp32 masters, so of those only the ones set apart are.
void keep_stored_types(std::vector<OutputTensor>& weights, const Model& model,
                       const ModelSource& source, Unrounded which);

}  // namespace ftune
