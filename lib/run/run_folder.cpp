#include "run/run_folder.hpp"

#include <algorithm>
#include <vector>

#include <unistd.h>

#include "checkpoint/manifest.hpp"
#include "recipe/load.hpp"
#include "recipe/objectives/declaration.hpp"
#include "support/error.hpp"
#include "support/host.hpp"
#include "support/litter.hpp"

namespace ftune {
namespace {

namespace fs = std::filesystem;

bool lies_within(const Path& path, const Path& place) {
  const Path inner = fs::weakly_canonical(absolute(path));
  const Path outer = fs::weakly_canonical(absolute(place));
  return std::ranges::mismatch(outer, inner).in1 == outer.end();
}

bool has_anything(const Path& path) {
  return exists(path) && !(is_directory(path) && is_empty(path));
}

bool states(const Path& file, const Recipe& run) {
  try {
    return read_recorded_recipe(file) == run;
  } catch (const InputError&) {
    return false;
  }
}

[[noreturn]] void refuse_in_the_way(const Path& path) {
  throw InputError(
      "output_dir: the run would replace {}, which ftune didn't write. Move it, or choose another "
      "folder",
      path.string());
}

}  // namespace

bool RunFolder::holds_run() const {
  return exists(metrics()) || has_anything(final()) || !store().list().empty();
}

bool RunFolder::holds_checkpoint(const Path& checkpoint) const {
  return std::ranges::any_of(store().list(), [&](const auto& own) {
    return exists(own.second) && equivalent(own.second, checkpoint);
  });
}

void RunFolder::lock() {
  if (!lock_) lock_ = FileLock::try_lock(path() / ".lock");
  if (!lock_) {
    throw InputError(
        "output_dir: another ftune is running in {}. Stop it, or choose another folder",
        path().string());
  }
}

void RunFolder::claim(const Recipe& run) {
  const Path existing = nearest_existing(path());
  if (!is_directory(existing) || access(existing.c_str(), W_OK) != 0) {
    throw InputError(
        "output_dir: {} is not a folder that can be written to. Choose another with --output_dir",
        existing.string());
  }
  if (read_manifest(path()))
    throw InputError("output_dir: {} is a checkpoint. Choose another folder", path().string());
  if (exists(path() / ".lock")) lock();
  inventory_.emplace(*this);
  refuse_users_files(run);
}

void RunFolder::refuse_users_files(const Recipe& run) {
  for (const Path& file : {metrics(), summary(), report(), checks(), wandb_id()}) {
    if (is_foreign(file)) refuse_in_the_way(file);
  }
  if (objective_of(run).rollouts && is_foreign(completions())) refuse_in_the_way(completions());
  if (!run.evaluation.metrics.empty() && is_foreign(replies())) refuse_in_the_way(replies());
  if (exists(checkpoints()) && !is_directory(checkpoints())) refuse_in_the_way(checkpoints());
  if (has_anything(final()) && !inventory().lists(final())) refuse_in_the_way(final());
  if (run.validation_dataset && has_anything(best()) && !inventory().lists(best()))
    refuse_in_the_way(best());

  if (!exists(recipe()) || inventory().wrote(recipe())) return;
  runs_own_recipe_ = states(recipe(), run);
  // Beside a run's metrics it is the run's own, edited, and is set aside.
  if (!runs_own_recipe_ && !exists(metrics())) refuse_in_the_way(recipe());
}

void RunFolder::spare(std::span<const Path> inputs) const {
  std::vector<Path> replaced{final(), checkpoints(), metrics(), summary(), report(), checks()};
  if (inventory().lists(best())) replaced.push_back(best());
  for (const Path& file : {completions(), replies()}) {
    if (!is_foreign(file)) replaced.push_back(file);
  }
  for (const Path& input : inputs) {
    if (std::ranges::none_of(replaced,
                             [&](const Path& place) { return lies_within(input, place); }))
      continue;
    throw InputError("output_dir: this run reads {}, which it would replace. Choose another folder",
                     input.string());
  }
}

void RunFolder::start(const Recipe& run, std::int64_t step) {
  fs::create_directories(path());
  lock();
  for (const Path& file :
       {recipe(), metrics(), completions(), replies(), summary(), report(), checks(), wandb_id()})
    remove_drafts(file);
  std::error_code no_folder;
  for (const Path& parent : {fs::temp_directory_path(no_folder), checkpoints()})
    TemporaryFolder::remove_abandoned(parent);

  if (is_regular_file(checks())) fs::remove(checks());
  if (!objective_of(run).rollouts && is_regular_file(completions()) && !is_foreign(completions()))
    fs::remove(completions());
  inventory().rewind_to(step);
  store().rewind_to(step);
  if (!runs_own_recipe_) inventory().write(recipe(), to_yaml(run));
}

}  // namespace ftune
