#include "run/continuity.hpp"

#include <algorithm>
#include <chrono>
#include <iterator>
#include <map>
#include <set>

#include <ATen/Version.h>
#include <fmt/ranges.h>
#include <torch/headeronly/version.h>

#include "checkpoint/format_1.hpp"
#include "checkpoint/manifest.hpp"
#include "recipe/load.hpp"
#include "recipe/reward_list.hpp"
#include "recipe/scores.hpp"
#include "recipe/sources.hpp"
#include "rewards/trust.hpp"
#include "run/patience.hpp"
#include "run/result.hpp"
#include "support/error.hpp"
#include "support/hash.hpp"
#include "support/log.hpp"
#include "support/strings.hpp"
#include "tensor/device.hpp"
#include "tools/agent.hpp"

namespace ftune {
namespace {

constexpr const char* kTemplateFact = "chat template";
constexpr const char* kTrainingFact = "training examples";
constexpr const char* kAdapterFact = "adapter that the run began with";
constexpr const char* kProcessorFact = "image processor";
constexpr const char* kMetricFact = "task metric that chooses the best step";
constexpr std::string_view kRewardFile = "reward file ";
constexpr std::string_view kToolFile = "tool file ";

// Of their contents alone, so that the files may move.
std::string hash_of(std::vector<Path> files) {
  std::erase_if(files, [](const Path& file) { return !exists(file); });
  Hash all;
  for (const std::string& one : hash_files(files)) all.add(one);
  return all.hex();
}

std::vector<Path> weight_files(const ModelSource& source) {
  if (source.random_weights) return {};
  const TensorFiles weights = source.base_weights();
  std::set<Path> files;
  for (const std::string& name : weights.names()) files.insert(weights.file_of(name));
  return {files.begin(), files.end()};
}

// All that its distribution depends on.
std::vector<Path> teacher_files(const std::optional<ModelSource>& teacher) {
  if (!teacher) return {};
  std::vector<Path> files = weight_files(*teacher);
  files.push_back(teacher->base_folder / "config.json");
  if (const auto& adapter = teacher->adapter)
    files.insert(files.end(), {*adapter / peft::kConfigFile, *adapter / peft::kWeightsFile});
  return files;
}

// Weights decide which examples an epoch has.
std::string training_fingerprint(const Setup& setup) {
  const Dataset& train = setup.data.train;
  const std::vector<std::int64_t> sizes = train.source_sizes();
  std::string weights;
  for (std::size_t i = 0; const DatasetRecipe& source : setup.recipe.dataset.sources) {
    if (source.weight != 1) weights += fmt::format(" {}:{}*{}", i, sizes[i], source.weight);
    ++i;
  }
  return weights.empty() ? train.fingerprint() : Hash().add(train.fingerprint() + weights).hex();
}

// All that the deciding score depends on, if that is a task metric.
std::optional<std::string> metric_fingerprint(const Setup& setup) {
  const std::string deciding = deciding_score(setup.recipe).field;
  for (std::size_t i = 0; i < setup.metrics.size(); ++i) {
    RewardRecipe metric = setup.recipe.evaluation.metrics[i];
    if (score_of(metric).field != deciding) continue;
    // Files may move, and their hashes stand for them.
    metric.file = metric.file.filename();
    for (std::string& word : metric.run) {
      if (word.starts_with('/')) word = Path(word).filename();
    }
    Hash hash;
    hash.add(fmt::format("{} {} {}", recipe::metric_list().write({metric}), setup.max_new_tokens(),
                         setup.data.questions.value().fingerprint()));
    for (const auto& [file, contents] : setup.metrics[i]->file_hashes()) hash.add(contents);
    return hash.hex();
  }
  return std::nullopt;
}

std::string value_of(const Facts& facts, const std::string& name) {
  const auto found = std::ranges::find(facts, name, &Facts::value_type::first);
  return found == facts.end() ? "none" : found->second;
}

bool is_under(const std::string& key, std::initializer_list<std::string_view> prefixes) {
  return std::ranges::any_of(prefixes,
                             [&](std::string_view prefix) { return key.starts_with(prefix); });
}

bool bears_on_scores(const std::string& fact) {
  return fact == kValidationFact || fact == kMetricFact || fact.starts_with(kRewardFile) ||
         fact.starts_with(kToolFile);
}

// The run that saved a checkpoint.
struct Earlier {
  Path checkpoint;
  Recipe recipe;
  RunRecord record;
};

[[noreturn]] void refuse_finished(std::string_view change) {
  throw InputError(
      "{}, but the run has no step left, so its result is not that of this recipe. Train on with a "
      "higher step_scheduler.max_steps or num_epochs, or after an early stop evaluation.patience; "
      "or start from the recipe again, without resuming, in another output_dir or with "
      "--overwrite",
      change);
}

// Where an input lies doesn't count, since its hash does.
bool leaves_steps_alike(const std::string& key, const ObjectiveDeclaration& objective) {
  return is_under(key, {"checkpoint", "guard", "memory", "verify", "validation_dataset", "device",
                        "dataset.path", "dataset.sources", "evaluation.patience", "model.name",
                        "model.revision", "model.adapter", "distributed", "dist_env", "logging",
                        "step_scheduler.local_batch_size", "dataset.too_long"}) ||
         key.ends_with("_every_steps") || key.ends_with("max_minutes") ||
         key == objective.limit.key || key.ends_with(".teacher") ||
         key.ends_with(".teacher_revision");
}

void require_same_objective(const Recipe& before, const Recipe& after) {
  const ObjectiveDeclaration was = objective_of(before);
  const ObjectiveDeclaration now = objective_of(after);
  if (was.name != now.name) {
    throw InputError(
        "a run can't turn from {} to {}. Start a new one, with this one's result as model.name",
        was.title, now.title);
  }
  if (was.reference != ReferenceUse::never || now.reference == ReferenceUse::never) return;
  std::vector<std::string> keys;
  for (const RecipeChange& change : differences(before, after)) {
    if (change.key.starts_with(now.name)) keys.push_back(change.key);
  }
  throw InputError(
      "the changes to {} need the model as the run began, which the run didn't keep. Leave them "
      "out, or start a new run",
      fmt::join(keys, ", "));
}

void check_overrides(const Recipe& before, const Recipe& after, bool no_step_left) {
  require_same_objective(before, after);
  for (const auto& [key, old_value, new_value] : differences(before, after)) {
    // Format 1 holds a reward's variables expanded, and they may be secrets.
    const std::string change = key.ends_with(".rewards") ? key + " changed"
                                                         : fmt::format("{} was {} and is now {}",
                                                                       key, old_value, new_value);
    const bool shapes_state =
        key == "lora" || key == "mtp" || key.starts_with("embedding_row_repair") ||
        is_under(key, {"lora.rank", "lora.targets", "lora.exclude", "lora.also_train",
                       "lora.moe_rank_scaling", "model.add_tokens", "optimizer.name",
                       "model.precision", "model.random_weights", "model.unfreeze"}) ||
        (key == "seed" && after.model.random_weights);
    if (shapes_state) {
      throw InputError(
          "{}, which the saved state can't follow. Leave it as it was, or start a new run", change);
    }
    if (key == "output_dir") continue;
    // With no step left, the length is the same however it is stated.
    const bool alike = leaves_steps_alike(key, objective_of(after)) ||
                       (no_step_left &&
                        is_under(key, {"step_scheduler.max_steps", "step_scheduler.num_epochs"})) ||
                       (!no_step_left && is_under(key, {"evaluation"}));
    if (!alike && no_step_left) refuse_finished(change);
    log::info("{}{}", change, alike ? "" : ", so the run goes another way from here");
  }
}

bool is_unchanged_since(const Path& file, std::time_t date) {
  return is_regular_file(file) && std::chrono::file_clock::to_sys(last_write_time(file)) <
                                      std::chrono::system_clock::from_time_t(date + 1);
}

std::string why_examples_changed(const Earlier& earlier, const Setup& setup) {
  std::vector<std::string> keys;
  for (const RecipeChange& change : differences(earlier.recipe, setup.recipe)) {
    if (is_under(change.key, {"dataset.", "validation_dataset.fraction", "model.max_seq_length",
                              "model.processor_args", "seed"}) ||
        change.key.ends_with(".max_prompt_length"))
      keys.push_back(change.key);
  }
  const bool same_files = std::ranges::all_of(
      paths_in(setup.recipe.dataset),
      [&](const Path& file) { return is_unchanged_since(file, earlier.record.started); });
  std::vector<std::string> causes;
  if (!keys.empty())
    causes.push_back(fmt::format("the recipe has another {}", fmt::join(keys, ", ")));
  if (!same_files) causes.emplace_back("the data's files have other rows");
  if (read_manifest(earlier.checkpoint).value().version < kCheckpointVersion || causes.empty())
    causes.emplace_back("this ftune reads rows that an earlier one misread (see its changelog)");
  return fmt::format("{}", fmt::join(causes, ", or "));
}

void check_changed_input(const std::string& name, const Earlier& earlier, const Setup& setup,
                         bool allow_changed_data) {
  if (bears_on_scores(name)) {
    log::warn("the {} changed, so {} from here on can't be compared with earlier ones", name,
              name == kValidationFact ? "scores on them"
              : name == kMetricFact   ? "scores"
                                      : "rewards");
    return;
  }
  if (name != kTrainingFact && name != kTemplateFact) {
    throw InputError(
        "the {} changed since the checkpoint was saved, so this would not be the same run. "
        "Restore what it used, or start a new run with the checkpoint as model.name",
        name);
  }
  const std::string change =
      fmt::format("the {} changed since the checkpoint was saved{}", name,
                  name == kTrainingFact ? ": " + why_examples_changed(earlier, setup) : "");
  if (!allow_changed_data) {
    throw InputError(
        "{}. Restore what the run used, or go on all the same with "
        "--allow_changed_data",
        change);
  }
  log::warn("{}. The run goes on from the same place in its epoch", change);
}

// In another order, the rest of an epoch would repeat some examples and skip others.
void require_same_order(const Earlier& earlier, const Setup& setup) {
  const Recipe& now = setup.recipe;
  const bool reshuffled = now.dataset.shuffle && now.seed != earlier.recipe.seed;
  if (!reshuffled && now.dataset.shuffle == earlier.recipe.dataset.shuffle) return;
  if (setup.schedule.ends_epoch(earlier.record.step)) return;
  throw InputError(
      "{} changed within an epoch, so some examples would be seen twice and others not at all. "
      "Leave it as it was, or go on all the same with --allow_changed_data",
      now.seed != earlier.recipe.seed ? "seed" : "dataset.shuffle");
}

}  // namespace

Setup set_up_training(const Recipe& recipe, at::ScalarType type, const World& world,
                      const RunRecord& record, const std::optional<Path>& checkpoint) {
  const SplitBy split_by =
      checkpoint ? validation_of({.model = *checkpoint, .checkpoint = checkpoint}).split_by()
                 : SplitBy::content;
  const auto going_on_from = [&](const DataPosition& position) {
    ModelSource source = find_model(recipe.model, recipe.lora, recipe.mtp);
    if (source.lora) source.lora->format_1_dropout = record.format_1_dropout;
    return Setup(recipe, type, std::move(source), Purpose::training, record.started, world,
                 position, split_by);
  };
  Setup setup = going_on_from(record.position.value_or(DataPosition()));
  if (!checkpoint || record.position) return setup;
  // Format 1's position follows only once the examples are counted.
  const DataPosition position =
      StepSchedule(read_recorded_recipe(*checkpoint / kRecipeFile), setup.data.train.size())
          .position_after(record.step);
  if (position == setup.schedule.position_after(record.step)) return setup;
  return going_on_from(position);
}

std::vector<Path> input_paths(const Setup& setup) {
  const Recipe& recipe = setup.recipe;
  std::vector<Path> paths;
  std::vector folders{setup.source.base_folder, setup.source.adapter.value_or("")};
  if (const auto& teacher = setup.teacher)
    folders.insert(folders.end(), {teacher->base_folder, teacher->adapter.value_or("")});
  for (const Path& folder : folders) {
    if (!is_directory(folder)) continue;
    paths.push_back(folder);
    for (const Path& file : std::filesystem::directory_iterator(folder)) {
      if (is_symlink(file)) paths.push_back(file);
    }
  }
  for (const DatasetRecipe& data : all_sources(recipe)) {
    std::ranges::copy_if(data.path, std::back_inserter(paths), &Path::is_absolute);
    if (data.chat_template.starts_with('/') && !is_template_text(data.chat_template))
      paths.emplace_back(data.chat_template);
  }
  for (const RewardRecipe& reward : setup.objective.rewards)
    std::ranges::copy(program_files(reward), std::back_inserter(paths));
  for (const ProgramRecipe& tool : setup.objective.tools)
    std::ranges::copy(program_files(tool), std::back_inserter(paths));
  if (const auto& environment = setup.objective.environment)
    std::ranges::copy(program_files(*environment), std::back_inserter(paths));
  for (const RewardRecipe& metric : recipe.evaluation.metrics)
    std::ranges::copy(program_files(metric), std::back_inserter(paths));
  return paths;
}

std::shared_future<Facts> hash_inputs(const Setup& setup) {
  const ModelSource& source = setup.source;
  const Datasets& data = setup.data;
  Facts facts{{"base model's config", hash_of({source.base_folder / "config.json"})},
              {kAdapterFact, source.adapter ? hash_of({*source.adapter / peft::kConfigFile,
                                                       *source.adapter / peft::kWeightsFile})
                                            : "none"},
              {"tokenizer", hash_of({source.text_folder / "tokenizer.json"})},
              {kTemplateFact, data.chat_template ? Hash().add(*data.chat_template).hex() : "none"},
              {kTrainingFact, training_fingerprint(setup)},
              {kValidationFact, data.validation ? data.validation->fingerprint() : "none"}};
  if (data.pictures) {
    facts.emplace_back(kProcessorFact, hash_of({source.base_folder / "preprocessor_config.json",
                                                source.base_folder / "processor_config.json"}));
  }
  if (const auto hash = metric_fingerprint(setup)) facts.emplace_back(kMetricFact, *hash);
  const auto add_files = [&](std::string_view kind,
                             const std::map<std::string, std::string>& hashes) {
    std::map<std::string, std::int64_t> namesakes;  // By their last names, so that they may move.
    for (const auto& [file, hash] : hashes) {
      const std::string name = std::string(kind) + Path(file).filename().string();
      const std::int64_t number = ++namesakes[name];
      facts.emplace_back(number == 1 ? name : fmt::format("{} (number {})", name, number), hash);
    }
  };
  if (setup.rewards) add_files(kRewardFile, setup.rewards->file_hashes());
  if (setup.agent) add_files(kToolFile, setup.agent->toolbox().file_hashes());
  return std::async(std::launch::async, [facts = std::move(facts), files = weight_files(source),
                                         teacher = teacher_files(setup.teacher)]() mutable {
    facts.emplace_back("base weights", hash_of(files));
    if (!teacher.empty()) facts.emplace_back("teacher", hash_of(teacher));
    return facts;
  });
}

Facts environment_facts(const at::TensorOptions& options) {
  const at::Device device = options.device();
  return {{"ftune", FTUNE_VERSION},
          {"LibTorch", TORCH_VERSION},
          {"device", describe(options)},
          {"instructions", device.is_cuda() ? fmt::format("sm_{}", compute_capability(device))
                                            : at::get_cpu_capability()}};
}

bool has_no_step_left(const Setup& setup, const Path& checkpoint) {
  const RunRecord record = read_record(checkpoint);
  return record.step == setup.schedule.total_steps() ||
         is_out_of_patience(setup.recipe, record, read_file(checkpoint / kMetricsFile));
}

void check_continuity(const Setup& setup, const Facts& inputs, const Path& checkpoint,
                      bool allow_changed_data) {
  const Earlier earlier{checkpoint, recipe_of_checkpoint(checkpoint), read_record(checkpoint)};
  const std::int64_t total = setup.schedule.total_steps();
  const bool no_step_left = has_no_step_left(setup, checkpoint);
  check_overrides(earlier.recipe, setup.recipe, no_step_left);
  for (const auto& [name, hash] : inputs) {
    const bool is_unknown =
        (name == kAdapterFact || name == kProcessorFact) &&
        std::ranges::count(earlier.record.inputs, name, &Facts::value_type::first) == 0;
    if (is_unknown || hash == value_of(earlier.record.inputs, name)) continue;
    if (no_step_left) refuse_finished(fmt::format("the {} changed", name));
    check_changed_input(name, earlier, setup, allow_changed_data);
  }
  if (!allow_changed_data) require_same_order(earlier, setup);
  if (earlier.record.step > total) {
    throw InputError(
        "the run would have {}, but {} is past that. Resume from an earlier checkpoint",
        count_of(total, "step"), checkpoint.string());
  }
}

bool validates_alike(const Facts& before, const Facts& now) {
  return std::ranges::none_of(now, [&](const auto& fact) {
    return bears_on_scores(fact.first) && fact.second != "none" &&
           fact.second != value_of(before, fact.first);
  });
}

std::vector<std::string> changed_facts(const Facts& before, const Facts& now) {
  std::vector<std::string> changes;
  for (const auto& [name, value] : now) {
    if (value != value_of(before, name))
      changes.push_back(
          fmt::format("{} was {} and is now {}", name, value_of(before, name), value));
  }
  return changes;
}

}  // namespace ftune
