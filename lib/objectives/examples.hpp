#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "data/dataset.hpp"
#include "engine/engine.hpp"
#include "support/random.hpp"

namespace ftune {

// Some of a data set's examples, and how they are shared out over ranks and micro-batches.
class Examples {
 public:
  using Numbers = std::vector<std::int64_t>;  // Places in `all()`.

  // `key` decides their dropout.
  Examples(const Dataset& dataset, std::span<const std::int64_t> indices,
           RandomKey key = RandomKey());

  const std::vector<Example>& all() const { return examples_; }
  std::int64_t tokens() const;
  std::int64_t targets() const { return targets_; }

  // This rank's.
  std::vector<Numbers> micro_batches(const Engine& engine) const;

  Batch batch(const Numbers& numbers, const Engine& engine) const;
  // The same, lengthened where that lets a CUDA graph replay it.
  Batch training_batch(const Numbers& numbers, const Engine& engine) const;

 private:
  RandomKey key_;
  std::vector<Example> examples_;
  std::vector<std::int64_t> lengths_;
  std::int64_t targets_ = 0;
};

}  // namespace ftune
