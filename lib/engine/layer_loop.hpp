// The one loop over a model's blocks, for training, validation and generation.
#pragma once

#include <cstdint>
#include <vector>

#include "model/model.hpp"
#include "ops/loss.hpp"
#include "tensor/batch.hpp"

namespace ftune {

// The log-probabilities of the batch's targets: fp32 [targets].
Tensor score(const Model& model, const Batch& batch, std::int64_t loss_chunk);

// The same, and then the backward pass from `slopes`, which adds to the parameters' gradients.
Tensor accumulate(const Model& model, const Batch& batch, std::int64_t loss_chunk,
                  const ops::Slopes& slopes);

// The logits after every token: fp32 [tokens, vocabulary]. For short probes.
Tensor all_logits(const Model& model, const Batch& batch);

// The logits after the last token: fp32 [vocabulary]. The batch continues `caches`, which start
// empty, and is added to them.
Tensor next_logits(const Model& model, const Batch& batch, std::vector<Cache>& caches);

}  // namespace ftune
