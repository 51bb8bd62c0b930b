// The one record of how a trained result is to be used. docs/results.md describes its file.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "recipe/recipe.hpp"
#include "support/files.hpp"

namespace ftune {

inline constexpr std::string_view kSettingsFile = "ftune_settings.json";

struct ResultSettings {
  // Of an adapter, and empty for a whole model. A Hub id and its commit, wherever there is one.
  std::string base;
  std::string revision;
  Quantization quantization = Quantization::automatic;  // What the base is rounded to on loading.
  Precision precision = Precision::automatic;

  bool plain_text = false;  // Whether prompts go without the chat template beside the record.
  std::string system_prompt;
  std::string template_args = "{}";   // A JSON object.
  std::string processor_args = "{}";  // Another, which sizes pictures.
  std::string prompt_pattern;
  std::vector<std::int32_t> stop_ids;
  std::string
      held_out_rows;  // Tells the run's validation fraction from others; see data/split.hpp.

  // Of a model that was trained on pictures, in this run or an earlier one: the modules that hold
  // its tower and its projector, and whether any of their weights were trained.
  std::vector<std::string> vision_modules;
  bool trained_tower = false;

  // What transformers has to be told.
  bool sees_images = false;
  bool outgrows_fp16 = false;
  bool has_mamba = false;
  bool has_mxfp4 = false;       // In the base of an adapter.
  std::int64_t resized_to = 0;  // The vocabulary, if it isn't the base's.

  // Takes whichever of the keys that word a prompt `data` sets.
  void overrule_by(const DatasetRecipe& data);
};

// Nothing if the folder has no record. Throws InputError if it can't be read.
std::optional<ResultSettings> read_result_settings(const Path& folder);
std::string settings_text(const ResultSettings& settings);

// As much of the record as a run's recipe tells.
ResultSettings settings_in(const Recipe& recipe);

// The JSON object `defaults`, with the entries of `given` in place of its own.
std::string merge_template_args(const std::string& defaults, const std::string& given);

}  // namespace ftune
