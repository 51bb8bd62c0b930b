// Rewards that run in child processes.
#include <atomic>
#include <chrono>
#include <deque>
#include <future>

#include <fmt/ranges.h>

#include "rewards/command.hpp"
#include "rewards/protocol.hpp"
#include "rewards/scorer.hpp"
#include "rewards/trust.hpp"
#include "support/child.hpp"
#include "support/log.hpp"
#include "support/stopwatch.hpp"
#include "text/utf8.hpp"

namespace ftune::rewards {
namespace {

constexpr std::chrono::duration<double> glance(0.05);  // How soon work is abandoned.

// One process of a reward's program.
class Worker {
 public:
  Worker(const RewardRecipe& reward, const Command& command)
      : command_(&command),
        name_(reward.name),
        timeout_(reward.timeout_s),
        process_(command.words(), [this](std::string_view line) { note_printed(line); }) {}

  // Nothing if `stop` is set first. Unless it gives a verdict, the worker is of no further use.
  std::optional<Verdict> judge(const Group& group, Moment moment, const std::atomic<bool>& stop) {
    last_lines_.clear();
    lines_printed_ = 0;
    // It would be taken for the reply, and every score after it would go to the wrong prompt.
    if (const auto line = has_replied_ ? process_.receive(0) : std::nullopt) {
      throw Error("it wrote a second line for one request: {}", excerpt(command_->conceal(*line)));
    }
    process_.send(write_request(group, moment));
    for (const Stopwatch waited; !stop;) {
      if (const std::optional<std::string> line = process_.receive(glance.count())) {
        has_replied_ = true;
        return read_reply(*line, group.texts.size(), *command_);
      }
      if (process_.ending()) throw Error("it {}{}", *process_.ending(), last_words());
      if (waited.seconds() < timeout_) continue;
      process_.terminate();  // Which makes Python print where it was.
      throw Error("it gave no reply within its timeout_s of {} s{}", timeout_, last_words());
    }
    return std::nullopt;
  }

  void terminate() {
    lines_printed_ = most_logged + 1;  // Where it was is of no interest.
    process_.terminate();
  }

 private:
  static constexpr std::int64_t most_logged = 200;  // For one request.
  static constexpr std::size_t most_kept = 40;

  void note_printed(std::string_view bytes) {
    std::string line = utf8::repair(command_->conceal(bytes));
    if (lines_printed_ < most_logged) log::info("{}: {}", name_, line);
    if (lines_printed_ == most_logged) log::info("{}: (further lines are left out)", name_);
    ++lines_printed_;
    if (last_lines_.size() == most_kept) last_lines_.pop_front();
    last_lines_.push_back(std::move(line));
  }

  std::string last_words() const {
    if (last_lines_.empty()) return "";
    return fmt::format(". It last printed:\n{}", fmt::join(last_lines_, "\n"));
  }

  const Command* command_;
  std::string name_;
  double timeout_;
  bool has_replied_ = false;
  std::int64_t lines_printed_ = 0;
  std::deque<std::string> last_lines_;
  ChildProcess process_;  // Last, since it still prints while it ends.
};

class Program : public Scorer {
 public:
  explicit Program(RewardRecipe reward) : reward_(std::move(reward)), command_(reward_) {}

  std::optional<std::vector<Verdict>> score(std::span<const Group> groups, Moment moment,
                                            const std::function<bool()>& abandon) override {
    try {
      if (workers_.empty()) start();
      if (auto verdicts = share_out(groups, moment, abandon)) return verdicts;
    } catch (const Error&) {
      dismiss();
      // A scheduler's signal reaches every process of a job, and so may be what ended the program.
      if (!abandon()) throw;
    }
    dismiss();
    return std::nullopt;
  }

 private:
  // All at once, so that they read the same version of the reward's files.
  void start() {
    record_as_trusted(reward_);
    try {
      while (std::ssize(workers_) < reward_.workers) workers_.emplace_back(reward_, command_);
    } catch (const Error& error) {
      if (reward_.type == RewardType::command) throw Error("{}", command_.conceal(error.what()));
      throw Error("{}. Name a Python with its `python` key, or FTUNE_PYTHON", error.what());
    }
  }

  // Some may be in the middle of a request, so the next call starts afresh.
  void dismiss() {
    for (Worker& worker : workers_) worker.terminate();
    workers_.clear();
  }

  std::optional<std::vector<Verdict>> share_out(std::span<const Group> groups, Moment moment,
                                                const std::function<bool()>& abandon) {
    std::vector<Verdict> verdicts(groups.size());
    std::atomic<std::size_t> next = 0;
    std::atomic<bool> stop = false;
    const auto work = [&](Worker& worker) {
      try {
        for (std::size_t i = next++; i < groups.size() && !stop; i = next++) {
          if (auto verdict = worker.judge(groups[i], moment, stop))
            verdicts[i] = *std::move(verdict);
        }
      } catch (const Error&) {
        stop = true;
        throw;
      }
    };
    std::vector<std::future<void>> shifts;
    shifts.reserve(workers_.size());
    for (Worker& worker : workers_) {
      shifts.push_back(std::async(std::launch::async, work, std::ref(worker)));
    }
    for (std::future<void>& shift : shifts) {
      do {
        if (abandon()) stop = true;
      } while (shift.wait_for(glance) == std::future_status::timeout);
      shift.get();
    }
    if (stop) return std::nullopt;
    return verdicts;
  }

  RewardRecipe reward_;
  Command command_;
  std::deque<Worker> workers_;  // They can't be moved.
};

}  // namespace

std::unique_ptr<Scorer> make_program(const RewardRecipe& reward) {
  return std::make_unique<Program>(reward);
}

}  // namespace ftune::rewards
