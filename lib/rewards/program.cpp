// Rewards that run in child processes.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <deque>
#include <future>
#include <mutex>
#include <thread>

#include "rewards/process.hpp"
#include "rewards/protocol.hpp"
#include "rewards/scorer.hpp"
#include "rewards/trust.hpp"
#include "support/log.hpp"
#include "support/stopwatch.hpp"

namespace ftune::rewards {
namespace {

constexpr std::chrono::duration<double> glance(0.05);  // How soon work is abandoned.

// One try at the groups that have no verdict yet, which the workers share out.
class Shift {
 public:
  Shift(std::span<const Group> all, std::span<std::optional<Verdict>> found, bool is_last)
      : groups(all), verdicts(found), is_last_(is_last) {}

  std::optional<std::size_t> take() {
    for (std::size_t index = next_++; index < groups.size() && !stop; index = next_++) {
      if (!verdicts[index]) return index;
    }
    return std::nullopt;
  }

  void fail(const Error& error) {
    const std::scoped_lock lock(mutex_);
    if (!failure) failure = error.what();
    if (is_last_) stop = true;
  }

  std::span<const Group> groups;
  std::span<std::optional<Verdict>> verdicts;
  std::atomic<bool> stop = false;
  std::optional<std::string> failure;  // The first.
  bool heeds_offers = true;            // Of concurrency.
  std::atomic<bool> was_crowded =
      false;  // Time ran out for calls that shared a process by such an offer.

 private:
  bool is_last_;
  std::atomic<std::size_t> next_ = 0;
  std::mutex mutex_;
};

// One process, which may have several requests at once, and replies to them in order.
class Worker {
 public:
  Worker(const RewardRecipe& reward, const Command& command)
      : reward_(&reward), command_(&command), process_(reward.name, reward, command) {}

  // Returns whether it is of further use.
  bool work(Shift& shift, Moment moment) {
    try {
      serve(shift, moment);
      return !shift.stop && !is_crowded_;
    } catch (const Error& error) {
      shift.fail(error);
      return false;
    }
  }

  void dismiss() { process_.dismiss(); }

 private:
  void serve(Shift& shift, Moment moment) {
    std::deque<std::size_t> asked;
    while (!shift.stop) {
      while (std::ssize(asked) < reward_->concurrency.value_or(shift.heeds_offers ? offered_ : 1)) {
        const std::optional<std::size_t> index = shift.take();
        if (!index) break;
        if (asked.empty() && has_replied_) refuse_a_second_line();
        process_.send(write_request(shift.groups[*index], moment));
        asked.push_back(*index);
      }
      const std::optional<std::string> line =
          asked.empty() ? std::nullopt : await(shift, asked.size());
      if (!line) return;
      const std::size_t index = asked.front();
      asked.pop_front();
      Reply reply = read_reply(*line, shift.groups[index].texts.size(), *command_);
      offered_ = reply.concurrency.value_or(offered_);
      if (reply.error)
        shift.fail(Error("{}", *reply.error));
      else
        shift.verdicts[index] = std::move(reply.verdict);
      has_replied_ = true;
    }
  }

  // It would be taken for the next reply, and every score after it would go to the wrong prompt.
  void refuse_a_second_line() {
    if (const std::optional<std::string> line = process_.receive(0))
      throw Error("it wrote a second line for one request: {}", excerpt(command_->conceal(*line)));
  }

  std::optional<std::string> await(Shift& shift, std::size_t asked) {
    for (const Stopwatch waited; !shift.stop && !is_crowded_;) {
      if (std::optional<std::string> line = process_.receive(glance.count())) return line;
      if (waited.seconds() < reward_->timeout_s) continue;
      if (asked == 1 || reward_->concurrency) process_.time_out(reward_->timeout_s);
      is_crowded_ = true;
      shift.was_crowded = true;
    }
    return std::nullopt;
  }

  const RewardRecipe* reward_;
  const Command* command_;
  std::int64_t offered_ = 1;  // How many requests it says that it can have at once.
  bool has_replied_ = false;
  bool is_crowded_ = false;
  Process process_;
};

class Program : public Scorer {
 public:
  explicit Program(RewardRecipe reward)
      : reward_(std::move(reward)), command_(reward_), workers_(reward_.workers) {}

  std::optional<std::vector<Verdict>> score(std::span<const Group> groups, Moment moment,
                                            const std::function<bool()>& abandon) override {
    std::vector<std::optional<Verdict>> found(groups.size());
    for (std::int64_t retry = 0;;) {
      Shift shift(groups, found, /*is_last=*/retry == reward_.retries);
      shift.heeds_offers = heeds_offers_;
      start_workers();
      share_out(shift, moment, abandon);
      if (shift.was_crowded) take_turns();
      if (!shift.failure && !shift.stop) {
        if (shift.was_crowded) continue;
        break;
      }
      // A scheduler's signal reaches every process of a job, and so may be what ended the program.
      if (abandon() || !shift.failure) return std::nullopt;
      if (retry == reward_.retries) throw Error("{}", *shift.failure);
      back_off(retry++, *shift.failure, abandon);
    }
    std::vector<Verdict> verdicts;
    verdicts.reserve(found.size());
    for (std::optional<Verdict>& verdict : found) verdicts.push_back(std::move(verdict).value());
    return verdicts;
  }

 private:
  // Calls may wait for one another, as at a lock, and `timeout_s` is for one alone.
  void take_turns() {
    heeds_offers_ = false;
    log::warn(
        "reward {}: several calls at once passed its timeout_s of {} s, so it starts again and "
        "gets "
        "one at a time. Its `concurrency` sets another number",
        reward_.name, reward_.timeout_s);
  }

  // All at once, so that they read the same version of the reward's files.
  void start_workers() {
    if (!workers_.front()) record_as_trusted(reward_);
    for (std::unique_ptr<Worker>& worker : workers_) {
      if (!worker) worker = std::make_unique<Worker>(reward_, command_);
    }
  }

  // A worker that broke, or may be in the middle of a request, is dismissed.
  void share_out(Shift& shift, Moment moment, const std::function<bool()>& abandon) {
    std::vector<std::future<bool>> are_of_use;
    are_of_use.reserve(workers_.size());
    for (const std::unique_ptr<Worker>& worker : workers_) {
      are_of_use.push_back(
          std::async(std::launch::async, &Worker::work, worker.get(), std::ref(shift), moment));
    }
    for (const std::future<bool>& done : are_of_use) {
      do {
        if (abandon()) shift.stop = true;
      } while (done.wait_for(glance) == std::future_status::timeout);
    }
    for (std::size_t i = 0; i < workers_.size(); ++i) {
      if (!are_of_use[i].get() || shift.stop) std::exchange(workers_[i], nullptr)->dismiss();
    }
  }

  void back_off(std::int64_t retry, std::string_view failure,
                const std::function<bool()>& abandon) const {
    const double seconds = std::min(std::exp2(retry), 60.0);
    log::warn("reward {} failed; retry {} of {} comes in {} s: {}", reward_.name, retry + 1,
              reward_.retries, seconds, failure);
    for (const Stopwatch waited; waited.seconds() < seconds && !abandon();)
      std::this_thread::sleep_for(glance);
  }

  RewardRecipe reward_;
  Command command_;
  std::vector<std::unique_ptr<Worker>> workers_;  // Null until they are needed.
  bool heeds_offers_ = true;
};

}  // namespace

std::unique_ptr<Scorer> make_program(const RewardRecipe& reward) {
  return std::make_unique<Program>(reward);
}

}  // namespace ftune::rewards
