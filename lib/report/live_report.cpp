#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>

#include "report/html.hpp"
#include "report/sinks.hpp"
#include "support/error.hpp"
#include "support/log.hpp"
#include "support/stopwatch.hpp"

namespace ftune {
namespace {

constexpr double kLeastPauseSeconds = 5;
constexpr double kPausePerSecondOfWork = 100;

class LiveReport : public Sink {
 public:
  explicit LiveReport(RunFiles run)
      : run_(std::move(run)), thread_([this](const std::stop_token& stop) { follow(stop); }) {}

  void add(const Scalars& /*scalars*/) override {
    const std::scoped_lock lock(mutex_);
    if (!std::exchange(stale_, true)) wake_.notify_one();
  }

  void end(RunState /*state*/) override {
    thread_.request_stop();
    thread_.join();
    refresh(/*live=*/false);
  }

 private:
  void follow(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (wake_.wait(lock, stop, [this] { return stale_; }) && !stop.stop_requested()) {
      stale_ = false;
      lock.unlock();
      const Stopwatch work;
      refresh(/*live=*/true);
      const std::chrono::duration<double> pause(
          std::max(kLeastPauseSeconds, kPausePerSecondOfWork * work.seconds()));
      lock.lock();
      wake_.wait_for(lock, stop, pause, [] { return false; });
    }
  }

  // A failure may pass, as a full disk does, so it is mentioned once and tried again.
  void refresh(bool live) {
    try {
      if (is_other_than_report(run_.report()))
        throw Error("{} is now another file", run_.report().string());
      write_file(run_.report(), html_report({&run_, 1}, live));
    } catch (const std::exception& failure) {
      if (!std::exchange(warned_, true))
        log::warn("the report is not up to date: {}. The run goes on", failure.what());
    }
  }

  RunFiles run_;
  bool warned_ = false;
  std::mutex mutex_;
  std::condition_variable_any wake_;
  bool stale_ = false;
  std::jthread thread_;  // Last, so that it ends before what it uses.
};

}  // namespace

std::unique_ptr<Sink> live_report(const RunFiles& run) { return std::make_unique<LiveReport>(run); }

}  // namespace ftune
