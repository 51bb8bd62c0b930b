// The other side of scripts/bridges/wandb_logger.py, which describes the lines.
#include <random>

#include "report/shareable.hpp"
#include "report/sinks.hpp"
#include "support/child.hpp"
#include "support/error.hpp"
#include "support/json.hpp"
#include "support/log.hpp"
#include "support/stopwatch.hpp"

namespace ftune {

extern const char* const kWandbBridge;

namespace {

constexpr double kSecondsToFinish = 60;
constexpr double kSecondsAfterFailure = 10;  // The error is shown only after this.

std::string new_id() {
  std::random_device entropy;
  return fmt::format("{:08x}{:08x}", entropy(), entropy());
}

class WandbClient : public Sink {
 public:
  WandbClient(const RunFiles& run, const Past& past, const Recipe& recipe)
      : child_(python_command(python_program(), kWandbBridge), [this](std::string_view line) {
          if (!line.empty()) last_printed_ = line;
        }) {
    const std::string earlier = exists(run.wandb_id()) ? read_file(run.wandb_id()) : "";
    std::map<std::string, std::string> settings = recipe.logging.wandb;
    const std::string id =
        settings.try_emplace("id", earlier.empty() ? new_id() : earlier).first->second;
    send_json({{"folder", absolute(run.path()).string()},
               {"name", run.name()},
               {"settings", settings},
               {"recipe", shareable_yaml(recipe)}});
    if (id == earlier) return;
    create_directories(run.wandb_id().parent_path());
    write_file(run.wandb_id(), id);
    for (const Scalars& scalars : past.steps()) send(scalars);
  }

  void add(const Scalars& scalars) override {
    send(scalars);
    listen(0);
    if (child_.ending()) fail();
  }

  void end(RunState state) override {
    const bool failed = state == RunState::failed;
    send_json({{"exit_code", failed ? 1 : 0}});
    const double patience = failed ? kSecondsAfterFailure : kSecondsToFinish;
    const Stopwatch waited;
    for (int second = 1; !child_.ending() && waited.seconds() < patience; ++second) {
      if (second == 4) log::info("Waiting up to {}s for W&B to finish", patience);
      listen(1);
    }
    if (!child_.ending())
      throw Error("it didn't finish in {}s. `wandb sync` sends what it has kept", patience);
    if (!finished_) fail();
  }

 private:
  void send_json(const Json& message) {
    child_.send(message.dump(-1, ' ', true, Json::error_handler_t::replace));
  }

  void send(const Scalars& scalars) {
    Json values{{"step", scalars.step}};
    for (const auto& [name, value] : scalars.values) values[name] = value;
    send_json({{"log", values}});
  }

  void listen(double seconds) {
    for (auto line = child_.receive(seconds); line; line = child_.receive(0)) {
      if (*line == "finished") {
        finished_ = true;
      } else {
        log::info("W&B: {}", *line);
      }
    }
  }

  [[noreturn]] void fail() const {
    throw Error("{} {}{}{}", python_program(), child_.ending().value(),
                last_printed_.empty() ? "" : ": ", last_printed_);
  }

  std::string last_printed_;
  bool finished_ = false;
  ChildProcess child_;  // Last, since its listener runs until it has ended.
};

}  // namespace

std::unique_ptr<Sink> wandb_sink(const RunFiles& run, const Past& past, const Recipe& recipe) {
  return std::make_unique<WandbClient>(run, past, recipe);
}

}  // namespace ftune
