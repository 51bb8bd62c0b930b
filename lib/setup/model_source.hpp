// From a recipe's `model` section to a model in memory.
#pragma once

#include <cstdint>
#include <ctime>
#include <memory>
#include <optional>
#include <vector>

#include "data/inheritance.hpp"
#include "data/load.hpp"
#include "model/io/stored_adapter.hpp"
#include "model/model.hpp"
#include "model/new_token.hpp"
#include "recipe/recipe.hpp"
#include "weights/peft.hpp"
#include "weights/safetensors.hpp"

namespace ftune {

class TemporaryFolder;

// Where a model's parts are, and what it is made of.
struct ModelSource {
  peft::Base base;
  Path base_folder;
  std::optional<Path> adapter;
  std::optional<StoredAdapter> first_adapter;  // As it was found, before any checkpoint.
  Path text_folder;                            // Holds the tokenizer: an adapter may bring its own.
  Inheritance inheritance;
  std::vector<NewToken> new_tokens;
  // Keeps `text_folder`, if that is a temporary copy with the new tokens.
  std::shared_ptr<const TemporaryFolder> extended_text;

  bool random_weights = false;
  bool stored_in_four_bits = false;
  bool quantize = false;  // To NF4, while loading.
  bool fp8 = false;
  bool mxfp4 =
      false;  // Whether the experts are stored so, and stay packed unless they are trained.

  ModelDescription description;  // With the adapter's vocabulary, and room for the new tokens.
  bool resized = false;          // Whether that differs from the base's.
  bool stored_tied = false;      // Whether the base's config ties the head to the embedding.
  bool tie_is_settled = false;
  std::optional<LoraRecipe> lora;  // The adapter's, or else the recipe's.
  std::vector<std::int32_t> stop_ids;
  CompactState compact;               // For when all weights are trained.
  std::vector<std::string> unfreeze;  // The recipe's.

  bool four_bit() const { return stored_in_four_bits || quantize; }
  // "4-bit" or "FP8", for messages. Empty if frozen weights are held in the run's precision.
  std::string_view quantized_as() const {
    if (four_bit()) return "4-bit";
    return fp8 ? "FP8" : "";
  }
  ModelText text(std::time_t now) const {
    return {text_folder, description.vocabulary, stop_ids, now, SplitBy::content, base_folder};
  }

  // What tools that have no fp32 residual stream must compute in, where ftune does in `type`.
  at::ScalarType type_for_others(at::ScalarType type) const {
    return type == at::kHalf && description.outgrows_fp16 ? at::kBFloat16 : type;
  }

  // Fetches them, if they are on the Hub.
  TensorFiles base_weights() const;
  // What an export calls the base.
  peft::Base public_base() const;

  // Unties the head if the base stores one that differs from its embedding. That takes the weights:
  // without `fetch`, it does nothing unless they are on this machine.
  void settle_tie(bool fetch);

  // See ModelDescription::see_pictures. An adapter's tensors for the tower then apply too.
  void see_pictures(const PictureProcessor& processor, std::int64_t largest_view);

  // The same model, with the tuned weights that a checkpoint of it holds.
  ModelSource with_weights_of(const Path& checkpoint) const;
};

// A snapshot folder of the Hub's cache becomes the model's id and the commit. Any other stays.
peft::Base public_name(const peft::Base& base);

// The chat template of a result in `folder` as it was trained with, if defaults were added to it.
std::optional<std::string> template_under_defaults(const Path& folder);

// Needs none of the base's weights. What `recipe` leaves open follows a trained result's settings.
ModelSource find_model(const ModelRecipe& recipe, const std::optional<LoraRecipe>& lora = {},
                       const std::optional<MtpRecipe>& mtp = {});

// The export or checkpoint in `folder`, on its base as `run` had that. If `run` names none, or one
// that is gone, it is on the base that it names itself.
ModelSource find_trained_model(const Path& folder, const ModelRecipe& run);

enum class Purpose : std::uint8_t { inference, training };

// On the meta device, with no memory behind it: for checking a recipe, and for planning.
Model make_meta_model(const ModelSource& source, at::ScalarType type, Purpose purpose,
                      const Parallelism& parallelism = {});

Model load_model(const ModelSource& source, at::TensorOptions options, Purpose purpose,
                 std::int64_t seed, const Parallelism& parallelism = {});

}  // namespace ftune
