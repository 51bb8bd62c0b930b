// `ftune sft`, `ftune grpo` and `ftune resume`: one run, from its start or from a checkpoint.
#include <algorithm>
#include <ctime>
#include <iostream>
#include <set>

#include "model/targets.hpp"
#include "parallel/output.hpp"
#include "recipe/load.hpp"
#include "stages/checks.hpp"
#include "stages/commands.hpp"
#include "stages/continuity.hpp"
#include "stages/ranks.hpp"
#include "stages/training_loop.hpp"
#include "support/error.hpp"
#include "support/host.hpp"
#include "support/log.hpp"
#include "support/strings.hpp"
#include "tensor/device.hpp"

namespace ftune {
namespace {

void check_disk(const RunFolder& folder, const MemoryPlan& memory) {
  const std::int64_t free = free_disk(folder.path());
  const std::int64_t reused = memory.checkpoint * std::ssize(folder.checkpoints().list());
  if (free + reused < memory.disk) {
    throw InputError(
        "output_dir: the run needs {} of disk, {} for each checkpoint, but {} is free. Make room, "
        "choose another folder, or lower checkpoint.keep_last",
        human_bytes(memory.disk), human_bytes(memory.checkpoint), human_bytes(free));
  }
}

void mention_idle_gpus(const Recipe& recipe, const MemoryPlan& memory, const Team& team) {
  std::set<at::DeviceIndex> own;
  for (const SitePlan& site : memory.sites) {
    if (site.target.gpu()) own.insert(site.target.device.index());
  }
  const bool shared = shares_device(recipe, memory.sites.front().target.device);
  const std::int64_t idle = gpu_count() - std::ssize(own) * (shared ? 1 : team.seat().local_ranks);
  if (!own.empty() && idle > 0)
    log::info("{} of the {} GPUs stay idle; distributed.ranks: auto would use all", idle,
              gpu_count());
}

void announce(const Setup& setup, const MemoryPlan& memory, const at::TensorOptions& options) {
  log::info("Training {}", describe_tuning(setup.outline));
  log::info("{} of {} on {}", count_of(setup.schedule.total_steps(), "step"),
            count_of(setup.recipe.step_scheduler.global_batch_size,
                     setup.recipe.grpo ? "completion" : "example"),
            describe(options));
  if (setup.recipe.distributed.ranks > 1 || memory.is_split())
    log::info("Strategy: {}", describe_strategy(setup, memory));
  log::info("Planned to peak at {} of {}: {}", human_bytes(memory.peak()),
            human_bytes(memory.budget()), describe(memory.plan, setup.outline.layers()));
}

RunSummary summary_of(const Setup& setup, const MemoryPlan& memory,
                      const at::TensorOptions& options) {
  const Datasets& data = setup.data;
  std::string device = describe(options);
  if (setup.recipe.distributed.ranks > 1 || memory.is_split())
    device += ", " + describe_strategy(setup, memory);
  return {.base_model = setup.source.base.name,
          .adapter = setup.source.lora.has_value(),
          .tuning = describe_tuning(setup.outline),
          .device = device,
          .total_steps = setup.schedule.total_steps(),
          .examples = data.train.size(),
          .tokens = data.train.token_count(),
          .validation_examples = data.validation ? data.validation->size() : 0,
          .planned_bytes = memory.peak(),
          .budget_bytes = memory.budget()};
}

const char* words_for(Stop::Cause cause) {
  if (cause == Stop::Cause::signal) return "on a signal";
  return cause == Stop::Cause::max_kl ? "at grpo.max_kl" : "in time for max_minutes";
}

// Brings `start` up to date for this process, and says what differs from the checkpoint's.
void take_over(Start& start, const Setup& setup, const MemoryPlan& memory,
               const at::TensorOptions& options) {
  RunRecord& record = start.record;
  const Cuts& cuts = memory.plan.cuts;
  Facts environment = environment_facts(options);
  environment.emplace_back("the strategy", describe_strategy(setup, memory));
  if (record.step > 0) {
    check_inputs(record.inputs, start.inputs.get());
    std::vector<std::string> changes = changed_facts(record.environment, environment);
    if (cuts != record.cuts) changes.emplace_back("work is cut into other pieces");
    for (const std::string& change : changes)
      log::warn("{}, so rounding will differ from an unbroken run's", change);
    log::info("Resuming after step {}", record.step);
  }
  record.total_steps = setup.schedule.total_steps();
  record.cuts = cuts;
  record.layers.clear();
  for (const SitePlan& site : memory.sites) record.layers.push_back(site.layers);
  record.environment = environment;
}

void check_resumable(const Setup& setup, const Path& checkpoint, const RunRecord& record) {
  check_overrides(read_recorded_recipe(checkpoint / kRecipeFile), setup.recipe);
  if (record.step > setup.schedule.total_steps()) {
    throw InputError(
        "the run would have {}, but {} is past that. Resume from an earlier checkpoint",
        count_of(setup.schedule.total_steps(), "step"), checkpoint.string());
  }
}

void open_folder(RunFolder& folder, const Setup& setup, std::int64_t step, const Team& team) {
  team.on_leader([&] { folder.start(setup.recipe, step); });
  team.together([&] {
    if (exists(folder.recipe())) return;
    throw Error("output_dir: it can't see {}. Choose a folder that all hosts share",
                folder.path().string());
  });
}

Ending check_result(const Subject& subject, const RunFolder& folder, const Stopwatch& watch,
                    std::optional<Reporter>& reporter) {
  const std::vector<Check> checks =
      subject.recipe.verify ? all_checks(subject) : std::vector{check_reload(subject)};
  if (!subject.team.leads()) return {};
  reporter->write_model_card(to_json(checks));
  write_file(folder.checks(), to_json(checks));
  reporter->end(RunState::finished);
  log::info("{}Done in {}", to_table(checks), human_duration(watch.seconds()));
  std::cout << printable(folder.final().string()) << '\n';
  return {.check_missed = any_missed(checks)};
}

// Whatever is quick to check comes first, and nothing is written until all input has been read.
Ending run(Job& job, const Recipe& recipe, RunFolder& folder, const std::optional<Path>& checkpoint,
           bool profile = false) {
  outlive_terminal();
  Start start{
      .record = checkpoint ? read_record(*checkpoint)
                           : RunRecord{.first_ranks = recipe.distributed.ranks,
                                       .started = job.team().largest(std::time(nullptr))},
      .metrics = checkpoint ? read_file(*checkpoint / kMetricsFile) : "",
      .completions = checkpoint ? RunFolder(*checkpoint / ".." / "..").completions() : Path(),
      .profile = profile};
  const Stopwatch since_launch = start.since_launch;
  const at::TensorOptions options = start_ranks(job, recipe);
  const Team& team = job.team();
  const auto setup = set_up(team, [&] {
    return Setup(recipe, options.dtype().toScalarType(), find_model(recipe.model, recipe.lora),
                 Purpose::training, start.record.started, team);
  });

  if (checkpoint) team.on_leader([&] { check_resumable(*setup, *checkpoint, start.record); });
  const MemoryPlan memory = settle_memory(
      *setup, options, team, checkpoint ? std::optional(start.record.cuts) : std::nullopt);
  team.on_leader([&] {
    check_disk(folder, memory);
    start.inputs = hash_inputs(*setup);
    take_over(start, *setup, memory, options);
    mention_idle_gpus(recipe, memory, team);
    announce(*setup, memory, options);
  });

  std::optional<Reporter> reporter;  // On rank 0.
  {
    const Trainer trainer(*setup, options, team, memory, checkpoint);
    if (std::ranges::any_of(memory.sites, &Target::gpu, &SitePlan::target))
      trainer.engine().try_worst_case();
    // In another folder, nothing is this run's yet.
    start.saved_step = checkpoint && folder.holds(*checkpoint) ? start.record.step : 0;
    team.wait_for_all();  // Until all have loaded, the checkpoint may still be needed.
    open_folder(folder, *setup, start.saved_step, team);
    if (team.leads()) {
      start.reporter =
          &reporter.emplace(folder, setup->recipe, summary_of(*setup, memory, options),
                            Past{start.metrics, start.record.step, start.saved_step > 0});
      log::info("Follow it in {}", folder.report().string());
    }
    const Stop stop = run_steps(trainer, *setup, memory, folder, std::move(start));
    if (stop.cause != Stop::Cause::finished) {
      log::info("Stopped {}. To go on: ftune resume --ckpt {}{}", words_for(stop.cause),
                folder.path().string(),
                stop.cause == Stop::Cause::max_kl ? " --grpo.max_kl HIGHER" : "");
      if (reporter) reporter->end(RunState::stopped);
      return {.signal = stop.signal};
    }
    write_whole(folder.final(), trainer.export_files(), team);
  }
  const Path last = folder.checkpoints().path_of(setup->schedule.total_steps());
  return check_result({folder.final(), last, setup->recipe, options, team}, folder, since_launch,
                      reporter);
}

// A run is finished when its checks have been recorded, which comes last.
bool already_finished(const Recipe& recipe, const RunFolder& folder, const Path& checkpoint) {
  const RunRecord record = read_record(checkpoint);
  if (record.step < record.total_steps || !folder.holds(checkpoint) || !exists(folder.final()) ||
      !exists(folder.checks()))
    return false;
  const StepSchedulerRecipe before = read_recorded_recipe(checkpoint / kRecipeFile).step_scheduler;
  const StepSchedulerRecipe& now = recipe.step_scheduler;
  if (now.max_steps != before.max_steps || now.num_epochs != before.num_epochs ||
      now.global_batch_size != before.global_batch_size)
    return false;
  log::info(
      "This run finished at step {}. To train on, raise step_scheduler.max_steps or num_epochs",
      record.step);
  std::cout << printable(folder.final().string()) << '\n';
  return true;
}

[[noreturn]] void refuse_used(const RunFolder& folder, std::string_view ways_on) {
  throw InputError("output_dir: {} holds an earlier run. {}", folder.path().string(), ways_on);
}

// Claims the folder for `ftune sft` or `ftune grpo`, and gives the checkpoint to go on from.
std::optional<Path> claim_to_train(RunFolder& folder, const Recipe& recipe, EarlierRun earlier) {
  folder.claim(recipe);
  if (earlier == EarlierRun::refuse && folder.holds_run()) {
    refuse_used(folder, "Pass --resume to go on with it, or --overwrite to replace it");
  }
  if (earlier != EarlierRun::resume) return std::nullopt;

  std::optional<Path> checkpoint = folder.checkpoints().newest_whole();
  if (!checkpoint && exists(folder.final())) {
    refuse_used(
        folder,
        "It is finished, and has no checkpoint to go on from. Pass --overwrite to replace it");
  }
  if (!checkpoint) log::info("There is no checkpoint to resume from, so the run starts at step 1");
  return checkpoint;
}

// `from` is what the user named.
void refuse_to_overwrite(const RunFolder& folder, const Path& from, const Path& checkpoint) {
  if (!folder.holds(checkpoint) && folder.holds_run()) {
    refuse_used(folder, "Choose another folder, or pass --overwrite to replace it");
  }
  if (equivalent(from, checkpoint) && folder.holds(checkpoint) &&
      !equivalent(folder.checkpoints().newest_whole().value(), checkpoint)) {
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

Recipe recipe_to_resume(const Trained& trained, Overrides overrides) {
  const Path& checkpoint = trained.require_checkpoint();
  // The recorded output_dir may be from before the folder moved. The user's own comes later, and
  // wins.
  std::vector<std::string> words{"--output_dir", trained.run.value_or(checkpoint).string()};
  words.insert(words.end(), overrides.begin(), overrides.end());
  Recipe recipe = load_recipe(checkpoint / kRecipeFile, words);
  if (recipe.output_dir == checkpoint) {
    throw InputError("{} lies in no run folder. Name a new one with --output_dir",
                     checkpoint.string());
  }
  return recipe;
}

}  // namespace

Ending train(const Recipe& recipe, EarlierRun earlier, bool profile) {
  Ending ending;
  Job::run([&](Job& job) {
    const Team& team = job.team();
    RunFolder folder(recipe.output_dir);
    const auto checkpoint =
        path_from_leader(team, [&] { return claim_to_train(folder, recipe, earlier); });
    const Recipe kept = with_first_batch(recipe, checkpoint);
    if (checkpoint && team.any(team.leads() && already_finished(kept, folder, *checkpoint))) return;
    ending = run(job, kept, folder, checkpoint, profile);
  });
  return ending;
}

Ending resume(const Path& from, Overrides overrides, bool overwrite) {
  Ending ending;
  Job::run([&](Job& job) {
    const Team& team = job.team();
    const Trained trained = find_trained(from, team);
    const Recipe recipe = recipe_to_resume(trained, overrides);
    const Path& checkpoint = trained.require_checkpoint();
    RunFolder folder(recipe.output_dir);
    if (team.any(team.leads() && already_finished(recipe, folder, checkpoint))) {
      if (!overrides.empty()) log::warn("no step is left, so the overrides have no effect");
      return;
    }
    team.on_leader([&] {
      folder.claim(recipe);
      if (!overwrite) refuse_to_overwrite(folder, from, checkpoint);
    });
    ending = run(job, recipe, folder, checkpoint);
  });
  return ending;
}

}  // namespace ftune
