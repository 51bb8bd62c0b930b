#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "objectives/objective.hpp"
#include "rollout/rollout.hpp"

namespace ftune {

// Has the student write its own reply to each of some rows. Each rank samples a share, and ends
// with them all.
class ReplySampler {
 public:
  // Both must outlive it.
  ReplySampler(const Setup& setup, const Engine& engine);

  struct Samples {
    std::vector<Example> examples;  // Only the sampled tokens are targets.
    std::vector<NamedValue> metrics;
    std::string lines;  // For completions.jsonl, on rank 0.
  };
  // A row's last reply, if it has any, makes way for the sample. Throws Abandoned if `step` says
  // so.
  Samples sample(const Dataset& rows, std::span<const std::int64_t> indices, RandomKey key,
                 const Step& step);

 private:
  std::vector<Completion> complete(std::span<const Request> requests, const Step& step);
  std::string text_of(std::span<const TokenId> ids) const;

  const Engine* engine_;
  std::int64_t vocabulary_;
  std::optional<Tokenizer> tokenizer_;  // Rows of ids need none.
  Sampling sampling_;
  Rollout rollout_;
};

}  // namespace ftune
