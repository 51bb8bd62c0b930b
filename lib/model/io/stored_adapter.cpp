#include "model/io/stored_adapter.hpp"

#include <algorithm>
#include <optional>
#include <utility>

#include "support/error.hpp"
#include "support/json.hpp"

namespace ftune {
namespace {

using Names = std::vector<std::string>;

constexpr std::string_view kFactorA = ".lora_A.weight";

std::string module_of(std::string_view tensor) {
  return std::string(tensor.substr(0, tensor.rfind('.')));
}

// Names here are without PEFT's prefix.
class AdapterReader {
 public:
  AdapterReader(const Path& folder, const ModelDescription& base)
      : base_(&base),
        config_(folder),
        as_written_(folder / peft::kWeightsFile),
        files_(open_adapter(folder, base)),
        adapter_{.folder = folder, .lora = config_.lora(), .vocabulary = base.vocabulary} {
    for (const std::string& stored : files_.names()) {
      if (!stored.starts_with(peft::kTensorPrefix)) continue;  // Loading refuses it.
      const std::string name = stored.substr(peft::kTensorPrefix.size());
      (base.carries(name) ? carried_ : own_).push_back(name);
    }
  }

  StoredAdapter read() && {
    find_whole_modules();
    refuse_other_tensors();
    find_targets();
    refuse_other_factors();
    find_carried();
    find_tokens();
    find_tables();
    check_tokens();
    return std::move(adapter_);
  }

 private:
  bool has(const std::string& name) const { return files_.contains(peft::tensor_name(name)); }

  bool is_in_tower(const std::string& name) const {
    return base_->sees_pictures() &&
           std::ranges::any_of(base_->tower.value().roots, [&](const std::string& root) {
             return name.starts_with(root + '.');
           });
  }

  // An adapter's config spells modules as its tensors do.
  std::string in_config(const std::string& module) const {
    for (const Renaming& names : base_->renamed) {
      if (!module.starts_with(names.loaded)) continue;
      std::string other = names.stored + module.substr(names.loaded.size());
      if (as_written_.contains(peft::tensor_name(other + std::string(kFactorA)))) return other;
    }
    return module;
  }

  bool tunes(const std::string& module) const {
    return std::ranges::count(adapter_.lora.also_train, module) > 0;
  }

  // Before 0.22, PEFT matched `modules_to_save` by any tail, even inside a word. In a tower they
  // may hold other modules, as a projector does.
  void find_whole_modules() {
    Names& whole = adapter_.lora.also_train;
    for (const std::string& name : std::exchange(whole, {})) {
      bool found = std::ranges::any_of(carried_, [&](const std::string& tensor) {
        return tensor.find(name + '.') != std::string::npos;
      });
      if (found) adapter_.carried_modules.push_back(name);
      for (const std::string& tensor : own_) {
        const bool is_beneath =
            is_in_tower(tensor) && ('.' + tensor).find('.' + name + '.') != std::string::npos;
        if (!tensor.ends_with(name + ".weight") && !is_beneath) continue;
        if (!tunes(module_of(tensor))) whole.push_back(module_of(tensor));
        found = true;
      }
      if (!found) whole.push_back(name);  // Building or loading the model says what is wrong.
    }
    if (base_->tied && config_.keys().flag("ensure_weight_tying") &&
        tunes(base_->embedding) != tunes(base_->head))
      whole.push_back(tunes(base_->head) ? base_->embedding : base_->head);
  }

  void refuse_other_tensors() const {
    const Config& keys = config_.keys();
    if (has(base_->embedding + ".lora_embedding_A")) {
      keys.refuse("target_modules",
                  "ftune has no LoRA on the embedding. Merge this adapter with PEFT first");
    }
    // The key does nothing to modules that have no bias.
    const auto is_trained_bias = [&](const std::string& name) {
      return name.ends_with(".bias") && !tunes(module_of(name));
    };
    if (keys.text("bias", "none") != "none" && (std::ranges::any_of(own_, is_trained_bias) ||
                                                std::ranges::any_of(carried_, is_trained_bias)))
      keys.refuse("bias", "ftune reads no adapter with trained biases. Merge it with PEFT first");
  }

  void find_targets() {
    Names& targets = adapter_.lora.targets;
    std::ranges::copy_if(projections(*base_), std::back_inserter(targets),
                         [&](const std::string& module) {
                           // PEFT's targets may match more than it adapted: transformers has no MTP
                           // module, and can load a model without its tower.
                           const bool is_optional = base_->is_in_mtp(module) || is_in_tower(module);
                           return config_.targets(in_config(module)) &&
                                  (!is_optional || has(module + std::string(kFactorA)));
                         });
    if (has(base_->head + std::string(kFactorA))) targets.push_back(base_->head);
    if (targets.empty()) {
      config_.keys().refuse("target_modules",
                            "this model has no such projection. Is it the adapter's base?");
    }
    for (const std::string& module : targets)
      adapter_.sizes[module] = config_.size(in_config(module));
  }

  void refuse_other_factors() const {
    for (const std::string& name : own_) {
      if (!is_in_tower(name) || !name.ends_with(kFactorA)) continue;
      const std::string module = name.substr(0, name.size() - kFactorA.size());
      if (adapter_.sizes.contains(module)) continue;
      config_.keys().refuse(
          "target_modules",
          fmt::format("ftune runs no LoRA on {}. Use `ftune export --merge` first", module));
    }
  }

  void find_carried() {
    for (const std::string& name : carried_) {
      adapter_.frozen.insert(peft::tensor_name(name));
      if (!name.ends_with(kFactorA)) continue;
      const std::string module = name.substr(0, name.size() - kFactorA.size());
      adapter_.sizes[adapter_.carried_targets.emplace_back(carried_name(module))] =
          config_.size(module);
    }
  }

  // The config has one list for the embedding, or a list for each table by the end of its name.
  std::vector<std::int32_t> listed_tokens(const std::string& table) const {
    const std::string key = "trainable_token_indices";
    const Config& keys = config_.keys();
    if (!keys.is_set(key)) return {};
    if (!keys.json().at(key).is_object())
      return table == base_->embedding ? keys.ids(key) : std::vector<std::int32_t>();
    for (const std::string& name : keys.section(key).keys()) {
      if (peft::names_module(name, table)) return keys.section(key).ids(name);
    }
    return {};
  }

  void find_tokens() {
    for (const std::string& table : {base_->embedding, base_->head}) {
      const std::vector<std::int32_t> ids = listed_tokens(table);
      if (ids.empty()) continue;
      if (std::set(ids.begin(), ids.end()).size() < ids.size() || std::ranges::min(ids) < 0)
        config_.keys().refuse("trainable_token_indices", "expected ids of tokens, each once");
      adapter_.tokens[table] = ids;
    }
    // Its rows alone can make a table longer, if they leave no gap.
    if (const auto first = adapter_.tokens.begin(); first != adapter_.tokens.end()) {
      while (std::ranges::count(first->second, adapter_.vocabulary) > 0) ++adapter_.vocabulary;
    }
  }

  void check_tokens() const {
    for (const auto& [table, ids] : adapter_.tokens) {
      if (std::ranges::max(ids) < adapter_.vocabulary) continue;
      config_.keys().refuse("trainable_token_indices",
                            fmt::format("{} has only {} rows", table, adapter_.vocabulary));
    }
    const auto rows_of = [&](const std::string& table) {
      return adapter_.tokens.contains(table) ? adapter_.tokens.at(table)
                                             : std::vector<std::int32_t>();
    };
    const std::vector<std::int32_t> of_head = rows_of(base_->head);
    if (adapter_.tied && !of_head.empty() && of_head != rows_of(base_->embedding))
      config_.keys().refuse("trainable_token_indices", "expected the same for tied tables");
  }

  // PEFT stores a table that wasn't trained too, if it was resized or has an adapter.
  std::optional<std::string> frozen_table(const std::string& module) const {
    for (const char* place : {".base_layer", ".token_adapter.base_layer", ".original_module", ""}) {
      const std::string name = module + place + ".weight";
      if (has(name) && !(tunes(module) && name == module + ".weight"))
        return peft::tensor_name(name);
    }
    return std::nullopt;
  }

  std::optional<std::string> table_in_use(const std::string& module) const {
    if (!tunes(module)) return frozen_table(module);
    const std::string name = module + ".weight";
    return has(name) ? std::optional(peft::tensor_name(name)) : std::nullopt;
  }

  void find_tables() {
    const auto embedding = table_in_use(base_->embedding);
    const auto head = table_in_use(base_->head);
    adapter_.tied = base_->tied && tunes(base_->embedding) == tunes(base_->head) &&
                    (!embedding || !head || files_.view(*embedding).equal(files_.view(*head)));
    if (!embedding && !head) return;
    const Tensor stored = files_.meta_tensor(embedding ? *embedding : *head);
    if (stored.dim() == 2 && stored.size(0) > 0) adapter_.vocabulary = stored.size(0);
    place_table(base_->embedding, base_->head);
    place_table(base_->head, base_->embedding);
  }

  void place_table(const std::string& module, const std::string& other) {
    const bool resized = adapter_.vocabulary != base_->vocabulary;
    if (tunes(module) && !resized) return;
    std::optional<std::string> name = table_in_use(module);
    if (!name && resized && base_->tied) name = frozen_table(other);
    if (!name && resized && !adapter_.tied && !adapter_.tokens.contains(module)) {
      throw InputError(
          "{}: its {} is resized from {} to {} tokens, but it has no {} of that size. Save it "
          "again with both in modules_to_save",
          (adapter_.folder / peft::kWeightsFile).string(), other, base_->vocabulary,
          adapter_.vocabulary, module);
    }
    if (!name) return;
    adapter_.tables[module + ".weight"] = *name;
    if (!tunes(module)) adapter_.frozen.insert(*name);
  }

  const ModelDescription* base_;
  peft::AdapterConfig config_;
  TensorFiles as_written_;
  TensorFiles files_;
  StoredAdapter adapter_;
  Names own_;
  Names carried_;
};

}  // namespace

StoredAdapter read_adapter(const Path& folder, const ModelDescription& base) {
  return AdapterReader(folder, base).read();
}

TensorFiles open_adapter(const Path& folder, const ModelDescription& model) {
  TensorFiles files(folder / peft::kWeightsFile);
  // An adapter may spell modules in any way that the base's files can.
  for (const Renaming& names : model.renamed)
    files.rename(peft::tensor_name(names.stored), peft::tensor_name(names.loaded));
  return files;
}

std::string carried_name(std::string_view name) {
  for (const std::string_view start : std::initializer_list<std::string_view>{
           peft::kTensorPrefix, "model.", "vision_tower.", "vision_model."}) {
    if (name.starts_with(start)) name.remove_prefix(start.size());
  }
  return std::string(name);
}

}  // namespace ftune
