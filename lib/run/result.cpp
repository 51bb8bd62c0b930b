#include "run/result.hpp"

#include <algorithm>

#include "checkpoint/manifest.hpp"
#include "checkpoint/record.hpp"
#include "data/split.hpp"
#include "run/run_folder.hpp"
#include "support/error.hpp"
#include "text/tokenizer.hpp"
#include "weights/mxfp4.hpp"

namespace ftune {
namespace {

void add_stop(ResultSettings& settings, std::int32_t id) {
  if (std::ranges::count(settings.stop_ids, id) == 0) settings.stop_ids.push_back(id);
}

// Rows of ids need no tokenizer, so a model may have none that ftune reads.
std::optional<std::int32_t> tokenizer_eos(const Path& folder) {
  try {
    return Tokenizer::load(folder).eos();
  } catch (const InputError&) {
    return std::nullopt;
  }
}

}  // namespace

void describe_source(ResultSettings& settings, const ModelSource& source) {
  const peft::Base base = source.lora ? source.public_base() : peft::Base();
  settings.base = base.name;
  settings.revision = base.revision;
  settings.quantization = Quantization::automatic;
  if (source.quantize) settings.quantization = Quantization::nf4;
  if (source.fp8) settings.quantization = Quantization::fp8;

  for (const std::int32_t id : source.stop_ids) add_stop(settings, id);
  if (const auto eos = tokenizer_eos(source.text_folder)) add_stop(settings, *eos);

  const Config config(source.base_folder / "config.json");
  settings.sees_images = config.has("vision_config");
  settings.outgrows_fp16 = source.description.outgrows_fp16;
  settings.has_mamba = source.description.has_mamba();
  settings.has_mxfp4 = source.lora && stored_in_mxfp4(config);
  settings.resized_to = source.resized ? source.description.vocabulary : 0;
}

ResultSettings settings_of(const ModelSource& source, const Recipe& recipe, const Datasets& data) {
  ResultSettings settings = settings_in(recipe);
  if (!data.prompt_pattern.empty()) settings.prompt_pattern = data.prompt_pattern;
  if (data.chat_template) {
    if (!data.system_prompt.empty()) settings.system_prompt = data.system_prompt;
    settings.template_args = data.template_args;
  } else if (!settings.plain_text && settings.prompt_pattern.empty()) {
    // The rows worded no prompt, so the model is still to be asked as it was before.
    settings = source.inheritance.settings.value_or(ResultSettings());
    settings.precision = recipe.model.precision;
    settings.overrule_by(recipe.dataset);
    if (data.pictures) settings.processor_args = recipe.model.processor_args;
  }
  settings.held_out_rows = data.held_out_rows;
  if (const auto& earlier = source.inheritance.settings) {
    settings.vision_modules = earlier->vision_modules;
    settings.trained_tower = earlier->trained_tower;
  }
  if (data.pictures) settings.vision_modules = source.description.tower.value().roots;
  describe_source(settings, source);
  for (const std::int32_t id : data.turn_end_ids) add_stop(settings, id);
  return settings;
}

bool tunes_tower(const Model& model) {
  return std::ranges::any_of(model.parameters, [&](const Parameter& parameter) {
    return parameter.tuned && model.tuning.is_in_tower(parameter.name);
  });
}

ResultSettings settings_of(const Trained& trained) {
  if (auto recorded = read_result_settings(trained.model)) return *std::move(recorded);
  const Recipe run = trained.recipe();
  ResultSettings settings = settings_in(run);
  settings.held_out_rows = validation_of(trained).held_out_rows;
  try {
    describe_source(settings, find_trained_model(trained.model, run.model));
  } catch (const InputError&) {
    return settings;  // An adapter can be exported without its base.
  }
  return settings;
}

SplitBy RunsValidation::split_by() const {
  return held_out_rows.starts_with(kSplitByTokens) ? SplitBy::tokens : SplitBy::content;
}

RunsValidation validation_of(const Trained& trained) {
  std::optional<Path> checkpoint = trained.checkpoint;
  if (!checkpoint && trained.run) {
    for (const auto& [step, path] : RunFolder(*trained.run).store().list()) {
      if (!find_damage(path)) checkpoint = path;
    }
  }
  std::optional<ResultSettings> settings = read_result_settings(trained.model);
  if (!checkpoint) return {.held_out_rows = settings ? settings->held_out_rows : ""};

  if (!settings) settings = read_result_settings(*checkpoint);
  const RunRecord record = read_record(*checkpoint);
  if (settings) return {settings->held_out_rows, record.started};
  // Format 1 has no settings, but its record has the validation examples' fingerprint.
  const auto fact =
      std::ranges::find(record.inputs, std::string(kValidationFact), &Facts::value_type::first);
  return {fact == record.inputs.end() ? "" : std::string(kSplitByTokens) + fact->second,
          record.started};
}

ModelSource find_result(const Trained& trained, ModelRecipe told) {
  if (exists(trained.model / kSettingsFile) || (!trained.checkpoint && !trained.run))
    return find_trained_model(trained.model, told);
  const Recipe run = trained.recipe();
  if (told.quantization == Quantization::automatic) told.quantization = run.model.quantization;
  ModelSource source = find_trained_model(trained.model, told);
  source.inheritance.settings = settings_in(run);
  return source;
}

}  // namespace ftune
