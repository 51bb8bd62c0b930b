#include "stages/model_source.hpp"

#include <bit>

#include "hub/hub.hpp"
#include "model/families/families.hpp"
#include "model/loading.hpp"
#include "support/error.hpp"
#include "support/log.hpp"
#include "tensor/device.hpp"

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
    const Config whole(file);
    for (const Config& config : {whole, whole.section("text_config")}) {
      for (const std::int32_t id : config.ids("eos_token_id")) {
        if (std::ranges::count(ids, id) == 0) ids.push_back(id);
      }
    }
  }
  return ids;
}

bool stored_in_four_bits(const Config& config, const ModelRecipe& recipe) {
  if (!config.is_set("quantization_config")) return false;
  const Config quantization = config.section("quantization_config");
  const std::string method = quantization.text("quant_method", "bitsandbytes");
  if (method == "fp8") {
    for (const std::int32_t side : quantization.ids("weight_block_size")) {
      if (!std::has_single_bit(static_cast<std::uint32_t>(side)))
        quantization.refuse("weight_block_size", "expected powers of two");
    }
    return false;
  }
  if (method != "bitsandbytes" || !quantization.flag("load_in_4bit")) {
    config.refuse("quantization_config",
                  "ftune reads only FP8 and bitsandbytes' 4-bit weights. Use the original model");
  }
  if (recipe.quantization == Quantization::none || recipe.quantization == Quantization::fp8) {
    throw InputError(
        "model.quantization is {}, but {} is stored in 4 bits. Use the original model, or auto",
        recipe.quantization == Quantization::none ? "none" : "fp8", recipe.name);
  }
  return true;
}

Tuning tuning_of(const ModelSource& source, Purpose purpose) {
  if (!source.quantized_as().empty() && !source.lora && purpose == Purpose::training) {
    throw InputError(
        "{} weights can't be trained. Add a lora section to the recipe, or use an "
        "unquantized model and model.quantization: none",
        source.quantized_as());
  }
  return {source.lora, purpose == Purpose::training, source.fp8};
}

}  // namespace

TensorFiles ModelSource::base_weights() const {
  return open_weights(locate_model(base.name, base.revision, ModelFiles::all), description);
}

ModelSource ModelSource::with_weights_of(const Path& checkpoint) const {
  ModelSource source = *this;
  if (lora) {
    source.adapter = checkpoint;
  } else {
    source.base.name = checkpoint;
    source.random_weights = false;
    source.description.tied = Config(checkpoint / "config.json").flag("tie_word_embeddings");
  }
  return source;
}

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
          "out model.adapter and the lora section, or pass --lora=false",
          recipe.name);
    }
    source.adapter = locate_model(recipe.name, recipe.revision, ModelFiles::all);
    source.base = peft::read_base(*source.adapter);
    source.base_folder =
        locate_model(source.base.name, source.base.revision, ModelFiles::tokenizer);
  }
  const Config config(source.base_folder / "config.json");
  source.description = describe_model(config);
  const bool packed = stored_in_four_bits(config, recipe);
  source.stored_in_four_bits = packed && !recipe.random_weights;
  source.quantize =
      !source.stored_in_four_bits && (packed || recipe.quantization == Quantization::nf4);
  source.fp8 = recipe.quantization == Quantization::fp8;
  source.text_folder = source.base_folder;
  if (source.adapter) {
    source.lora = peft::read_settings(*source.adapter, projections(source.description));
    if (exists(*source.adapter / "tokenizer.json")) source.text_folder = *source.adapter;
  }
  source.stop_ids = stop_ids(source);
  return source;
}

ModelSource find_trained_model(const Path& folder, const ModelRecipe& run) {
  if (!is_adapter(folder)) return find_model({.name = folder});
  ModelRecipe trained = run;
  // Without a run, or if it began from another adapter, only this one's config names the base.
  if (run.name.empty() || is_adapter(locate_model(run.name, run.revision, ModelFiles::config))) {
    trained.name = folder;
  } else {
    trained.adapter = folder;
  }
  return find_model(trained);
}

Model outline_model(const ModelSource& source, at::ScalarType type, Purpose purpose,
                    const Spread& spread) {
  std::optional<TensorFiles> files;
  Packer packer;
  if (source.stored_in_four_bits) {
    packer = stored_packer(files.emplace(source.base_weights()), /*quantize=*/false, at::kMeta);
  } else if (source.quantize) {
    packer = [](const std::string& /*name*/, std::int64_t rows, std::int64_t columns) {
      return ops::empty_nf4(rows, columns, at::kMeta);
    };
  }
  return {source.description, tuning_of(source, purpose), at::dtype(type).device(at::kMeta), packer,
          spread};
}

Model load_model(const ModelSource& source, at::TensorOptions options, Purpose purpose,
                 std::int64_t seed, const Spread& spread) {
  std::optional<TensorFiles> base;
  if (!source.random_weights) {
    base = source.base_weights();
  }
  std::optional<TensorFiles> adapter;
  if (source.adapter) {
    adapter.emplace(*source.adapter / peft::kWeightsFile);
    // Older adapters name modules as the base's files do.
    for (const auto& [stored, loaded] : source.description.renamed)
      adapter->rename(peft::tensor_name(stored), peft::tensor_name(loaded));
  }

  ModelDescription description = source.description;
  if (description.tied && ((base && !keeps_tie(description, *base, /*is_adapter=*/false)) ||
                           (adapter && !keeps_tie(description, *adapter, /*is_adapter=*/true)))) {
    log::info("The config ties {} to {}, but the stored weights differ, so they stay apart",
              description.head, description.embedding);
    description.tied = false;
  }

  const RandomKey key = RandomKey(seed).with("weights");
  Packer packer;
  if (source.four_bit()) {
    packer = base ? stored_packer(*base, source.quantize, options.device())
                  : random_packer(key, options);
  }
  Model model(std::move(description), tuning_of(source, purpose), options, packer, spread);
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
  for (const Site& site : model.sites()) release_spare_memory(site.device);
  return model;
}

}  // namespace ftune
