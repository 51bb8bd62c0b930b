#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "objectives/objective.hpp"
#include "objectives/play.hpp"
#include "report/metrics.hpp"
#include "rollout/rollout.hpp"
#include "setup/setup.hpp"
#include "support/json.hpp"

namespace ftune {

// Has the live model reply greedily to the setup's questions, with any tools, and scores the
// replies. All ranks reply to some, and rank 0 scores them all.
class TaskMetrics {
 public:
  // Both must outlive it.
  TaskMetrics(const Setup& setup, const Engine& engine);

  // On rank 0.
  struct Result {
    std::vector<NamedValue> means;
    std::vector<Json> replies;  // docs/evaluation.md describes them.
  };
  // Throws Abandoned when the step says so, and RewardError.
  Result measure(const Step& step);

 private:
  std::vector<Played> reply(std::int64_t first, std::int64_t end, const Step& step);
  void score(std::span<const Played> completions, const Step& step,
             std::vector<Json>& replies) const;
  Json expected(const Json& row) const;
  void find_labels();
  Json predicted_label(const Json& reply) const;

  const Setup* setup_;
  const Engine* engine_;
  const Dataset* questions_;
  Tokenizer tokenizer_;
  Sampling sampling_;
  Rollout rollout_;
  const RewardRecipe* judge_ = nullptr;  // The first metric that compares a reply with a column.
  std::vector<std::string> labels_;      // That column's values, if they are a classifier's.
};

}  // namespace ftune
