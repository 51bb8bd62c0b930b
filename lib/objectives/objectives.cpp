#include "objectives/distill/distill.hpp"
#include "objectives/dpo/dpo.hpp"
#include "objectives/grpo/grpo.hpp"
#include "objectives/kto/kto.hpp"
#include "objectives/objective.hpp"
#include "objectives/sft/sft.hpp"

namespace ftune {

std::unique_ptr<Objective> make_objective(const Setup& setup, const Engine& engine,
                                          const std::optional<Path>& saved) {
  if (setup.recipe.grpo) return std::make_unique<Grpo>(setup, engine, saved);
  if (setup.recipe.dpo) return std::make_unique<Dpo>(setup, engine, saved);
  if (setup.recipe.kto) return std::make_unique<Kto>(setup, engine, saved);
  if (setup.recipe.distill) return std::make_unique<Distill>(setup, engine);
  return std::make_unique<Sft>(setup.data, setup.schedule, setup.recipe.seed, setup.recipe.neftune);
}

}  // namespace ftune
