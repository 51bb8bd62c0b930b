#include "setup/model_source.hpp"

#include <bit>
#include <utility>

#include "hub/hub.hpp"
#include "hub/names.hpp"
#include "model/families/families.hpp"
#include "model/io/loading.hpp"
#include "model/io/new_tokens.hpp"
#include "model/mtp_training.hpp"
#include "report/shareable.hpp"
#include "setup/added_tokens.hpp"
#include "support/error.hpp"
#include "support/log.hpp"
#include "tensor/device.hpp"
#include "text/chat_template.hpp"
#include "text/template_defaults.hpp"
#include "weights/mxfp4.hpp"

namespace ftune {
namespace {

bool is_gone(const Path& name) { return name.is_absolute() && !is_directory(name); }

// A whole model beside an adapter may have that adapter merged in already, so as in PEFT the base
// is the one that the config names, wherever that can be had.
void find_base(ModelSource& source) {
  const Path& adapter = source.adapter.value();
  peft::Base& base = source.base;
  base = peft::read_base(adapter);
  if (is_gone(base.name)) base = public_name(base);
  try {
    if (base.name.empty()) {
      throw InputError("{}: it names no base. Give that as model.name, and this as model.adapter",
                       (adapter / peft::kConfigFile).string());
    }
    source.base_folder = locate_model(base.name, base.revision, ModelFiles::tokenizer);
  } catch (const InputError& error) {
    if (!exists(adapter / kModelFile) && !exists(adapter / kModelIndexFile)) throw;
    log::warn("the model beside the adapter is taken for its base ({})", error.what());
    source.base_folder = std::filesystem::absolute(adapter);
    base = {source.base_folder, "main"};
  }
}

// An adapter may bring a tokenizer, or only a chat template.
void find_text(ModelSource& source) {
  source.text_folder = source.base_folder;
  Path result = source.base_folder;
  std::optional<std::string> lone_template;
  if (source.adapter) {
    const Path& adapter = *source.adapter;
    if (exists(adapter / "tokenizer.json")) {
      source.text_folder = adapter;
    } else if (const auto own = ChatTemplate::load(adapter, {})) {
      lone_template = own->source();
    }
    if (source.text_folder == adapter || lone_template || exists(adapter / kSettingsFile))
      result = adapter;
  }
  const std::optional<std::string> trained = template_under_defaults(result);
  source.inheritance = {read_result_settings(result), trained ? trained : lone_template};
}

// Any of the lists can be the one that names the token that ends a turn.
std::vector<std::int32_t> stop_ids(const ModelSource& source) {
  std::vector<std::int32_t> ids;
  const auto add = [&](const std::vector<std::int32_t>& more) {
    for (const std::int32_t id : more) {
      if (std::ranges::count(ids, id) == 0) ids.push_back(id);
    }
  };
  for (const Path& file :
       {source.base_folder / "config.json", source.base_folder / "generation_config.json",
        source.adapter.value_or(source.base_folder) / "generation_config.json"}) {
    if (!exists(file)) continue;
    const Config whole(file);
    for (const Config& config : {whole, whole.section("text_config")})
      add(config.ids("eos_token_id"));
  }
  if (source.inheritance.settings) add(source.inheritance.settings->stop_ids);
  return ids;
}

// Without its tower, the model would have nothing that such an adapter applies to.
bool adapts_only_tower(const Path& adapter, const ModelDescription& description) {
  if (!description.tower) return false;
  std::vector<std::string> factors = open_adapter(adapter, description).names();
  std::erase_if(factors, [](const std::string& name) {
    return !name.starts_with(peft::kTensorPrefix) || !name.ends_with(".lora_A.weight");
  });
  return !factors.empty() && std::ranges::all_of(factors, [&](const std::string& name) {
    return description.carries(name.substr(peft::kTensorPrefix.size()));
  });
}

void apply_adapter(ModelSource& source) {
  ModelDescription& description = source.description;
  if (adapts_only_tower(source.adapter.value(), description)) {
    if (const auto processor = read_picture_processor(source.base_folder))
      description.see_pictures(*processor, 0);
  }
  const StoredAdapter& adapter =
      source.first_adapter.emplace(read_adapter(source.adapter.value(), description));
  source.lora = adapter.lora;
  source.resized = std::exchange(description.vocabulary, adapter.vocabulary) != adapter.vocabulary;
  if (source.resized && description.per_layer_embedding) {
    throw InputError(
        "{}: it adds tokens, which ftune can't do to per-layer embeddings. Merge it with PEFT "
        "first",
        source.adapter->string());
  }
  if (std::exchange(description.tied, adapter.tied) && !adapter.tied) {
    log::info("The config ties {} to {}, but the adapter's differ, so they stay apart",
              description.head, description.embedding);
  }
}

bool packs_experts(const ModelSource& source, Purpose purpose) {
  return source.mxfp4 && (source.lora || purpose == Purpose::inference);
}

bool stored_in_four_bits(const Config& config, const ModelRecipe& recipe) {
  if (!config.is_set("quantization_config") || stored_in_mxfp4(config)) return false;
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
    config.refuse(
        "quantization_config",
        "ftune reads only FP8, MXFP4 and bitsandbytes' 4-bit weights. Use the original model");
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
  Tuning tuning{source.lora, purpose == Purpose::training, source.fp8};
  if (!source.lora) {
    tuning.compact = source.compact;
    tuning.unfreeze = source.unfreeze;
    return tuning;
  }
  if (!source.unfreeze.empty()) {
    throw InputError(
        "model.unfreeze is for a run that trains all weights. With an adapter, name the vision "
        "tower in lora.targets or lora.also_train");
  }
  if (source.first_adapter) {
    tuning.sizes = source.first_adapter->sizes;
    tuning.tokens = source.first_adapter->tokens;
  }
  for (const NewToken& token : source.new_tokens) {
    for (const std::string& table : {source.description.embedding, source.description.head})
      tuning.tokens[table].push_back(token.id);
  }
  return tuning;
}

}  // namespace

TensorFiles ModelSource::base_weights() const {
  return open_weights(locate_model(base.name, base.revision, ModelFiles::all), description);
}

peft::Base ModelSource::public_base() const {
  const Path folder = std::filesystem::absolute(base_folder);
  const peft::Base snapshot = public_name({folder, base.revision});
  return snapshot.name == folder ? base : snapshot;
}

void ModelSource::settle_tie(bool fetch) {
  const bool has_other_tables = resized && first_adapter && !first_adapter->tables.empty();
  if (tie_is_settled || !description.tied || random_weights || has_other_tables) return;
  try {
    description.tied =
        keeps_tie(description, fetch ? base_weights() : open_weights(base_folder, description));
  } catch (const InputError&) {
    if (fetch) throw;
    return;
  }
  tie_is_settled = true;
  if (description.tied) return;
  log::info("The config ties {} to {}, but the stored weights differ, so they stay apart",
            description.head, description.embedding);
}

void ModelSource::see_pictures(const PictureProcessor& processor, std::int64_t largest_view) {
  const bool saw = description.sees_pictures();
  description.see_pictures(processor, largest_view);
  if (saw || !first_adapter) return;
  ModelDescription of_base = describe_model(Config(base_folder / "config.json"));
  of_base.mtp = description.mtp;
  of_base.carried = description.carried;
  of_base.see_pictures(processor, largest_view);
  StoredAdapter whole = read_adapter(first_adapter->folder, of_base);
  lora.value().targets = whole.lora.targets;
  lora.value().also_train = whole.lora.also_train;
  first_adapter = std::move(whole);
}

ModelSource ModelSource::with_weights_of(const Path& checkpoint) const {
  ModelSource source = *this;
  if (lora) {
    source.adapter = checkpoint;
  } else {
    source.base.name = checkpoint;
    source.new_tokens.clear();
    source.random_weights = source.mxfp4 = false;
    source.stored_tied = Config(checkpoint / "config.json").flag("tie_word_embeddings");
    source.description.tied = source.stored_tied;
  }
  return source;
}

peft::Base public_name(const peft::Base& base) {
  const Path folder = (Path(base.name) / "").lexically_normal().parent_path();
  const std::string id = folder.is_absolute() ? hub_id_of(folder) : "";
  if (id.empty()) return base;
  return {id, hub::is_sha1(folder.filename().string()) ? folder.filename().string() : "main"};
}

std::optional<std::string> template_under_defaults(const Path& folder) {
  const Path file = folder / "chat_template.jinja";
  // Without a record, only the template itself still knows those defaults.
  if (!exists(file) || !exists(folder / kSettingsFile)) return std::nullopt;
  const std::string exported = read_file(file);
  const std::string_view trained = without_defaults(exported);
  return trained.size() < exported.size() ? std::optional(std::string(trained)) : std::nullopt;
}

ModelSource find_model(const ModelRecipe& recipe, const std::optional<LoraRecipe>& lora,
                       const std::optional<MtpRecipe>& mtp) {
  ModelSource source{
      .base = {recipe.name, recipe.revision},
      .base_folder = locate_model(recipe.name, recipe.revision, ModelFiles::tokenizer),
      .adapter = recipe.adapter,
      .random_weights = recipe.random_weights,
      .lora = lora,
      .unfreeze = recipe.unfreeze};
  if (peft::is_adapter(source.base_folder)) {
    if (lora || recipe.adapter) {
      throw InputError(
          "model.name: {} is an adapter, and training goes on with its settings. Leave "
          "out model.adapter and the lora section, or pass --lora=false",
          recipe.name);
    }
    source.adapter = locate_model(recipe.name, recipe.revision, ModelFiles::all);
    find_base(source);
  }
  const Config config(source.base_folder / "config.json");
  source.description = describe_model(config);
  if (mtp) train_mtp(source.description, *mtp, source.base.name);
  source.stored_tied = source.description.tied;
  if (source.adapter) apply_adapter(source);
  find_text(source);
  source.stop_ids = stop_ids(source);
  add_tokens(source, recipe.add_tokens);

  const bool packed = stored_in_four_bits(config, recipe);
  Quantization quantization = recipe.quantization;
  if (quantization == Quantization::automatic && !packed && source.inheritance.settings)
    quantization = source.inheritance.settings->quantization;
  source.mxfp4 = stored_in_mxfp4(config) && quantization != Quantization::none;
  if (source.mxfp4 && quantization == Quantization::nf4) quantization = Quantization::automatic;
  source.stored_in_four_bits = packed && !recipe.random_weights;
  source.quantize = !source.stored_in_four_bits && (packed || quantization == Quantization::nf4);
  source.fp8 = quantization == Quantization::fp8;
  return source;
}

ModelSource find_trained_model(const Path& folder, const ModelRecipe& run) {
  if (!peft::is_adapter(folder)) {
    ModelRecipe whole{.name = folder};
    whole.quantization = run.quantization;
    return find_model(whole);
  }
  ModelRecipe trained = run;
  trained.add_tokens.clear();
  // The branch may have moved on since.
  if (const peft::Base own = peft::read_base(folder);
      own.name == run.name && run.revision == "main")
    trained.revision = own.revision;
  // If the run began from another adapter, only this one's config names the base.
  if (run.name.empty() || is_gone(run.name) ||
      peft::is_adapter(locate_model(run.name, trained.revision, ModelFiles::config))) {
    trained.name = folder;
    trained.adapter.reset();
  } else {
    trained.adapter = folder;
  }
  return find_model(trained);
}

Model make_meta_model(const ModelSource& source, at::ScalarType type, Purpose purpose,
                      const Parallelism& parallelism) {
  std::optional<TensorFiles> files;
  Quantizer quantizer;
  if (source.stored_in_four_bits) {
    quantizer =
        stored_quantizer(files.emplace(source.base_weights()), /*quantize=*/false, at::kMeta);
  } else if (source.quantize) {
    quantizer = [](const std::string& /*name*/, std::int64_t rows, std::int64_t columns) {
      return ops::empty_nf4(rows, columns, at::kMeta);
    };
  } else if (packs_experts(source, purpose)) {
    quantizer = random_mxfp4(RandomKey(0), at::kMeta);
  }
  return {source.description, tuning_of(source, purpose), at::dtype(type).device(at::kMeta),
          quantizer, parallelism};
}

Model load_model(const ModelSource& source, at::TensorOptions options, Purpose purpose,
                 std::int64_t seed, const Parallelism& parallelism) {
  std::optional<TensorFiles> base;
  if (!source.random_weights) {
    base = source.base_weights();
  }
  ModelSource settled = source;
  settled.settle_tie(/*fetch=*/true);
  if (base && source.description.trains_mtp()) {
    const Path folder = locate_model(source.base.name, source.base.revision, ModelFiles::all);
    find_mtp_weights(settled.description.mtp.value(), TensorFiles::of_model(folder),
                     source.base.name);
  }

  const RandomKey key = RandomKey(seed).with("weights");
  Quantizer quantizer;
  if (source.four_bit()) {
    quantizer = base ? stored_quantizer(*base, source.quantize, options.device())
                     : random_quantizer(key, options);
  } else if (packs_experts(source, purpose)) {
    quantizer = base ? stored_quantizer(*base, /*quantize=*/false, options.device())
                     : random_mxfp4(key, options.device());
  }
  Model model(std::move(settled.description), tuning_of(source, purpose), options, quantizer,
              parallelism);
  if (base) {
    load_base(model, *base, source.stored_tied, source.first_adapter, source.resized);
    start_new_tokens(model, *base, source.new_tokens);
  } else {
    randomize_base(model, key);
  }
  if (source.adapter) {
    load_adapter(model, open_adapter(*source.adapter, model.description),
                 source.first_adapter ? source.first_adapter->frozen : std::set<std::string>());
  } else {
    start_adapters(model, key);
  }
  for (const Partition& partition : model.partitions()) release_spare_memory(partition.device);
  return model;
}

}  // namespace ftune
