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
#include "weights/safetensors.hpp"

namespace ftune {

// Where a model's parts are, and what it is made of.
struct ModelSource {
  peft::Base base;
  Path base_folder;
  std::optional<Path> adapter;
  Path text_folder;  // Holds the tokenizer and chat template: an adapter may bring its own.

  bool random_weights = false;
  bool stored_in_four_bits = false;
  bool quantize = false;  // To NF4, while loading.
  bool fp8 = false;

  ModelDescription description;
  std::optional<LoraRecipe> lora;  // The adapter's, or else the recipe's.
  std::vector<std::int32_t> stop_ids;

  bool four_bit() const { return stored_in_four_bits || quantize; }
  // "4-bit" or "FP8", for messages. Empty if frozen weights are held in the run's precision.
  std::string_view quantized_as() const {
    if (four_bit()) return "4-bit";
    return fp8 ? "FP8" : "";
  }
  ModelText text(std::time_t now) const {
    return {text_folder, description.vocabulary, stop_ids, now};
  }

  // Fetches them, if they are on the Hub.
  TensorFiles base_weights() const;

  // The same model, with the tuned weights that a checkpoint of it holds.
  ModelSource with_weights_of(const Path& checkpoint) const;
};

// Needs no weights.
ModelSource find_model(const ModelRecipe& recipe, const std::optional<LoraRecipe>& lora = {});

// The export or checkpoint in `folder`, on its base as `run` had that.
ModelSource find_trained_model(const Path& folder, const ModelRecipe& run);

enum class Purpose : std::uint8_t { inference, training };

// On the meta device, with no memory behind it: for checking a recipe, and for planning.
Model outline_model(const ModelSource& source, at::ScalarType type, Purpose purpose,
                    const Spread& spread = {});

Model load_model(const ModelSource& source, at::TensorOptions options, Purpose purpose,
                 std::int64_t seed, const Spread& spread = {});

}  // namespace ftune
