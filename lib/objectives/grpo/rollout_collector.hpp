#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "objectives/grpo/round.hpp"
#include "objectives/objective.hpp"
#include "objectives/play.hpp"
#include "rollout/rollout.hpp"
#include "setup/setup.hpp"

namespace ftune {

// Samples completions from the live model, and has them rewarded. All ranks sample some, and rank 0
// rewards them all, so a reward sees the same calls under any layout. Each rank runs its own
// episodes' tools. Its methods throw Abandoned when the step says so, and RewardError.
class RolloutCollector {
 public:
  // Both must outlive it.
  RolloutCollector(const Setup& setup, const Engine& engine);

  struct Found {
    Round round;
    std::string lines;  // For completions.jsonl, on rank 0.
  };
  Found collect(const Step& step);
  // See Objective::look_ahead.
  void look_ahead(std::int64_t step) const;

  // The mean reward of one completion of each validation prompt. The random numbers are the same
  // every time, so only the model makes a difference. Only rank 0 learns it.
  double validate(const Step& step);
  // What else the latest one measured of its episodes.
  const std::vector<NamedValue>& validation_metrics() const { return validation_metrics_; }

 private:
  struct Rewarded;
  // `count` completions of each of `indices`. The rewards are told of `updates` made so far.
  struct Order {
    const Dataset& prompts;
    std::span<const std::int64_t> indices;
    std::int64_t count;
    RandomKey key;
    std::int64_t updates;
  };
  Order order_of(std::int64_t step, std::span<const std::int64_t> indices) const;
  struct Share {
    std::vector<Request> requests;
    std::vector<std::int64_t> indices;  // The prompt of each completion.
  };
  Share own_share(const Order& order) const;
  // Those of all ranks, prompt by prompt.
  std::vector<Played> sample(const Order& order, const Step& step);
  // This rank's. `indices` has the prompt of each completion.
  std::vector<Played> play_episodes(const Order& order, std::span<const Request> groups,
                                    std::span<const std::int64_t> indices, const Step& step);
  Rewarded reward(const Order& order, std::span<const Played> sampled, const Step& step) const;
  Found judge(const Order& order, std::vector<Played> sampled, const Step& step) const;

  const Setup* setup_;
  const Engine* engine_;
  Tokenizer tokenizer_;
  Sampling sampling_;
  Rollout rollout_;
  std::vector<NamedValue> validation_metrics_;
};

}  // namespace ftune
