#include "run/run.hpp"

#include <algorithm>
#include <ctime>
#include <iostream>
#include <set>

#include "model/targets.hpp"
#include "recipe/load.hpp"
#include "recipe/scores.hpp"
#include "report/model_card.hpp"
#include "run/advice.hpp"
#include "run/checks.hpp"
#include "run/continuity.hpp"
#include "run/publish.hpp"
#include "run/ranks.hpp"
#include "run/result.hpp"
#include "run/training_loop.hpp"
#include "setup/devices.hpp"
#include "support/error.hpp"
#include "support/host.hpp"
#include "support/log.hpp"
#include "support/strings.hpp"
#include "tensor/device.hpp"

namespace ftune {
namespace {

void check_disk(const RunFolder& folder, const MemoryPlan& memory) {
  const std::int64_t free = free_disk(folder.path());
  // Checkpoints that are there make room only once a new one is whole.
  const std::int64_t reused = memory.checkpoint * std::ssize(folder.store().list());
  if (free + reused < memory.disk || free < memory.checkpoint) {
    throw InputError(
        "output_dir: the run needs {} of disk, {} for each checkpoint, but {} is free. Make room, "
        "choose another folder, or lower checkpoint.keep_last",
        human_bytes(memory.disk), human_bytes(memory.checkpoint), human_bytes(free));
  }
}

void mention_idle_gpus(const Recipe& recipe, const MemoryPlan& memory, const World& world) {
  std::set<at::DeviceIndex> own;
  for (const PartitionPlan& partition : memory.partitions) {
    if (partition.target.gpu()) own.insert(partition.target.device.index());
  }
  const bool shared = shares_device(recipe, memory.partitions.front().target.device);
  const std::int64_t idle =
      gpu_count() - std::ssize(own) * (shared ? 1 : world.rank_info().local_ranks);
  if (!own.empty() && idle > 0)
    log::info("{} of the {} GPUs stay idle; distributed.ranks: auto would use all", idle,
              gpu_count());
}

void announce(const Setup& setup, const MemoryPlan& memory, const at::TensorOptions& options) {
  log::info("Training {}", describe_tuning(setup.meta_model));
  if (tunes_tower(setup.meta_model))
    log::info("With a trained tower or projector, the result can't be exported as a GGUF file");
  if (setup.teacher) log::info("The teacher is {}", setup.objective.teacher.value().model.name);
  const StepSchedulerRecipe& steps = setup.recipe.step_scheduler;
  log::info("{} of {} on {}", count_of(setup.schedule.total_steps(), "step"),
            steps.global_batch_tokens
                ? "up to " + count_of(*steps.global_batch_tokens, "token")
                : count_of(steps.global_batch_size, setup.objective.batch_noun),
            describe(options));
  if (setup.recipe.distributed.ranks > 1 || memory.is_split())
    log::info("Strategy: {}", describe_strategy(setup, memory));
  log::info("Planned to peak at {} of {}: {}", human_bytes(memory.peak()),
            human_bytes(memory.budget()), describe(memory.plan, setup.meta_model.layers()));
  if (memory.host_runtime > 0) log::info("On the host, at {}", human_bytes(memory.host_peak()));
}

RunSummary summary_of(const Setup& setup, const MemoryPlan& memory,
                      const at::TensorOptions& options) {
  const Datasets& data = setup.data;
  const std::int64_t each = setup.objective.examples_per_row;
  std::string device = describe(options);
  if (setup.recipe.distributed.ranks > 1 || memory.is_split())
    device += ", " + describe_strategy(setup, memory);
  return {.base_model = setup.source.base.name,
          .adapter = setup.source.lora.has_value(),
          .tuning = describe_tuning(setup.meta_model),
          .device = device,
          .total_steps = setup.schedule.total_steps(),
          .examples = data.train.size() / each,
          .tokens = data.train.token_count(),
          .validation_examples = data.validation ? data.validation->size() / each : 0,
          .planned_bytes = memory.peak(),
          .budget_bytes = memory.budget()};
}

void say_how_to_go_on(Stop::Cause cause, const MetricLimit& limit, const RunFolder& folder) {
  if (cause == Stop::Cause::metric_limit) {
    log::info("Stopped at {0}. To go on: {1} --{0} HIGHER", limit.key, resume_command(folder));
  } else {
    log::info("Stopped {}. To go on: {}",
              cause == Stop::Cause::signal ? "on a signal" : "in time for max_minutes",
              resume_command(folder));
  }
}

// Brings `start` up to date for this process, and says what differs from the checkpoint's.
void take_over(Start& start, const Setup& setup, const MemoryPlan& memory,
               const at::TensorOptions& options) {
  RunRecord& record = start.record;
  const Chunking& chunking = memory.plan.chunking;
  Facts environment = environment_facts(options);
  environment.emplace_back("the strategy", describe_strategy(setup, memory));
  if (record.step > 0) {
    if (!validates_alike(record.inputs, start.inputs.get()) ||
        (record.best && record.best->metric != deciding_score(setup.recipe).field))
      record.best.reset();
    std::vector<std::string> changes = changed_facts(record.environment, environment);
    if (chunking != record.chunking) changes.emplace_back("work is cut into other pieces");
    for (const std::string& change : changes)
      log::warn("{}, so rounding will differ from an unbroken run's", change);
    log::info("Resuming after step {}", record.step);
  }
  record.total_steps = setup.schedule.total_steps();
  record.chunking = chunking;
  record.layers.clear();
  for (const PartitionPlan& partition : memory.partitions)
    record.layers.push_back(partition.layers);
  record.environment = environment;
}

void open_folder(RunFolder& folder, const Setup& setup, std::int64_t step, const World& world) {
  world.on_leader([&] { folder.start(setup.recipe, step); });
  world.together([&] {
    if (exists(folder.recipe())) return;
    throw Error("output_dir: it can't see {}. Choose a folder that all hosts share",
                folder.path().string());
  });
}

void name_results(const RunFolder& folder, const std::optional<BestStep>& best) {
  if (best) name_best(*best, folder);
  std::cout << printable(folder.final().string()) << '\n';
}

// A run is finished when its checks and its end have been recorded, which comes last. If a check
// was missed, or the result is no longer whole, the run's end is gone through again.
bool is_finished(const Setup& setup, const RunFolder& folder, const Path& checkpoint) {
  const std::int64_t last = read_record(checkpoint).step;
  if (!has_no_step_left(setup, checkpoint) || !folder.holds_checkpoint(checkpoint) ||
      folder.inventory().step_of(folder.final()) != last ||
      !folder.inventory().is_whole(folder.final()) || any_missed(folder.checks()) ||
      is_still_training(folder.summary()))
    return false;
  const std::optional<VerifyRecipe>& wanted = setup.recipe.verify;
  return !wanted || wanted == read_recorded_recipe(checkpoint / kRecipeFile).verify;
}

// Checks final/, and only then lets go of what a bad result would need.
Ending finish(const Subject& subject, RunFolder& folder, const Stop& stop, const Stopwatch& watch,
              std::optional<Reporter>& reporter) {
  const std::vector<Check> checks =
      subject.recipe.verify ? all_checks(subject) : std::vector{check_reload(subject)};
  if (!subject.world.leads()) return {};
  Inventory& inventory = folder.inventory();
  if (const auto card = reporter->card(folder.final(), folder.metrics(), to_json(checks)))
    inventory.write(folder.final() / kModelCardFile, *card);
  if (!any_missed(checks)) {
    folder.store().prune({subject.recipe.checkpoint.keep_last, stop.best ? stop.best->step : 0});
    if (inventory.lists(folder.best()) && inventory.step_of(folder.best()) == 0)
      inventory.replace(folder.best(), 0);
  }
  write_file(folder.checks(), to_json(checks));
  reporter->end(RunState::finished);
  log::info("{}{}Done in {}", to_table(checks), reporter->results(),
            human_duration(watch.seconds()));
  name_results(folder, stop.best);
  return {.check_missed = any_missed(checks)};
}

}  // namespace

// Whatever is quick to check comes first, and nothing is written until all input has been read.
Ending run(Job& job, const Recipe& recipe, RunFolder& folder, const std::optional<Path>& checkpoint,
           const RunOptions& how) {
  outlive_terminal();
  Start start{.record = checkpoint ? read_record(*checkpoint)
                                   : RunRecord{.first_ranks = recipe.distributed.ranks,
                                               .started = job.world().largest(std::time(nullptr))},
              .checkpoint = checkpoint,
              .metrics = checkpoint ? read_file(*checkpoint / kMetricsFile) : "",
              .profile = how.profile};
  const Stopwatch since_launch = start.since_launch;
  const at::TensorOptions options = start_ranks(job, recipe);
  const World& world = job.world();
  const auto setup = set_up(world, [&] {
    return set_up_training(recipe, options.dtype().toScalarType(), world, start.record, checkpoint);
  });
  world.on_leader([&] {
    folder.spare(input_paths(*setup));
    start.inputs = hash_inputs(*setup);
    if (checkpoint)
      check_continuity(*setup, start.inputs.get(), *checkpoint, how.allow_changed_data);
  });
  if (checkpoint && world.any(world.leads() && is_finished(*setup, folder, *checkpoint))) {
    log::info("This run finished at step {}. To train on, raise {}", start.record.step,
              start.record.step < setup->schedule.total_steps()
                  ? "evaluation.patience"
                  : "step_scheduler.max_steps or num_epochs");
    if (world.leads()) name_results(folder, start.record.best);
    return {};
  }

  const MemoryPlan memory = settle_memory(
      *setup, options, world, checkpoint ? std::optional(start.record.chunking) : std::nullopt);
  world.on_leader([&] {
    check_disk(folder, memory);
    take_over(start, *setup, memory, options);
    mention_idle_gpus(recipe, memory, world);
    announce(*setup, memory, options);
  });

  std::optional<Reporter> reporter;  // On rank 0.
  Stop stop;
  {
    const Trainer trainer(*setup, options, world, memory, checkpoint);
    if (std::ranges::any_of(memory.partitions, &Target::gpu, &PartitionPlan::target))
      trainer.engine().try_worst_case();
    // In another folder, nothing is this run's yet.
    start.saved_step = checkpoint && folder.holds_checkpoint(*checkpoint) ? start.record.step : 0;
    world.barrier();  // Until all have loaded, the checkpoint may still be needed.
    open_folder(folder, *setup, start.saved_step, world);
    world.on_leader([&] {
      start.reporter =
          &reporter.emplace(folder, setup->recipe, summary_of(*setup, memory, options),
                            Past{start.metrics, start.record.step, start.saved_step > 0});
      log::info("Follow it in {}", folder.report().string());
      std::optional<BestStep>& best = start.record.best;
      if (best && !restore_best(*best, *checkpoint, folder, *reporter)) best.reset();
      if (best) reporter->set_best(best->step);
    });
    stop = run_steps(trainer, *setup, memory, folder, std::move(start));
    if (stop.cause != Stop::Cause::finished) {
      if (reporter) reporter->end(RunState::stopped);
      say_how_to_go_on(stop.cause, setup->objective.limit, folder);
      if (world.leads() && stop.best) name_best(*stop.best, folder);
      return {.signal = stop.signal};
    }
    publish_final(trainer, stop.step, folder, reporter ? &*reporter : nullptr);
  }
  return finish({folder.final(), folder.store().path_of(stop.step), setup->recipe, options, world},
                folder, stop, since_launch, reporter);
}

}  // namespace ftune
