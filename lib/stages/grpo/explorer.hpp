#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "rollout/rollout.hpp"
#include "stages/grpo/round.hpp"
#include "stages/objective.hpp"
#include "stages/setup.hpp"

namespace ftune {

RolloutShape rollout_shape(const Setup& setup);

// Draws completions from the live model, and has them rewarded. Its methods throw Abandoned when
// the step says so, and RewardError.
class Explorer {
 public:
  // Both must outlive it.
  Explorer(const Setup& setup, const Engine& engine);

  struct Found {
    Round round;
    std::string lines;  // For completions.jsonl.
  };
  Found explore(const Step& step);

  // The mean reward of one completion of each validation prompt. The random numbers are the same
  // every time, so only the model makes a difference.
  double validate(const Step& step);

 private:
  struct Rewarded;
  // `count` completions of each of `indices`. The rewards are told of `updates` made so far.
  struct Errand {
    const Dataset& prompts;
    std::span<const std::string> rows;
    std::span<const std::int64_t> indices;
    std::int64_t count;
    RandomKey key;
    std::int64_t updates;
  };
  Rewarded attempt(const Errand& errand, const Step& step);

  const Setup* setup_;
  Tokenizer tokenizer_;
  Sampling sampling_;
  Rollout rollout_;
};

}  // namespace ftune
