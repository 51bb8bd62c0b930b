#include "report/reporter.hpp"

#include <utility>

#include "report/model_card.hpp"
#include "report/results.hpp"
#include "report/sinks.hpp"
#include "support/log.hpp"

namespace ftune {
namespace {

template <typename Work>
bool attempt(std::string_view name, const Work& work) {
  try {
    work();
    return true;
  } catch (const std::exception& failure) {
    log::warn("{} failed, which doesn't affect the run: {}", name, failure.what());
    return false;
  }
}

void clear_earlier_run(const RunFiles& run) {
  std::vector<Path> files = event_files(run);
  files.insert(files.end(), {run.report(), run.wandb_id()});
  for (const Path& file : files) {
    if (is_regular_file(file)) std::filesystem::remove(file);
  }
}

}  // namespace

Reporter::Reporter(RunFiles run, Recipe recipe, RunSummary summary, const Past& past)
    : run_(std::move(run)), recipe_(std::move(recipe)), summary_(std::move(summary)) {
  if (!past.in_this_folder) attempt("clearing earlier reports", [&] { clear_earlier_run(run_); });
  record(RunState::training);
  const auto open = [&](const char* name, const auto& make) {
    attempt(name, [&] { sinks_.push_back({name, make()}); });
  };
  open("the report", [&] { return live_report(run_); });
  for (const Logger logger : recipe_.logging.report_to) {
    if (logger == Logger::tensorboard) {
      open("logging to TensorBoard", [&] { return tensorboard_sink(run_, past); });
    } else {
      open("logging to W&B", [&] { return wandb_sink(run_, past, recipe_); });
    }
  }
}

void Reporter::add(std::string_view line) {
  std::erase_if(sinks_, [&](const NamedSink& named) {
    return !attempt(named.name, [&] {
      for (const Scalars& scalars : scalars_in(line)) named.sink->add(scalars);
    });
  });
}

void Reporter::set_best(std::int64_t step) {
  best_step_ = step;
  record(RunState::training);
}

std::string Reporter::results() const {
  std::string table;
  attempt("the results", [&] {
    table = results_table(results_of(read_history(run_.metrics()), read_json(run_.summary())));
  });
  return table;
}

std::optional<std::string> Reporter::card(const Path& result, const Path& metrics,
                                          std::string_view checks) const {
  std::optional<std::string> text;
  attempt("the model card",
          [&] { text = model_card(result, recipe_, summary_, read_history(metrics), checks); });
  return text;
}

void Reporter::end(RunState state) {
  if (std::exchange(ended_, true)) return;
  record(state);
  for (const NamedSink& named : sinks_) attempt(named.name, [&] { named.sink->end(state); });
  sinks_.clear();
}

void Reporter::record(RunState state) const {
  attempt("the summary", [&] {
    RunSummary summary = summary_;
    summary.best_step = best_step_;
    write_summary(run_.summary(), summary, state, recipe_);
  });
}

}  // namespace ftune
