#include <algorithm>
#include <cmath>
#include <ctime>
#include <fstream>
#include <iostream>

#include <unistd.h>

#include "objectives/objective.hpp"
#include "planner/engine_for.hpp"
#include "recipe/sources.hpp"
#include "run/ranks.hpp"
#include "run/result.hpp"
#include "run/trained.hpp"
#include "run/validator.hpp"
#include "stages/commands.hpp"
#include "support/error.hpp"
#include "support/json.hpp"
#include "support/log.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

// An adapter runs on its own base, unless the command line names another, or its own is gone.
ModelRecipe model_under(const Path& result, ModelRecipe model, Overrides overrides) {
  const auto is_typed = [&](std::string_view key) {
    return std::ranges::any_of(overrides,
                               [&](const std::string& word) { return word.starts_with(key); });
  };
  if (!peft::is_adapter(result)) {
    // The recipe's is for its base, and a merged model has been through that.
    if (!is_typed("--model.quantization")) model.quantization = Quantization::automatic;
    return model;
  }
  if (is_typed("--model.name")) return model;
  const peft::Base own = public_name(peft::read_base(result));
  const bool is_gone =
      own.name.empty() || (own.name.starts_with('/') && !is_directory(Path(own.name)));
  if (is_gone || own.name == model.name || own == public_name({model.name, model.revision}))
    return model;
  log::info("Using the adapter's own base, {}", own.name);
  model.name.clear();
  return model;
}

bool holds_replies(const Path& file) {
  if (!is_regular_file(file)) return false;
  std::string line;
  std::getline(std::ifstream(file), line);
  const Json first = Json::parse(line, nullptr, /*allow_exceptions=*/false);
  return is_empty(file) || (first.contains("expected") && first.contains("finish_reason") &&
                            first.contains("scores") && !first.contains("step"));
}

void check_destination(const Path& file, const Recipe& recipe) {
  if (recipe.evaluation.metrics.empty()) {
    throw InputError(
        "--to: the recipe has no evaluation.metrics, so there are no replies. Pass "
        "--evaluation.metrics '[{{type: exact_match}}]', or another reward");
  }
  const Path folder = absolute(file).parent_path();
  if (!file.has_filename() || !is_directory(folder) || access(folder.c_str(), W_OK) != 0)
    throw InputError("--to: {} is not a file in a folder that can be written to", file.string());
  if (!exists(file) && !is_symlink(file)) return;
  const auto is_read = [&](const DatasetRecipe& source) {
    return std::ranges::any_of(source.path, [&](const Path& data) {
      return data.is_absolute() && equivalent(data, file);
    });
  };
  if (!holds_replies(file) || std::ranges::any_of(all_sources(recipe), is_read)) {
    throw InputError(
        "--to: {} exists, and is not just the replies of an earlier eval. Choose another name",
        file.string());
  }
}

// Any other fraction may have rows that the model was trained on.
void require_runs_split(const Datasets& data, const RunsValidation& run, const Path& folder) {
  if (data.held_out_rows.empty() || data.held_out_rows == run.held_out_rows) return;
  if (run.held_out_rows.empty()) {
    throw InputError(
        "validation_dataset.fraction: {0} has no record of a fraction that its run held out, so it "
        "may have been trained on these rows. Pass other rows as --validation_dataset.path FILE; "
        "or if it never saw these, pass --model.name {0} --lora=false in place of --ckpt",
        folder.string());
  }
  throw InputError(
      "validation_dataset.fraction: these are not the rows that the run of {} held out, so it may "
      "have been trained on them. Use the run's data, seed, fraction and length limit{}, or pass "
      "other rows as --validation_dataset.path FILE",
      folder.string(), run.split_by() == SplitBy::tokens ? ", and its wording" : "");
}

// The result that a recipe starts from, if it names one on this machine.
std::optional<Trained> result_named_by(const ModelRecipe& model) {
  const Path folder = model.adapter.value_or(model.name);
  if (!folder.is_absolute()) return std::nullopt;
  try {
    return find_trained(folder);
  } catch (const InputError&) {
    return Trained{.model = folder};  // A checkpoint that has lost its state is still a model.
  }
}

bool shares_rows(const DatasetRecipe& first, const DatasetRecipe& second) {
  for (const DatasetRecipe& one : sources_in(first)) {
    for (const DatasetRecipe& other : sources_in(second)) {
      if (one.subset == other.subset && one.split == other.split &&
          std::ranges::find_first_of(one.path, other.path) != one.path.end())
        return true;
    }
  }
  return false;
}

// A recipe may well start from a result and bring other rows, so only its run's own are refused.
void check_split_for_named(const Datasets& data, const RunsValidation& run, const Trained& named,
                           bool has_runs_rows) {
  if (data.held_out_rows.empty() || data.held_out_rows == run.held_out_rows) return;
  if (has_runs_rows) {
    throw InputError(
        "validation_dataset.fraction: {} was trained on this data set, and these are not the rows "
        "that its run held out. Use the run's seed, fraction and length limit, or pass other rows "
        "as --validation_dataset.path FILE",
        named.model.string());
  }
  if (!run.held_out_rows.empty()) {
    log::warn(
        "validation_dataset.fraction: the run of {} held out other rows. If it was trained on "
        "these, the scores are too good",
        named.model.string());
  }
}

void require_scores(const std::vector<NamedValue>& values, const Setup& setup) {
  if (!std::isfinite(values.front().value)) {
    throw Error("there is no {}: {}", values.front().field,
                setup.rewards
                    ? "no reward gave a score to any completion"
                    : "the model's loss isn't finite. Check its weights, and model.precision");
  }
  for (const auto& [field, value] : std::span(values).last(setup.metrics.size())) {
    if (std::isnan(value)) throw Error("there is no {}: it gave a score to no reply", field);
  }
}

void print(const std::vector<NamedValue>& values, bool json) {
  Json all = Json::object();
  std::string lines;
  for (const auto& [field, value] : values) {
    all[field] = value;
    lines += fmt::format("{} {:.6f}\n", field, value);
  }
  std::cout << (json ? all.dump() + '\n' : printable(lines));
}

void eval_on_rank(Job& job, const Recipe& recipe, const EvalRequest& request, Overrides overrides) {
  const std::optional<Path>& folder = request.trained;
  if (request.to) job.world().on_leader([&] { check_destination(*request.to, recipe); });
  const auto trained = folder ? std::optional(find_trained(*folder, job.world())) : std::nullopt;
  const at::TensorOptions options = start_ranks(job, recipe);
  const World& world = job.world();
  const std::time_t now = world.largest(std::time(nullptr));
  const auto setup = set_up(world, [&] {
    const ModelSource source =
        trained ? find_result(*trained, model_under(trained->model, recipe.model, overrides))
                : find_model(recipe.model, recipe.lora);
    const std::optional<Trained> result = trained ? trained : result_named_by(recipe.model);
    const RunsValidation run = result ? validation_of(*result) : RunsValidation();
    const bool has_runs_rows =
        result && (trained || shares_rows(result->recipe().dataset, recipe.dataset));
    const RunsValidation followed = has_runs_rows ? run : RunsValidation();
    Setup made(recipe, options.dtype().toScalarType(), source, Purpose::inference,
               followed.date.value_or(now), world, {}, followed.split_by());
    if (folder) {
      require_runs_split(made.data, run, *folder);
    } else if (result) {
      check_split_for_named(made.data, run, *result, has_runs_rows);
    }
    return made;
  });
  const MemoryPlan memory = settle_memory(*setup, options, world);
  const Model model = load_model(setup->source, options, Purpose::inference, recipe.seed,
                                 memory.parallelism(world));

  const Engine engine = engine_for(*setup, model, memory);
  const auto saved =
      trained ? std::optional(trained->checkpoint.value_or(trained->model)) : std::nullopt;
  const auto objective = make_objective(*setup, engine, saved);
  const auto [values, replies] =
      Validator(*setup, engine, *objective).run({}, /*names_step=*/false);
  if (!world.leads()) return;
  if (request.to) write_file(weakly_canonical(absolute(*request.to)), replies);
  require_scores(values, *setup);
  print(values, request.json);
}

}  // namespace

void eval(const Recipe& recipe, const EvalRequest& request, Overrides overrides) {
  if (!recipe.validation_dataset) {
    throw InputError(
        "the recipe has no validation_dataset. Add one, or pass "
        "--validation_dataset.path FILE");
  }
  Job::run([&](Job& job) { eval_on_rank(job, recipe, request, overrides); });
}

}  // namespace ftune
