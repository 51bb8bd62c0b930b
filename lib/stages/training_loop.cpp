#include "stages/training_loop.hpp"

#include <algorithm>
#include <span>
#include <utility>

#include <fmt/ranges.h>

#include "checkpoint/writer.hpp"
#include "engine/guard.hpp"
#include "report/progress.hpp"
#include "support/error.hpp"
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

class Loop {
 public:
  Loop(const Trainer& trainer, const Setup& setup, const MemoryPlan& memory,
       const RunFolder& folder, Start start)
      : trainer_(trainer),
        recipe_(setup.recipe),
        schedule_(setup.schedule),
        store_(folder.checkpoints()),
        start_(std::move(start)),
        record_(start_.record),
        saved_step_(start_.saved_step),
        metrics_(folder.metrics(), start_.metrics),
        progress_(schedule_.total_steps(), recipe_.step_scheduler.log_every_steps),
        writer_(memory.save_buffer, trainer.engine().model().device()),
        seconds_to_save_(static_cast<double>(memory.checkpoint) / kSlowDiskBytesPerSecond) {}

  Stop run() {
    const StopRequests stop;
    while (!finished() && !stop.signal() && !out_of_time()) {
      take_step();
      if (record_.consecutive_skips >= recipe_.guard.max_consecutive_skips) give_up();
      if (take_save_request() ||
          schedule_.is_due(recipe_.step_scheduler.ckpt_every_steps, record_.step))
        save();
      writer_.check();
    }
    save_and_wait();
    return {finished(), stop.signal()};
  }

 private:
  static constexpr double kSlowDiskBytesPerSecond = 100e6;

  bool finished() const { return record_.step >= schedule_.total_steps(); }

  // Leaves room for the slowest step so far, for a save that may be under way, and for the last.
  bool out_of_time() const {
    const std::optional<double> minutes = recipe_.step_scheduler.max_minutes;
    return minutes && slowest_step_ > 0 &&
           start_.since_launch.seconds() + 2 * (slowest_step_ + seconds_to_save_) > 60 * *minutes;
  }

  void take_step() {
    const Stopwatch whole;
    auto [metrics, lowered_scale] = update();
    metrics.tokens_per_s = static_cast<double>(metrics.tokens) / since_update_.seconds();
    record_.step = metrics.step;
    if (lowered_scale) {
      log::info("step {}: a gradient overflowed fp16, so the loss scale is now {}", metrics.step,
                trainer_.optimizer().loss_scale().item<double>());
    } else if (metrics.skipped) {
      ++record_.consecutive_skips;
      report_fault(metrics);
    } else {
      record_.consecutive_skips = 0;
      report_spikes(metrics);
    }
    if (schedule_.is_due(recipe_.step_scheduler.val_every_steps, metrics.step)) {
      metrics.val_loss = trainer_.objective().validate(trainer_.engine());
    }
    record_.val_loss = metrics.val_loss;

    since_update_ = {};
    metrics.peak_memory_bytes = peak_memory(trainer_.engine().model().device());
    metrics_.add(metrics);
    progress_.show(metrics);
    slowest_step_ = std::max(slowest_step_, whole.seconds());
  }

  Trainer::Outcome update() {
    try {
      return trainer_.step(record_.step + 1);
    } catch (const c10::OutOfMemoryError&) {
      save_and_wait();
      throw;
    }
  }

  void report_fault(const StepMetrics& metrics) const {
    const auto faults = trainer_.objective().find_faults(
        trainer_.engine(), {metrics.step, trainer_.optimizer().loss_scale()});
    if (faults.empty()) {
      log::warn(
          "step {} was skipped: each example alone is finite, but their sum or the update at a "
          "rate of {} is not. Its examples: {}",
          metrics.step, metrics.lr, first_few(trainer_.objective().sources(metrics.step)));
      return;
    }
    std::vector<std::string> sources;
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
    watch(loss_spikes_, "loss", metrics.loss);
    watch(gradient_spikes_, "gradient norm", metrics.grad_norm);
  }

  [[noreturn]] void give_up() {
    const std::int64_t skips = std::exchange(record_.consecutive_skips, 0);
    save_and_wait();
    throw Error(
        "{} steps in a row were not finite. None reached the weights, and the last good state is "
        "in {}. Look at "
        "the examples named above; if they are sound, resume with a lower optimizer.lr{}",
        skips, store_.path_of(record_.step).string(),
        recipe_.model.precision == Precision::fp16
            ? ", or start again in bf16 or fp32: this model may outgrow fp16"
            : "");
  }

  void save() {
    if (saved_step_ == record_.step) return;
    const Stopwatch held;
    record_.inputs = start_.inputs.get();
    writer_.save(store_.path_of(record_.step), trainer_.checkpoint_files(record_, metrics_.text()),
                 [store = store_, keep = recipe_.checkpoint.keep_last] {
                   if (keep) store.prune(*keep);
                 });
    saved_step_ = record_.step;
    log::info("Saving step {}, which held training up for {:.2f}s", record_.step, held.seconds());
    since_update_ = {};
  }

  void save_and_wait() {
    save();
    writer_.wait();
  }

  const Trainer& trainer_;
  const Recipe& recipe_;
  const StepSchedule& schedule_;
  CheckpointStore store_;
  Start start_;
  RunRecord record_;
  std::int64_t saved_step_;

  MetricsFile metrics_;
  Progress progress_;
  CheckpointWriter writer_;
  SpikeDetector loss_spikes_{3};
  SpikeDetector gradient_spikes_{10};

  Stopwatch since_update_;
  double slowest_step_ = 0;
  double seconds_to_save_;
};

}  // namespace

Stop train(const Trainer& trainer, const Setup& setup, const MemoryPlan& memory,
           const RunFolder& folder, Start start) {
  return Loop(trainer, setup, memory, folder, std::move(start)).run();
}

}  // namespace ftune
