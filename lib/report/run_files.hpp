#pragma once

#include <utility>

#include "support/files.hpp"

namespace ftune {

// The names in a run's folder. docs/runs.md describes them.
class RunFiles {
 public:
  explicit RunFiles(Path path) : path_(std::move(path)) {}

  const Path& path() const { return path_; }
  Path recipe() const { return path_ / "recipe.yaml"; }
  Path metrics() const { return path_ / "metrics.jsonl"; }
  Path completions() const { return path_ / "completions.jsonl"; }
  Path replies() const { return path_ / "val_replies.jsonl"; }
  Path summary() const { return path_ / "summary.json"; }
  Path report() const { return path_ / "report.html"; }
  Path tensorboard() const { return path_ / "tensorboard"; }
  Path wandb_id() const { return path_ / "wandb" / "id"; }
  Path final() const { return path_ / "final"; }
  Path best() const { return path_ / "best"; }
  Path checkpoints() const { return path_ / "checkpoints"; }
  Path checks() const { return path_ / "verify.json"; }

  // Whether one of the files above, but for the recipe, holds something that no run writes there.
  bool is_foreign(const Path& file) const;

  // The folder's own name, however the path was spelled.
  std::string name() const {
    return std::filesystem::weakly_canonical(std::filesystem::absolute(path_) / "x")
        .parent_path()
        .filename();
  }

 private:
  Path path_;
};

// Whether writing a report to `file` would lose something else.
bool is_other_than_report(const Path& file);

}  // namespace ftune
