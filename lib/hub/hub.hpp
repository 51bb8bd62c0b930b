// From a model's name to its files. docs/hub.md describes the cache and the settings.
#pragma once

#include <string>

#include "support/files.hpp"

namespace ftune {

// Each includes those before it.
enum class ModelFiles {
  config,     // config.json and generation_config.json, or an adapter's adapter_config.json
  tokenizer,  // the tokenizer and its chat templates
  all,        // the safetensors weights, of a model or of a PEFT adapter
};

// The folder that holds those of the `wanted` files that the model has. A folder's `name` is
// returned as it is; a Hub id is fetched into the cache that Hugging Face's libraries share.
// Throws InputError if there is no such model or no access to it, and Error if a transfer fails.
Path locate_model(const std::string& name, const std::string& revision, ModelFiles wanted);

}  // namespace ftune
