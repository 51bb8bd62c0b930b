#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "data/dataset.hpp"
#include "data/replies.hpp"
#include "objectives/dpo/pair_loss.hpp"
#include "objectives/objective.hpp"
#include "tensor/picture_loader.hpp"

namespace ftune {

// Some of a data set's pairs, and their passes. A pair stays in one micro-batch, where its prompt
// is computed once. Ranks share the passes out, and each ends with the scores of all.
class Pairs {
 public:
  // `indices` are of examples, two for each pair. The engine must outlive it.
  Pairs(const Dataset& dataset, std::span<const std::int64_t> indices, bool reads_whole,
        const Engine& engine);

  // The sums are those of the latest pass.
  const std::vector<ScoredPair>& scored() const { return scored_; }
  std::int64_t tokens() const;
  std::int64_t targets() const;

  // Starts to decode this rank's pictures, if the model sees any.
  void prefetch(Needed when) const;

  // A forward pass. Returns the sum for each example.
  std::vector<double> score();
  void set_reference(std::span<const double> by_example);
  // One forward and one backward pass.
  void accumulate(const PairLoss& loss, const Tensor& loss_scale);

  std::vector<Fault> find_faults(const Tensor& loss_scale) const;

 private:
  using Numbers = std::vector<std::int64_t>;  // Places in `pairs_`.
  struct Pair {
    Example chosen;
    Example rejected;
    PairShape shape;
    std::vector<std::uint8_t> is_scored;  // In `chosen`: its targets, or all its text.
  };

  Numbers own_share() const;
  std::vector<Numbers> micro_batches() const;
  Batch batch(const Numbers& numbers) const;
  void take_scores(const Numbers& numbers, const Tensor& log_probabilities);
  std::vector<float> gradients(const Numbers& numbers, const PairLoss& loss) const;
  void pool(const std::vector<Numbers>& own);

  const Engine* engine_;
  std::vector<Pair> pairs_;
  std::vector<ScoredPair> scored_;
};

}  // namespace ftune
