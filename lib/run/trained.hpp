#pragma once

#include <functional>
#include <optional>

#include "parallel/world.hpp"
#include "recipe/recipe.hpp"
#include "run/options.hpp"
#include "support/files.hpp"

namespace ftune {

// What `--ckpt` names: a run folder, one of its checkpoints or results, or any other model.
struct Trained {
  Path model;  // Of a run folder, the later of final/ and its newest whole checkpoint.
  std::optional<Path> checkpoint;    // A whole one.
  std::optional<Path> run;           // The run folder that it lies in.
  bool checkpoint_is_older = false;  // The run has lost the one with the model's weights.

  const Path& require_checkpoint() const;
  // The run's, with overrides. Without any, its data need not be there any more.
  Recipe recipe(Overrides overrides = {}) const;
};
// Only rank 0 goes through the files.
Trained find_trained(const Path& folder, const World& world = World());

// Throws InputError if a checkpoint's `recipe` names a program that this account has never run.
// Rewards that the overrides give are the user's own.
void require_trusted_programs(const Recipe& recipe, Overrides overrides);

// What `find` gives on rank 0.
std::optional<Path> path_from_leader(const World& world,
                                     const std::function<std::optional<Path>()>& find);

}  // namespace ftune
