#include "stages/model_source.hpp"

#include "hub/hub.hpp"
#include "model/families/families.hpp"
#include "model/loading.hpp"
#include "support/error.hpp"
#include "support/log.hpp"

namespace ftune {
namespace {

bool is_adapter(const Path& folder) {
  return exists(folder / peft::kConfigFile) && !exists(folder / "config.json");
}

// Any of the lists can be the one that names the token that ends a turn.
std::vector<std::int32_t> stop_ids(const ModelSource& source) {
  std::vector<std::int32_t> ids;
  for (const Path& file :
       {source.base_folder / "config.json", source.base_folder / "generation_config.json",
        source.text_folder / "generation_config.json"}) {
    if (!exists(file)) continue;
    for (const std::int32_t id : Config(file).ids("eos_token_id")) {
      if (std::ranges::count(ids, id) == 0) ids.push_back(id);
    }
  }
  return ids;
}

}  // namespace

ModelSource find_model(const ModelRecipe& recipe, const std::optional<LoraRecipe>& lora) {
  ModelSource source{
      .base = {recipe.name, recipe.revision},
      .base_folder = locate_model(recipe.name, recipe.revision, ModelFiles::tokenizer),
      .adapter = recipe.adapter,
      .random_weights = recipe.random_weights,
      .lora = lora};
  if (is_adapter(source.base_folder)) {
    if (lora || recipe.adapter) {
      throw InputError(
          "model.name: {} is an adapter, and training goes on with its settings. Leave "
          "out the lora section and model.adapter",
          recipe.name);
    }
    source.adapter = locate_model(recipe.name, recipe.revision, ModelFiles::all);
    source.base = peft::read_base(*source.adapter);
    source.base_folder =
        locate_model(source.base.name, source.base.revision, ModelFiles::tokenizer);
  }
  source.description = describe_model(Config(source.base_folder / "config.json"));
  source.text_folder = source.base_folder;
  if (source.adapter) {
    source.lora = peft::read_settings(*source.adapter, projections(source.description));
    if (exists(*source.adapter / "tokenizer.json")) source.text_folder = *source.adapter;
  }
  source.stop_ids = stop_ids(source);
  return source;
}

Model outline_model(const ModelSource& source, at::TensorOptions options, Purpose purpose) {
  return {
      source.description, {source.lora, purpose == Purpose::training}, options.device(at::kMeta)};
}

Model load_model(const ModelSource& source, at::TensorOptions options, Purpose purpose,
                 std::int64_t seed) {
  std::optional<TensorFiles> base;
  if (!source.random_weights) {
    base = TensorFiles::of_model(
        locate_model(source.base.name, source.base.revision, ModelFiles::all));
  }
  std::optional<TensorFiles> adapter;
  if (source.adapter) adapter.emplace(*source.adapter / peft::kWeightsFile);

  ModelDescription description = source.description;
  if (description.tied && ((base && !keeps_tie(description, *base, /*is_adapter=*/false)) ||
                           (adapter && !keeps_tie(description, *adapter, /*is_adapter=*/true)))) {
    log::info("The config ties {} to {}, but the stored weights differ, so they stay apart",
              description.head, description.embedding);
    description.tied = false;
  }

  Model model(std::move(description), {source.lora, purpose == Purpose::training}, options);
  const RandomKey key = RandomKey(seed).with("weights");
  if (base) {
    load_base(model, *base, source.description.tied);
  } else {
    randomize_base(model, key);
  }
  if (adapter) {
    load_adapter(model, *adapter);
  } else {
    start_adapters(model, key);
  }
  return model;
}

}  // namespace ftune
