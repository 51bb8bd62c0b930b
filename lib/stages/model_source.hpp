// From a recipe's `model` section to a model in memory.
#pragma once

#include <cstdint>
#include <ctime>
#include <optional>
#include <vector>

#include "data/load.hpp"
#include "model/model.hpp"
#include "recipe/recipe.hpp"
#include "weights/peft.hpp"

namespace ftune {

// All that is known of a model before its weights are fetched.
struct ModelSource {
  peft::Base base;
  Path base_folder;
  std::optional<Path> adapter;
  Path text_folder;  // Holds the tokenizer and chat template: an adapter may bring its own.
  bool random_weights = false;

  ModelDescription description;
  std::optional<LoraRecipe> lora;  // The adapter's, or else the recipe's.
  std::vector<std::int32_t> stop_ids;

  ModelText text(std::time_t now) const {
    return {text_folder, description.vocabulary, stop_ids, now};
  }
};

ModelSource find_model(const ModelRecipe& recipe, const std::optional<LoraRecipe>& lora = {});

enum class Purpose : std::uint8_t { inference, training };

// With no memory behind it: for checking a recipe and planning.
Model outline_model(const ModelSource& source, at::TensorOptions options, Purpose purpose);

Model load_model(const ModelSource& source, at::TensorOptions options, Purpose purpose,
                 std::int64_t seed);

}  // namespace ftune
