#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "data/prompt.hpp"
#include "objectives/play.hpp"
#include "setup/model_source.hpp"

namespace ftune {

// Samples from a model outside a run, in memory that it finds for each batch of prompts.
class Generator {
 public:
  // `tokenizer` must outlive it. The stop ids are the model's own.
  Generator(Model model, const ModelSource& source, const Tokenizer& tokenizer, Sampling sampling,
            std::int64_t seed);

  std::int64_t max_new_tokens() const { return sampling_.max_new_tokens; }

  // Each throws InputError for prompts that the model or the memory can't take.
  std::vector<Played> reply(std::span<const PromptRow> rows, const Listener& listener = {});
  // It gives the openings their keys.
  std::vector<Played> reply(const Agent& agent, std::vector<tools::Opening> openings,
                            const Episodes::Witness& witness = {});

 private:
  Request ask(std::vector<TokenId> prompt);
  RolloutShape shape_of(std::span<const Request> requests) const;
  std::vector<Tensor> memory_for(const RolloutShape& shape) const;

  Model model_;
  Model meta_model_;
  const Tokenizer* tokenizer_;
  Sampling sampling_;
  RandomKey key_;
  std::int64_t asked_ = 0;
};

}  // namespace ftune
