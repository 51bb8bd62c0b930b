#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "recipe/recipe.hpp"
#include "report/run_files.hpp"
#include "report/sink.hpp"
#include "report/summary.hpp"

namespace ftune {

// All that is written for people about a run: its summary, report, loggers and model card. No
// result depends on these, so a failure is a warning, and nothing here throws.
class Reporter {
 public:
  Reporter(RunFiles run, Recipe recipe, RunSummary summary, const Past& past);
  Reporter(const Reporter&) = delete;
  Reporter& operator=(const Reporter&) = delete;
  // Without a call of `end`, the run has failed.
  ~Reporter() { end(RunState::failed); }

  // A line of metrics, once it is in the run's file.
  void add(std::string_view line);
  void set_best(std::int64_t step);
  // A table of the validation scores before training, at the best step and at the last, if any.
  std::string results() const;
  // The model card of `result`, which `metrics` led up to. `checks` is the text of verify.json.
  // It reads only what never changes, so any thread may call it.
  std::optional<std::string> card(const Path& result, const Path& metrics,
                                  std::string_view checks = "{}") const;
  // May wait for loggers.
  void end(RunState state);

 private:
  struct NamedSink {
    const char* name;
    std::unique_ptr<Sink> sink;
  };

  void record(RunState state) const;

  RunFiles run_;
  const Recipe recipe_;
  const RunSummary summary_;
  std::int64_t best_step_ = 0;
  std::vector<NamedSink> sinks_;
  bool ended_ = false;
};

}  // namespace ftune
