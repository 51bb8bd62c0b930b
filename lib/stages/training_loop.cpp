#include "stages/training_loop.hpp"

#include <algorithm>
#include <exception>
#include <functional>
#include <span>
#include <utility>

#include <fmt/ranges.h>

#include "engine/guard.hpp"
#include "report/completions.hpp"
#include "report/progress.hpp"
#include "stages/profile.hpp"
#include "stages/saver.hpp"
#include "support/error.hpp"
#include "support/log.hpp"
#include "support/process.hpp"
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
  for (const Site& site : model.sites()) bytes = std::max(bytes, peak_memory(site.device));
  return bytes;
}

// What rank 0 writes down of each step.
struct Journal {
  Journal(const Setup& setup, const RunFolder& folder, const Start& start)
      : metrics(folder.metrics(), start.metrics),
        completions(folder.completions(), start.completions, start.record.step),
        progress(setup.schedule.total_steps(), setup.recipe.step_scheduler.log_every_steps) {}

  MetricsFile metrics;
  CompletionsFile completions;
  Progress progress;
};

// Every rank runs this. What one alone can know, such as a signal, is agreed before it counts.
class Loop {
 public:
  Loop(const Trainer& trainer, const Setup& setup, const MemoryPlan& memory,
       const RunFolder& folder, Start start)
      : trainer_(trainer),
        team_(trainer.engine().team()),
        recipe_(setup.recipe),
        schedule_(setup.schedule),
        store_(folder.checkpoints()),
        start_(std::move(start)),
        record_(start_.record),
        saved_step_(start_.saved_step),
        saver_(trainer, memory),
        seconds_to_save_(static_cast<double>(memory.checkpoint) / kSlowDiskBytesPerSecond) {
    team_.on_leader([&] { journal_.emplace(setup, folder, start_); });
  }

  Stop run() {
    if (record_.owes_validation) make_up_validation();
    std::optional<Stop> stop;
    while (!failure_ && !(stop = agreed_stop())) {
      take_step();
      if (record_.consecutive_skips >= recipe_.guard.max_consecutive_skips) give_up();
      if (team_.any(take_save_request()) ||
          schedule_.is_due(recipe_.step_scheduler.ckpt_every_steps, record_.step))
        save();
      saver_.check();
    }
    save_and_wait();
    if (failure_) std::rethrow_exception(failure_);
    return stop.value();
  }

 private:
  static constexpr double kSlowDiskBytesPerSecond = 100e6;

  // Between steps, this is also where the others wait for a rank whose disk is slow.
  std::optional<Stop> agreed_stop() const {
    using enum Stop::Cause;
    if (record_.step >= schedule_.total_steps() && !record_.owes_validation) return Stop{finished};
    if (const std::int64_t number = team_.largest(stop_.signal().value_or(0)); number > 0)
      return Stop{signal, static_cast<int>(number)};
    if (passed_max_kl()) return Stop{max_kl};
    const bool limited = recipe_.step_scheduler.max_minutes.has_value();
    return limited && team_.any(out_of_time()) ? std::optional(Stop{max_minutes}) : std::nullopt;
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
      if (!team_.in_step_after(failure)) throw;
      failure_ = std::current_exception();
    } catch (const c10::OutOfMemoryError& failure) {
      if (!team_.in_step_after(failure)) throw;
      failure_ = std::current_exception();
    }
    return false;
  }

  Step latest_step() const {
    return {record_.step, trainer_.optimizer().loss_scale(),
            [this] { return stop_.signal().has_value(); }};
  }

  bool passed_max_kl() const {
    return recipe_.grpo && recipe_.grpo->max_kl && record_.kl > recipe_.grpo->max_kl;
  }

  // Leaves room for the slowest step so far, for a save that may be under way, and for the last.
  bool out_of_time() const {
    const std::optional<double> minutes = recipe_.step_scheduler.max_minutes;
    return minutes && slowest_step_ > 0 &&
           start_.since_launch.seconds() + 2 * (slowest_step_ + seconds_to_save_) > 60 * *minutes;
  }

  // From this process's third step on, the first that draws its own rollouts; or else the last.
  bool profiles(std::int64_t step) const {
    return start_.profile && team_.leads() &&
           ((step >= start_.record.step + 3 && !schedule_.repeats(step)) ||
            step == schedule_.total_steps());
  }

  Trainer::Outcome next_outcome() {
    const std::int64_t step = record_.step + 1;
    Trainer::Outcome outcome;
    const auto take = [&] { outcome = trainer_.step(step, latest_step().abandon); };
    if (profiles(step)) {
      log::info("Profile of step {}. {}", step, profile(trainer_.engine().model().device(), take));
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
      report_spikes(metrics);
    }
    if (metrics.policy) watch_policy(*metrics.policy, metrics.target_tokens == 0);
    record_.val_loss.reset();
    if (schedule_.is_due(recipe_.step_scheduler.val_every_steps, metrics.step)) {
      const Validation validation = validate();
      metrics.val_loss = validation.loss;
      metrics.val_reward = validation.reward;
    }

    since_update_ = {};
    metrics.peak_memory_bytes = team_.largest(largest_peak(trainer_.engine().model()));
    if (journal_) {
      journal_->completions.add(outcome.completions);
      journal_->metrics.add(metrics);
      journal_->progress.show(metrics);
      start_.reporter->add(to_json_line(metrics));
    }
    slowest_step_ = std::max(slowest_step_, whole.seconds());
  }

  Validation validate() {
    Validation validation;
    record_.owes_validation = !survives(
        [&] { validation = trainer_.objective().validate(trainer_.engine(), latest_step()); });
    record_.val_loss = validation.reward ? -*validation.reward : validation.loss;
    return validation;
  }

  void make_up_validation() {
    const Validation validation = validate();
    if (record_.owes_validation) return;
    if (validation.reward && journal_)
      start_.reporter->add(journal_->metrics.add_to_last(*validation.reward));
    saved_step_ = 0;
    save();
  }

  void watch_policy(const PolicyMetrics& policy, bool all_masked) {
    constexpr double kMostlyFlat = 0.9;
    constexpr std::int64_t kFirstWarning = 10;
    constexpr std::int64_t kBetweenWarnings = 100;
    flat_steps_ = all_masked || policy.flat_group_share >= kMostlyFlat ? flat_steps_ + 1 : 0;
    if (flat_steps_ % kBetweenWarnings == kFirstWarning) {
      log::warn(
          "step {}: for {} steps, nearly every group's completions got equal rewards or were "
          "masked, which teaches nothing. Look at completions.jsonl: the prompts may be too easy "
          "or too hard, the completions cut off, or the reward too coarse",
          record_.step, flat_steps_);
    }
    record_.kl = policy.kl;
    if (passed_max_kl())
      log::warn("step {}: the KL from the reference is {:.3g}, past grpo.max_kl", record_.step,
                policy.kl);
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
    const auto watch = [&](SpikeDetector& detector, std::string_view what, double value) {
      if (const auto usual = detector.add(value)) {
        log::warn("step {}: the {} is {:.3g}, against {:.3g} lately. Its examples: {}",
                  metrics.step, what, value, *usual,
                  first_few(trainer_.objective().sources(metrics.step)));
      }
    };
    // GRPO's loss is near zero, and so is its gradient when groups are flat: neither is a
    // yardstick.
    if (!metrics.policy) watch(loss_spikes_, "loss", metrics.loss);
    if (!metrics.policy || metrics.policy->flat_group_share < 1)
      watch(gradient_spikes_, "gradient norm", metrics.grad_norm);
  }

  void give_up() {
    const std::int64_t skips = std::exchange(record_.consecutive_skips, 0);
    save_and_wait();
    team_.on_leader([&] { throw too_many(skips); });
  }

  Error too_many(std::int64_t skips) const {
    return Error(
        "{} steps in a row were not finite. None reached the weights, and the last good state is "
        "in {}. Look at the examples named above; if they are sound, resume with a lower "
        "optimizer.lr{}",
        skips, store_.path_of(record_.step).string(),
        recipe_.model.precision == Precision::fp16
            ? ", or start again in bf16 or fp32: this model may outgrow fp16"
            : "");
  }

  void save() {
    if (saved_step_ == record_.step) return;
    const Stopwatch held;
    if (team_.leads()) record_.inputs = start_.inputs.get();
    saver_.save(store_.path_of(record_.step), record_, journal_ ? journal_->metrics.text() : "",
                [store = store_, keep = recipe_.checkpoint.keep_last] {
                  if (keep) store.prune(*keep);
                });
    saved_step_ = record_.step;
    log::info("Saving step {}, which held training up for {:.2f}s", record_.step, held.seconds());
    since_update_ = {};
  }

  void save_and_wait() {
    save();
    team_.together([&] { saver_.wait(); });
  }

  const Trainer& trainer_;
  const Team& team_;
  const Recipe& recipe_;
  const StepSchedule& schedule_;
  CheckpointStore store_;
  Start start_;
  RunRecord record_;
  std::int64_t saved_step_;

  std::optional<Journal> journal_;
  Saver saver_;
  SpikeDetector loss_spikes_{3};
  SpikeDetector gradient_spikes_{10};
  std::int64_t flat_steps_ = 0;

  StopRequests stop_;
  std::exception_ptr failure_;

  Stopwatch since_update_;
  double slowest_step_ = 0;
  double seconds_to_save_;
};

}  // namespace

Stop run_steps(const Trainer& trainer, const Setup& setup, const MemoryPlan& memory,
               const RunFolder& folder, Start start) {
  return Loop(trainer, setup, memory, folder, std::move(start)).run();
}

}  // namespace ftune
