// Samples many completions at once from a live model. docs/rollouts.md explains how.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>

#include "model/model.hpp"
#include "rollout/decoder.hpp"
#include "rollout/sampling.hpp"
#include "rollout/schedule.hpp"
#include "tensor/picture_loader.hpp"
#include "text/tokenizer.hpp"

namespace ftune {

// Results repeat to the bit. They never depend on earlier calls or on what the memory held, and
// are the same for every size of memory that holds `Footprint::ample_pages`. With less, fewer
// sequences run together, which can change rounding: so they then depend on the size too.
class Rollout {
 public:
  // `meta_model` is the model on the meta device. `memory` is bytes on each of the model's
  // partitions, which others may overwrite between calls. The weights may change between calls too,
  // in place. Only text and stop strings need `tokenizer`.
  Rollout(const Model& model, const Model& meta_model, const RolloutShape& shape,
          at::TensorList memory, const Tokenizer* tokenizer);

  // Starts to decode their pictures, as `generate` does with its own.
  void prefetch(std::span<const Request> requests, Needed when) const;

  // Gives nothing if `abandon`, which is asked every few tokens, says so. Throws Error if the
  // model's logits aren't finite, unless the sampling survives that. A partner needs a shape for
  // one.
  std::optional<Completions> generate(std::span<const Request> requests, const Sampling& sampling,
                                      const std::function<bool()>& abandon = {},
                                      const Listener& listener = {}, const Partner& partner = {});

 private:
  void check(std::span<const Request> requests, const Sampling& sampling) const;

  const vision::Tower* tower_;  // May be null.
  std::int64_t vocabulary_;
  RolloutShape shape_;
  const Tokenizer* tokenizer_;
  Decoder decoder_;
};

}  // namespace ftune
