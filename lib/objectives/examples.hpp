#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "data/dataset.hpp"
#include "engine/engine.hpp"
#include "support/random.hpp"
#include "tensor/picture_loader.hpp"

namespace ftune {

// Some of a data set's examples, and how they are shared out over ranks and micro-batches.
class Examples {
 public:
  using Numbers = std::vector<std::int64_t>;  // Places in `all()`.

  // `key` decides their dropout.
  Examples(const Dataset& dataset, std::span<const std::int64_t> indices,
           RandomKey key = RandomKey());
  explicit Examples(std::vector<Example> examples, RandomKey key = RandomKey());

  const std::vector<Example>& all() const { return examples_; }
  std::int64_t tokens() const;
  std::int64_t targets() const { return targets_; }

  // Has `training_batch` ask for NEFTune's noise, which `key` decides too.
  void add_noise(double alpha) { noise_alpha_ = alpha; }

  // Starts to decode this rank's pictures, if the model sees any.
  void prefetch(const Engine& engine, Needed when) const;
  // This rank's. Their pictures are needed now.
  std::vector<Numbers> micro_batches(const Engine& engine) const;

  Batch batch(const Numbers& numbers, const Engine& engine) const;
  // The same, lengthened where that lets a CUDA graph replay it.
  Batch training_batch(const Numbers& numbers, const Engine& engine) const;

 private:
  Numbers own_share(const Engine& engine) const;

  RandomKey key_;
  double noise_alpha_ = 0;
  std::vector<Example> examples_;
  std::vector<std::int64_t> lengths_;
  std::int64_t targets_ = 0;
};

// The rows that these examples come from, as in "train.jsonl:12". Neighbours of one row count once.
std::vector<std::string> sources_of(const Dataset& dataset, std::span<const std::int64_t> indices);

// All of a data set's indices, in runs that are short enough to hold. No pair is parted.
std::vector<Examples::Numbers> runs_of(const Dataset& dataset);

}  // namespace ftune
