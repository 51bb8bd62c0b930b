// The commands that train, and `ftune resume`: which folder a run gets, and where it goes on from.
#include <string>
#include <vector>

#include "checkpoint/format_1.hpp"
#include "recipe/load.hpp"
#include "run/run.hpp"
#include "run/trained.hpp"
#include "run/trainer_checkpoint.hpp"
#include "stages/commands.hpp"
#include "support/error.hpp"
#include "support/log.hpp"

namespace ftune {
namespace {

[[noreturn]] void refuse_used(const RunFolder& folder, std::string_view ways_on) {
  throw InputError("output_dir: {} holds an earlier run. {}", folder.path().string(), ways_on);
}

// Claims the folder for a run from a recipe, and gives the checkpoint to go on from.
std::optional<Path> claim_to_train(RunFolder& folder, const Recipe& recipe, EarlierRun earlier) {
  folder.claim(recipe);
  if (earlier == EarlierRun::refuse && folder.holds_run()) {
    refuse_used(folder, "Pass --resume to go on with it, or --overwrite to replace it");
  }
  if (earlier != EarlierRun::resume) return std::nullopt;

  std::optional<Path> checkpoint = folder.store().newest_whole();
  if (!checkpoint && folder.inventory().step_of(folder.final()) > 0) {
    refuse_used(
        folder,
        "It is finished, and has no checkpoint to go on from. Pass --overwrite to replace it");
  }
  if (checkpoint) return checkpoint;
  refuse_trainer_checkpoint(folder.path());
  log::info("There is no checkpoint to resume from, so the run starts at step 1");
  return std::nullopt;
}

void refuse_to_overwrite(const RunFolder& folder, const Trained& trained, const Path& from) {
  const Path& checkpoint = trained.require_checkpoint();
  if (!folder.holds_checkpoint(checkpoint)) {
    if (folder.holds_run())
      refuse_used(folder, "Choose another folder, or pass --overwrite to replace it");
    return;
  }
  const bool names_the_run = trained.run && equivalent(from, *trained.run);
  if (!names_the_run && !equivalent(folder.store().newest_whole().value(), checkpoint)) {
    refuse_used(folder,
                "It has later checkpoints than this one. Pass --output_dir to branch off, or "
                "--overwrite to drop them");
  }
}

// A batch that is stated for each rank stays what it was on the ranks that the run began with.
Recipe with_first_batch(Recipe recipe, const std::optional<Path>& checkpoint) {
  StepSchedulerRecipe& steps = recipe.step_scheduler;
  if (checkpoint && steps.gradient_accumulation_steps) {
    steps.global_batch_size /= recipe.distributed.ranks;
    steps.global_batch_size *= read_record(*checkpoint).first_ranks;
  }
  return recipe;
}

// A recipe from the time of format 1 doesn't say how its run holds the optimizer's state.
Recipe with_saved_state(Recipe recipe, const std::optional<Path>& checkpoint) {
  StatePrecision& precision = recipe.optimizer.state_precision;
  if (checkpoint && precision == StatePrecision::automatic &&
      read_record(*checkpoint).format_1_dropout)
    precision = recipe_of_checkpoint(*checkpoint).optimizer.state_precision;
  return recipe;
}

Recipe recipe_to_resume(const Trained& trained, Overrides overrides) {
  const Path& checkpoint = trained.require_checkpoint();
  // The recorded output_dir may be from before the folder moved. The user's own comes later, and
  // wins.
  std::vector<std::string> words{"--output_dir", trained.run.value_or(checkpoint).string()};
  if (recipe_of_checkpoint(checkpoint).optimizer.state_precision == StatePrecision::fp32)
    words.insert(words.end(), {"--optimizer.state_precision", "fp32"});
  words.insert(words.end(), overrides.begin(), overrides.end());
  Recipe recipe = load_recorded_recipe(checkpoint / kRecipeFile, words);
  if (recipe.output_dir == checkpoint) {
    throw InputError("{} lies in no run folder. Name a new one with --output_dir",
                     checkpoint.string());
  }
  return recipe;
}

}  // namespace

Ending train(const Recipe& recipe, const RunOptions& how) {
  Ending ending;
  Job::run([&](Job& job) {
    RunFolder folder(recipe.output_dir);
    const auto checkpoint =
        path_from_leader(job.world(), [&] { return claim_to_train(folder, recipe, how.earlier); });
    const Recipe going_on = with_saved_state(with_first_batch(recipe, checkpoint), checkpoint);
    ending = run(job, going_on, folder, checkpoint, how);
  });
  return ending;
}

Ending resume(const Path& from, Overrides overrides, const RunOptions& how) {
  Ending ending;
  Job::run([&](Job& job) {
    const Trained trained = find_trained(from, job.world());
    const Recipe recipe = recipe_to_resume(trained, overrides);
    RunFolder folder(recipe.output_dir);
    job.world().on_leader([&] {
      if (!how.trust_code) require_trusted_programs(recipe, overrides);
      folder.claim(recipe);
      if (how.earlier != EarlierRun::overwrite) refuse_to_overwrite(folder, trained, from);
    });
    ending = run(job, recipe, folder, trained.checkpoint, how);
  });
  return ending;
}

}  // namespace ftune
