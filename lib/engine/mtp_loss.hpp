// The loss of a model's MTP module; see model/blocks/mtp.hpp.
//
// At depth d, each target is predicted from the row d places before the one that the head predicts
// it from, if its sequence has such a row. It counts for loss_weight / depth of what it does there.
#pragma once

#include "engine/layer_loop.hpp"
#include "engine/passes.hpp"

namespace ftune::passes {

// Both of the module's passes, at every depth, between those of `loop`, while the head's unit is
// fetched. `last` is what the loop's forward pass gave. It adds to `last_gradient`, and returns the
// gradient of `loop.embedded()`.
Tensor accumulate_mtp(const Model& model, const Batch& batch, const LayerLoop& loop,
                      const Stream& last, const Tensor& last_gradient, const Training& training);

}  // namespace ftune::passes
