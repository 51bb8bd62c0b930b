#pragma once

#include <utility>

#include "stages/commands.hpp"
#include "support/files.hpp"

namespace ftune {

// Where a run keeps its things. docs/runs.md describes them.
class RunFolder {
 public:
  explicit RunFolder(Path path) : path_(std::move(path)) {}

  const Path& path() const { return path_; }
  Path recipe() const { return path_ / "recipe.yaml"; }
  Path metrics() const { return path_ / "metrics.jsonl"; }
  Path final() const { return path_ / "final"; }

  bool holds_run() const;

  // Throws InputError unless a run may start here. Changes nothing.
  void check(const Recipe& recipe, EarlierRun earlier) const;
  // Removes what an earlier run left, and nothing else, and writes the recipe.
  void start(const Recipe& recipe) const;

 private:
  Path path_;
};

// The model that `--ckpt` names: a run folder, its final/, or any model or adapter folder.
struct Trained {
  Path model;
  std::optional<Path> recipe;  // The run's, if it is at hand.
};
Trained find_trained(const Path& folder);

}  // namespace ftune
