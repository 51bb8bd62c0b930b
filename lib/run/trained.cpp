#include "run/trained.hpp"

#include <algorithm>

#include "checkpoint/manifest.hpp"
#include "recipe/load.hpp"
#include "recipe/objectives/declaration.hpp"
#include "rewards/trust.hpp"
#include "run/run_folder.hpp"
#include "run/trainer_checkpoint.hpp"
#include "support/error.hpp"
#include "support/shell.hpp"

namespace ftune {
namespace {

namespace fs = std::filesystem;

bool is_run(const RunFolder& run) { return exists(run.recipe()) || !run.store().list().empty(); }

Trained from_checkpoint(const Path& path) {
  require_whole(path);
  const RunFolder run(path.parent_path().parent_path());
  const bool in_run = exists(run.recipe()) && run.holds_checkpoint(path);
  return {path, path, in_run ? std::optional(run.path()) : std::nullopt};
}

// One that an earlier run left, or the user made, is a model like any other.
Trained from_result(const Path& path, const RunFolder& run) {
  const std::int64_t step = is_run(run) ? Inventory(run).step_of(path) : 0;
  if (step == 0) return {.model = path};
  const Path checkpoint = run.store().path_of(step);
  return {path, find_damage(checkpoint) ? std::nullopt : std::optional(checkpoint), run.path()};
}

Trained from_run(const RunFolder& run) {
  const std::optional<Path> newest = run.store().newest_whole();
  const std::int64_t saved = newest ? read_record(*newest).step : 0;
  const std::int64_t exported = Inventory(run).step_of(run.final());
  if (exported > 0 && exported >= saved)
    return {run.final(), newest, run.path(), newest && exported > saved};
  if (newest) return {*newest, newest, run.path()};
  throw InputError(
      "--ckpt: the run in {} has saved nothing yet{}. To start it again: ftune {} {} --resume",
      run.path().string(), exists(run.final()) ? ", and its final/ is an earlier run's" : "",
      objective_of(read_recorded_recipe(run.recipe())).name, shell_word(run.recipe().string()));
}

Trained look_through(const Path& folder) {
  if (!is_directory(folder)) throw InputError("--ckpt: there is no folder {}", folder.string());
  const Path path = fs::canonical(folder);
  if (exists(path / kManifestFile) || exists(path / kRecordFile)) return from_checkpoint(path);
  if (const RunFolder run(path); is_run(run)) return from_run(run);
  const RunFolder above(path.parent_path());
  if (path == above.final() || path == above.best()) return from_result(path, above);
  return path == above.checkpoints() && is_run(above) ? from_run(above) : Trained{.model = path};
}

}  // namespace

const Path& Trained::require_checkpoint() const {
  if (!checkpoint) {
    refuse_trainer_checkpoint(model);
    throw InputError(
        "--ckpt: there is no checkpoint of {}. Name a checkpoint, or a run that has one",
        model.string());
  }
  return *checkpoint;
}

Recipe Trained::recipe(Overrides overrides) const {
  if (!checkpoint && !run) return {};
  const Path file = (checkpoint ? *checkpoint : *run) / kRecipeFile;
  return overrides.empty() ? read_recorded_recipe(file) : load_recorded_recipe(file, overrides);
}

Trained find_trained(const Path& folder, const World& world) {
  Trained trained;
  world.on_leader([&] { trained = look_through(folder); });
  return {world.from_leader([&] { return trained.model; }),
          path_from_leader(world, [&] { return trained.checkpoint; }),
          path_from_leader(world, [&] { return trained.run; }),
          world.any(trained.checkpoint_is_older)};
}

void require_trusted_programs(const Recipe& recipe, Overrides overrides) {
  const ObjectiveDeclaration objective = objective_of(recipe);
  const auto is_typed = [&](std::string_view key, std::string_view section = {}) {
    const std::string flag =
        fmt::format("--{}.{}", section.empty() ? objective.name : section, key);
    return std::ranges::any_of(overrides, [&](const std::string& word) {
      return word == flag || word.starts_with(flag + "=");
    });
  };
  std::vector<ProgramRecipe> tools =
      is_typed("tools") ? std::vector<ProgramRecipe>() : objective.tools;
  if (objective.environment && !is_typed("environment")) tools.push_back(*objective.environment);
  require_trusted(is_typed("rewards") ? std::vector<RewardRecipe>() : objective.rewards, tools);
  if (!is_typed("metrics", "evaluation")) require_trusted(recipe.evaluation.metrics);
}

std::optional<Path> path_from_leader(const World& world,
                                     const std::function<std::optional<Path>()>& find) {
  const Path path = world.from_leader([&] { return find().value_or(""); });
  return path.empty() ? std::nullopt : std::optional(path);
}

}  // namespace ftune
