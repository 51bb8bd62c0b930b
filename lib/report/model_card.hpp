#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "recipe/recipe.hpp"
#include "report/history.hpp"
#include "report/summary.hpp"

namespace ftune {

inline constexpr std::string_view kModelCardFile = "README.md";

// How an adapter was added into its base.
struct Merge {
  std::string type;       // "bf16"
  std::string quantized;  // "4-bit" or "FP8", if the base was dequantized from that.
  // The largest, from the model with its adapter. None if the merged one was too large to run.
  std::optional<double> kl;
};

// README.md as the Hugging Face Hub reads it. `checks` is the text of verify.json, or "{}". What
// `summary` leaves empty goes unsaid. Users' text is only ever in code spans and blocks.
// `result` is the folder that the card is for, already written.
std::string model_card(const Path& result, const Recipe& recipe, const RunSummary& summary,
                       const History& history, std::string_view checks,
                       const std::optional<Merge>& merge = {});

// For a result whose run isn't at hand: only what it is, and how to use it.
std::string short_model_card(const Path& result, const RunSummary& summary,
                             const std::optional<Merge>& merge);

}  // namespace ftune
