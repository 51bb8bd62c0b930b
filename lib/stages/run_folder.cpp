#include "stages/run_folder.hpp"

#include <algorithm>

#include <unistd.h>

#include "checkpoint/manifest.hpp"
#include "recipe/load.hpp"
#include "support/error.hpp"
#include "support/host.hpp"

namespace ftune {

namespace fs = std::filesystem;

bool RunFolder::holds_run() const {
  return exists(metrics()) || exists(final()) || !checkpoints().list().empty();
}

bool RunFolder::holds(const Path& path) const {
  const Path inner = fs::weakly_canonical(path);
  const auto within = [&](const Path& folder) {
    const Path outer = fs::weakly_canonical(folder);
    return std::ranges::mismatch(outer, inner).in1 == outer.end();
  };
  return within(final()) || within(checkpoints().path_of(0).parent_path());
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
  for (const Path& input : {Path(run.model.name), run.model.adapter.value_or("")}) {
    if (holds(input)) {
      throw InputError(
          "output_dir: this run starts from {}, which it would replace. Choose another folder",
          input.string());
    }
  }
  if (exists(path() / ".lock")) lock();
}

void RunFolder::start(const Recipe& run, std::int64_t step) {
  fs::create_directories(path());
  lock();
  // In one stroke, so that a kill can't leave half an export under that name.
  if (const AtomicFolder bin(final()); exists(final())) fs::rename(final(), bin.draft() / "final");
  fs::remove(checks());
  checkpoints().rewind_to(step);
  write_file(recipe(), to_yaml(run));
}

const Path& Trained::require_checkpoint() const {
  if (!checkpoint) {
    throw InputError("--ckpt: {} is neither a checkpoint nor a run that has one", model.string());
  }
  return *checkpoint;
}

Recipe Trained::recipe(Overrides overrides) const {
  if (!checkpoint && !run) return {};
  const Path file = (checkpoint ? *checkpoint : *run) / kRecipeFile;
  return overrides.empty() ? read_recorded_recipe(file) : load_recipe(file, overrides);
}

namespace {

Trained look_through(const Path& folder) {
  if (!is_directory(folder)) throw InputError("--ckpt: there is no folder {}", folder.string());
  const Path path = fs::canonical(folder);
  if (exists(path / kManifestFile) || exists(path / kRecordFile)) {
    require_whole(path);
    const RunFolder run(path.parent_path().parent_path());
    const bool in_run = exists(run.recipe()) && run.holds(path);
    return {path, path, in_run ? std::optional(run.path()) : std::nullopt};
  }
  const bool names_part = path.filename() == "final" || path.filename() == "checkpoints";
  const RunFolder run(names_part ? path.parent_path() : path);
  if (!exists(run.recipe()) && run.checkpoints().list().empty()) return {.model = path};

  const std::optional<Path> newest = run.checkpoints().newest_whole();
  if (!exists(run.final()) && !newest) {
    throw InputError(
        "--ckpt: the run in {} has saved nothing yet. To start it again: ftune {} {} --resume",
        folder.string(), read_recorded_recipe(run.recipe()).grpo ? "grpo" : "sft",
        run.recipe().string());
  }
  return {exists(run.final()) ? run.final() : *newest, newest, run.path()};
}

}  // namespace

Trained find_trained(const Path& folder, const Team& team) {
  Trained trained;
  team.on_leader([&] { trained = look_through(folder); });
  return {team.from_leader([&] { return trained.model; }),
          path_from_leader(team, [&] { return trained.checkpoint; }),
          path_from_leader(team, [&] { return trained.run; })};
}

std::optional<Path> path_from_leader(const Team& team,
                                     const std::function<std::optional<Path>()>& find) {
  const Path path = team.from_leader([&] { return find().value_or(""); });
  return path.empty() ? std::nullopt : std::optional(path);
}

}  // namespace ftune
