#include "run/trainer.hpp"

#include <utility>

#include <ATen/ops/stack.h>

#include "checkpoint/store.hpp"
#include "model/io/remainders.hpp"
#include "planner/engine_for.hpp"
#include "recipe/load.hpp"
#include "recipe/schedule.hpp"
#include "run/export_folder.hpp"
#include "run/probe.hpp"
#include "run/result.hpp"
#include "setup/row_repair.hpp"
#include "setup/token_checks.hpp"

namespace ftune {
namespace {

Usage usage_of(const Setup& setup) {
  const Datasets& data = setup.data;
  ResultSettings settings = settings_of(setup.source, setup.recipe, data);
  if (tunes_tower(setup.meta_model)) settings.trained_tower = true;
  return {std::move(settings),
          data.chat_template ? data.chat_template : setup.source.inheritance.chat_template};
}

Model starting_model(const Setup& setup, at::TensorOptions options, const Parallelism& parallelism,
                     const std::optional<Path>& checkpoint) {
  Model model = load_model(checkpoint ? setup.source.with_weights_of(*checkpoint) : setup.source,
                           options, Purpose::training, setup.recipe.seed, parallelism);
  if (const auto& repair = setup.recipe.embedding_row_repair; repair && !checkpoint)
    repair_embedding_rows(model, setup.source, *repair);
  return model;
}

static_assert(StoredRemainders::kFile == kOptimizerFile &&
              StoredRemainders::kPrefix == optim::kRemainderPrefix);

// The remainders were loaded with the weights.
void restore(const Optimizer& optimizer, const Path& file) {
  std::vector<NamedTensor> state = optimizer.state();
  std::erase_if(state, [](const NamedTensor& part) {
    return part.name.starts_with(optim::kRemainderPrefix);
  });
  restore_state(file, state);
}

}  // namespace

Trainer::Trainer(const Setup& setup, at::TensorOptions options, const World& world,
                 const MemoryPlan& memory, const std::optional<Path>& checkpoint)
    : setup_(&setup),
      model_(starting_model(setup, options, memory.parallelism(world), checkpoint)),
      optimizer_(model_.parameters, setup.recipe.optimizer, model_.parallelism),
      engine_(engine_for(setup, model_, memory)),
      objective_(make_objective(setup, engine_, checkpoint)),
      probe_(std::async(std::launch::deferred, probe_example, std::cref(setup))),
      usage_(std::async(std::launch::deferred, usage_of, std::cref(setup))) {
  engine_.follow([this] { return optimizer_.loss_scale(); });
  if (checkpoint) {
    restore(optimizer_, *checkpoint / kOptimizerFile);
  } else {
    check_tokens(setup, model_);
  }
}

void Trainer::look_ahead(std::int64_t step) const {
  if (model_.tower && std::exchange(looked_ahead_, step) != step &&
      step <= setup_->schedule.total_steps())
    objective_->look_ahead(engine_, step);
}

Trainer::Outcome Trainer::step(std::int64_t number, const std::function<bool()>& abandon) const {
  const double rate = learning_rate(setup_->recipe, number, setup_->schedule.total_steps());
  look_ahead(number + 1);
  StepLoss loss = objective_->accumulate(engine_, {number, optimizer_.loss_scale(), abandon});
  const optim::Verdict verdict = optimizer_.update(rate, loss.loss);
  look_ahead(number + 2);  // Now, while the device has work, rather than at the next step's start.
  // In one copy, since the device is idle until the host has them.
  const Tensor results = at::stack({loss.loss.to(verdict.applied.device()), verdict.gradient_norm,
                                    verdict.applied, verdict.lowered_scale})
                             .cpu();
  return {.metrics = {.step = number,
                      .loss = results[0].item<double>(),
                      .grad_norm = results[1].item<double>(),
                      .lr = rate,
                      .tokens = loss.tokens,
                      .target_tokens = loss.target_tokens,
                      .skipped = !results[2].item<bool>(),
                      .own = std::move(loss.metrics)},
          .lowered_scale = results[3].item<bool>(),
          .completions = std::move(loss.completions)};
}

OutputFolder Trainer::export_files() const {
  return ftune::export_files(model_, setup_->source, usage_.get(), Copy::values);
}

OutputFolder Trainer::checkpoint_files(const RunRecord& record, const std::string& metrics) const {
  OutputFolder files = ftune::export_files(model_, setup_->source, usage_.get(), Copy::masters);
  const Example& example = probe_.get();
  files.insert(files.end(),
               {state_file(kOptimizerFile, optimizer_.state()),
                probe_file({example, engine_.logits(pack({&example, 1}, model_.device()))}),
                {std::string(kRecordFile), record_text(record)},
                {std::string(kRecipeFile), to_yaml(setup_->recipe)},
                {std::string(kMetricsFile), metrics}});
  for (OutputFile& file : objective_->state_files(record.step)) files.push_back(std::move(file));
  return files;
}

}  // namespace ftune
