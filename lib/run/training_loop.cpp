#include "run/training_loop.hpp"

#include <algorithm>
#include <cmath>
#include <exception>
#include <functional>
#include <span>
#include <utility>

#include <fmt/ranges.h>

#include "checkpoint/manifest.hpp"
#include "model/vision/tower.hpp"
#include "recipe/scores.hpp"
#include "report/completions.hpp"
#include "report/progress.hpp"
#include "run/advice.hpp"
#include "run/health.hpp"
#include "run/patience.hpp"
#include "run/probe.hpp"
#include "run/profile.hpp"
#include "run/publish.hpp"
#include "run/saver.hpp"
#include "run/validator.hpp"
#include "support/error.hpp"
#include "support/litter.hpp"
#include "support/log.hpp"
#include "support/process.hpp"
#include "support/strings.hpp"
#include "tensor/device.hpp"

namespace ftune {
namespace {

std::string first_few(const std::vector<std::string>& items) {
  constexpr std::size_t kMost = 16;
  const std::string shown =
      fmt::format("{}", fmt::join(std::span(items).first(std::min(items.size(), kMost)), ", "));
  return items.size() > kMost ? fmt::format("{} and {} more", shown, items.size() - kMost) : shown;
}

std::int64_t largest_peak(const Model& model) {
  std::int64_t bytes = 0;
  for (const Partition& partition : model.partitions())
    bytes = std::max(bytes, peak_memory(partition.device));
  return bytes;
}

std::string profile_with_pictures(const Engine& engine, const std::function<void()>& step) {
  const Model& model = engine.model();
  if (!model.tower) return profile(model.device(), step);
  model.tower->take_tally();
  const std::string tables = profile(model.device(), step);
  const auto [views, waited] = model.tower->take_tally();
  return fmt::format("{}\nThe vision tower took {}, and waited {:.2f} ms for decoding.", tables,
                     count_of(views, "view"), 1e3 * waited);
}

// What rank 0 writes down of each step.
struct Journal {
  Journal(const Setup& setup, const RunFolder& folder, const Start& start)
      : metrics(folder.metrics(), start.metrics),
        progress(setup.objective, setup.schedule.total_steps(),
                 setup.recipe.step_scheduler.log_every_steps) {
    const RunFiles earlier(start.checkpoint.value_or("").parent_path().parent_path());
    if (setup.objective.rollouts)
      completions.emplace(folder.completions(), earlier.completions(), start.record.step);
    if (!folder.is_foreign(folder.replies()))
      replies.emplace(folder.replies(), earlier.replies(), start.record.step);
  }

  MetricsFile metrics;
  std::optional<CompletionsFile> completions;
  std::optional<CompletionsFile> replies;
  Progress progress;
};

// Every rank runs this. What one alone can know, such as a signal, is agreed before it counts.
class Loop {
 public:
  Loop(const Trainer& trainer, const Setup& setup, const MemoryPlan& memory, RunFolder& folder,
       Start start)
      : trainer_(trainer),
        world_(trainer.engine().world()),
        recipe_(setup.recipe),
        objective_(setup.objective),
        schedule_(setup.schedule),
        deciding_(deciding_score(setup.recipe)),
        folder_(folder),
        store_(folder.store()),
        start_(std::move(start)),
        record_(start_.record),
        saved_step_(start_.saved_step),
        saver_(trainer, memory),
        health_(setup.objective, start_.metrics),
        seconds_to_save_(static_cast<double>(memory.checkpoint) / kSlowDiskBytesPerSecond) {
    world_.on_leader([&] { journal_.emplace(setup, folder, start_); });
    if (setup.data.validation) validator_.emplace(setup, trainer.engine(), trainer.objective());
  }

  Stop run() {
    if (record_.step == 0 && recipe_.evaluation.on_start) validate_untrained();
    if (record_.owes_validation) make_up_validation();
    check_patience();
    std::optional<Stop> stop;
    while (!failure_ && !(stop = agreed_stop())) {
      take_step();
      if (record_.consecutive_skips >= recipe_.guard.max_consecutive_skips) give_up();
      if (record_.step == start_.record.step + 1 && saves_before_end()) saver_.grow_buffer();
      const bool is_due = world_.any(take_save_request()) ||
                          schedule_.is_due(recipe_.step_scheduler.ckpt_every_steps, record_.step);
      if (is_due || is_new_best_) save_behind(/*only_as_best=*/!is_due);
      if (saver_.is_idle()) prune_once_sound();
    }
    save_and_wait();
    if (failure_) std::rethrow_exception(failure_);
    if (stop.value().cause == Stop::Cause::finished) require_result();
    return {stop->cause, stop->signal, record_.best, record_.step};
  }

 private:
  static constexpr double kSlowDiskBytesPerSecond = 100e6;

  // Between steps, this is also where the others wait for a rank whose disk is slow.
  std::optional<Stop> agreed_stop() const {
    using enum Stop::Cause;
    if (record_.step >= schedule_.total_steps() && !record_.owes_validation) return Stop{finished};
    if (is_out_of_patience_) return Stop{finished};
    if (const std::int64_t number = world_.largest(stop_.signal().value_or(0)); number > 0)
      return Stop{signal, static_cast<int>(number)};
    if (health_.is_past_limit()) return Stop{metric_limit};
    const bool limited = recipe_.step_scheduler.max_minutes.has_value();
    return limited && world_.any(out_of_time()) ? std::optional(Stop{max_minutes}) : std::nullopt;
  }

  // Whether `work` came to its end. If not, the state is as it was, and the run is to save and
  // stop.
  bool survives(const std::function<void()>& work) {
    try {
      work();
      return true;
    } catch (const Abandoned&) {
      return false;
    } catch (const Error& failure) {
      if (!world_.in_step_after(failure)) throw;
      failure_ = std::current_exception();
    } catch (const c10::OutOfMemoryError& failure) {
      if (!world_.in_step_after(failure)) throw;
      failure_ = std::current_exception();
    }
    return false;
  }

  Step latest_step() const {
    return {record_.step, trainer_.optimizer().loss_scale(),
            [this] { return stop_.signal().has_value(); }};
  }

  // Leaves room for the slowest step so far, for a save that may be under way, and for the last.
  bool out_of_time() const {
    const std::optional<double> minutes = recipe_.step_scheduler.max_minutes;
    return minutes && slowest_step_ > 0 &&
           start_.since_launch.seconds() + 2 * (slowest_step_ + seconds_to_save_) > 60 * *minutes;
  }

  // From this process's third step on, the first that has a batch of its own; or else the last.
  bool profiles(std::int64_t step) const {
    return start_.profile && world_.leads() &&
           ((step >= start_.record.step + 3 && !schedule_.repeats(step)) ||
            step == schedule_.total_steps());
  }

  Trainer::Outcome next_outcome() {
    const std::int64_t step = record_.step + 1;
    Trainer::Outcome outcome;
    const auto take = [&] { outcome = trainer_.step(step, latest_step().abandon); };
    if (profiles(step)) {
      log::info("Profile of step {}. {}", step, profile_with_pictures(trainer_.engine(), take));
      start_.profile = false;
    } else {
      take();
    }
    return outcome;
  }

  void take_step() {
    const Stopwatch whole;
    Trainer::Outcome outcome;
    if (!survives([&] { outcome = next_outcome(); })) return;
    StepMetrics& metrics = outcome.metrics;
    metrics.tokens_per_s = static_cast<double>(metrics.tokens) / since_update_.seconds();
    record_.step = metrics.step;
    if (outcome.lowered_scale) {
      log::info("step {}: a gradient overflowed fp16, so the loss scale is now {}", metrics.step,
                trainer_.optimizer().loss_scale().item<double>());
    } else if (metrics.skipped) {
      // Rollouts that are trained on again would fail again, and count once.
      if (record_.consecutive_skips == 0 || !schedule_.repeats(metrics.step))
        ++record_.consecutive_skips;
      report_fault(metrics);
    } else {
      record_.consecutive_skips = 0;
    }
    report_spikes(metrics);
    if (const MetricLimit& limit = objective_.limit; health_.is_past_limit()) {
      log::warn("step {}: the {} is {:.3g}, past {}", metrics.step, limit.metric.label,
                metrics.value_of(limit.metric.field), limit.key);
    }

    if (schedule_.is_due(recipe_.step_scheduler.val_every_steps, metrics.step))
      metrics.validation = validate();
    metrics.initial = std::exchange(initial_, {});
    since_update_ = {};
    metrics.peak_memory_bytes = world_.largest(largest_peak(trainer_.engine().model()));
    if (journal_) {
      if (journal_->completions) journal_->completions->add(outcome.completions);
      journal_->metrics.add(metrics);
      journal_->progress.show(metrics);
      start_.reporter->add(to_json_line(metrics));
    }
    if (!metrics.validation.empty()) check_patience();
    slowest_step_ = std::max(slowest_step_, whole.seconds());
  }

  // Nothing without a validation set, or if it was cut short.
  std::vector<NamedValue> measure() {
    Validation validation;
    if (validator_)
      survives([&] { validation = validator_->run(latest_step(), /*names_step=*/true); });
    if (journal_ && journal_->replies) journal_->replies->add(validation.replies);
    return validation.values;
  }

  // The untrained model has no checkpoint, so it can't be the best.
  void validate_untrained() {
    initial_ = measure();
    if (!initial_.empty()) log::info("Before step 1:{}", describe_validation(objective_, initial_));
    since_update_ = {};
  }

  std::vector<NamedValue> validate() {
    std::vector<NamedValue> values = measure();
    record_.owes_validation = validator_ && values.empty();
    if (values.empty()) return {};
    const double score = StepMetrics{.validation = values}.value_of(deciding_.field);
    is_new_best_ = world_.any(world_.leads() && std::isfinite(score) &&
                              (!record_.best || deciding_.prefers(score, record_.best->value)));
    if (is_new_best_) record_.best = {record_.step, deciding_.field, score};
    if (is_new_best_ && world_.leads()) start_.reporter->set_best(record_.step);
    return values;
  }

  void check_patience() {
    if (!recipe_.evaluation.patience || record_.step >= schedule_.total_steps()) return;
    is_out_of_patience_ =
        world_.any(journal_ && is_out_of_patience(recipe_, record_, journal_->metrics.text()));
    if (!is_out_of_patience_) return;
    log::info("Stopping early, after step {}: {} brought no better {}", record_.step,
              count_of(*recipe_.evaluation.patience, "validation"), deciding_.field);
  }

  void make_up_validation() {
    const std::vector<NamedValue> validation = validate();
    if (record_.owes_validation) return;
    if (!validation.empty() && journal_)
      start_.reporter->add(journal_->metrics.add_to_last(validation));
    world_.on_leader([&] {
      const Path earlier = store_.path_of(record_.step);
      if (exists(earlier) && !is_as_written(earlier)) set_aside(earlier);
    });
    saved_step_ = 0;
    save_behind();
  }

  void report_fault(const StepMetrics& metrics) const {
    const auto faults = trainer_.objective().find_faults(trainer_.engine(), latest_step());
    if (faults.empty()) {
      log::warn(
          "step {} was skipped: each example alone is finite, but their sum or the update at a "
          "rate of {} is not. Its examples: {}",
          metrics.step, metrics.lr, first_few(trainer_.objective().sources(metrics.step)));
      return;
    }
    std::vector<std::string> sources;
    sources.reserve(faults.size());
    for (const Fault& fault : faults) sources.push_back(fault.source);
    log::warn("step {} was skipped: the first value that isn't finite is in {}, for {}",
              metrics.step, faults.front().place, first_few(sources));
  }

  void report_spikes(const StepMetrics& metrics) {
    for (const auto& [what, value, usual] : health_.add(metrics)) {
      log::warn("step {}: the {} is {:.3g}, against {:.3g} lately. Its examples: {}", metrics.step,
                what, value, usual, first_few(trainer_.objective().sources(metrics.step)));
    }
  }

  // The last steps may have been too few for the guard, and none comes after the last update.
  void require_result() const {
    const bool holds_up = record_.consecutive_skips == 0 || weights_hold_up();
    world_.on_leader([&] {
      require_learning();
      if (holds_up && read_probe(store_.path_of(record_.step)).logits.isfinite().all().item<bool>())
        return;
      throw Error("the run ended with weights that give no finite step. {}",
                  advice_on_weights(recipe_, folder_, go_back_to_sound_checkpoint()));
    });
  }

  void require_learning() const {
    if (health_.last_update() == 0) {
      throw Error(
          "every step was skipped, so there is no result. Mend what is named above, and start "
          "again with --overwrite");
    }
    if (!health_.has_score()) {
      throw Error(
          "no reward gave any completion a score, so there is no result. Look at {}, mend the "
          "rewards, and start again with --overwrite",
          folder_.completions().string());
    }
    if (!health_.has_moved())
      log::warn("no step had both a gradient and a rate above 0, so the model has learnt nothing");
  }

  // An update can be finite and still ruin the weights, which only the steps after it show.
  bool weights_are_ruined() const {
    return !weights_hold_up() || world_.any(health_.last_update_spiked());
  }

  bool weights_hold_up() const {
    if (health_.last_update() == 0) return true;
    const Step earlier{health_.last_update(), trainer_.optimizer().loss_scale()};
    return !world_.any(!trainer_.objective().holds_up(trainer_.engine(), earlier));
  }

  // Makes it the run folder's newest, so that a rerun goes on from there.
  std::optional<Path> go_back_to_sound_checkpoint() const {
    store_.rewind_to(health_.sound_step());
    if (const auto own = store_.list(); !own.empty()) return own.rbegin()->second;
    const bool branched_soundly =
        start_.saved_step == 0 && start_.record.step <= health_.sound_step();
    return branched_soundly ? start_.checkpoint : std::nullopt;
  }

  void give_up() {
    const std::int64_t skips = std::exchange(record_.consecutive_skips, 0);
    const bool ruined = weights_are_ruined();
    save_and_wait();
    world_.on_leader([&] {
      throw Error("{} steps in a row were not finite. {}", skips,
                  ruined ? advice_on_weights(recipe_, folder_, go_back_to_sound_checkpoint())
                         : advice_on_examples(recipe_, folder_, store_.path_of(record_.step)));
    });
  }

  Retention retention() const {
    return {recipe_.checkpoint.keep_last, record_.best ? record_.best->step : 0,
            health_.sound_step()};
  }

  void prune_once_sound() {
    if (health_.sound_step() >= saved_step_ && std::exchange(owes_pruning_, false))
      store_.prune(retention());
  }

  // Any validation may be the best so far.
  bool saves_before_end() const {
    const StepSchedulerRecipe& steps = recipe_.step_scheduler;
    for (std::int64_t step = record_.step; step < schedule_.total_steps(); ++step) {
      if (schedule_.is_due(steps.ckpt_every_steps, step) ||
          (validator_ && schedule_.is_due(steps.val_every_steps, step)))
        return true;
    }
    return false;
  }

  void start_save(bool only_as_best) {
    if (world_.leads()) record_.inputs = start_.inputs.get();
    record_.position = schedule_.position_after(record_.step);
    record_.only_as_best = only_as_best;
    saver_.save(store_.path_of(record_.step), record_, journal_ ? journal_->metrics.text() : "",
                [store = store_, kept = retention()] { store.prune(kept); });
    saved_step_ = record_.step;
    owes_pruning_ = world_.leads();
    if (std::exchange(is_new_best_, false))
      publish_best(saver_, record_.step, folder_, start_.reporter);
  }

  // The last step has no training to be saved behind, and is left to `save_and_wait`.
  void save_behind(bool only_as_best = false) {
    if (saved_step_ == record_.step || record_.step >= schedule_.total_steps()) return;
    const Stopwatch held;
    saver_.grow_buffer();
    start_save(only_as_best);
    log::info("Saving step {}, which held training up for {:.2f}s", record_.step, held.seconds());
    since_update_ = {};
  }

  void save_and_wait() {
    if (saved_step_ != record_.step) {
      log::info("Saving step {}", record_.step);
      start_save(/*only_as_best=*/false);
    }
    world_.together([&] { saver_.wait(); });
  }

  const Trainer& trainer_;
  const World& world_;
  const Recipe& recipe_;
  const ObjectiveDeclaration& objective_;
  const StepSchedule& schedule_;
  Score deciding_;
  RunFolder& folder_;
  CheckpointStore store_;
  Start start_;
  RunRecord record_;
  std::int64_t saved_step_;

  std::optional<Journal> journal_;
  std::optional<Validator> validator_;
  std::vector<NamedValue> initial_;  // Until step 1's line has it.
  Saver saver_;
  Health health_;
  bool is_new_best_ = false;
  bool is_out_of_patience_ = false;
  bool owes_pruning_ = false;

  StopRequests stop_;
  std::exception_ptr failure_;

  Stopwatch since_update_;
  double slowest_step_ = 0;
  double seconds_to_save_;
};

}  // namespace

Stop run_steps(const Trainer& trainer, const Setup& setup, const MemoryPlan& memory,
               RunFolder& folder, Start start) {
  return Loop(trainer, setup, memory, folder, std::move(start)).run();
}

}  // namespace ftune
