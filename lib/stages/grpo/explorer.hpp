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

// Draws completions from the live model, and has them rewarded. All ranks draw some, and rank 0
// rewards them all, so a reward sees the same calls under any layout. Its methods throw Abandoned
// when the step says so, and RewardError.
class Explorer {
 public:
  // Both must outlive it.
  Explorer(const Setup& setup, const Engine& engine);

  struct Found {
    Round round;
    std::string lines;  // For completions.jsonl, on rank 0.
  };
  Found explore(const Step& step);

  // The mean reward of one completion of each validation prompt. The random numbers are the same
  // every time, so only the model makes a difference. Only rank 0 learns it.
  double validate(const Step& step);

 private:
  struct Rewarded;
  // `count` completions of each of `indices`. The rewards are told of `updates` made so far.
  struct Errand {
    const Dataset& prompts;
    std::span<const std::int64_t> indices;
    std::int64_t count;
    RandomKey key;
    std::int64_t updates;
  };
  // Those of all ranks, prompt by prompt.
  std::vector<Completion> draw(const Errand& errand, const Step& step);
  Rewarded reward(const Errand& errand, std::span<const Completion> drawn, const Step& step) const;
  Found judge(const Errand& errand, std::vector<Completion> drawn, const Step& step) const;

  const Setup* setup_;
  const Engine* engine_;
  Tokenizer tokenizer_;
  Sampling sampling_;
  Rollout rollout_;
};

}  // namespace ftune
