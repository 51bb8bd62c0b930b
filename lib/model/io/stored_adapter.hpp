// What a PEFT adapter's files do to a model, whichever tool wrote them.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "model/description.hpp"
#include "weights/peft.hpp"
#include "weights/safetensors.hpp"

namespace ftune {

struct StoredAdapter {
  Path folder;
  LoraRecipe lora;        // With whole names, of the modules that ftune runs.
  peft::LoraSizes sizes;  // Of each of those targets, and of `carried_targets`.
  peft::TrainableTokens tokens;

  std::int64_t vocabulary = 0;
  bool tied = false;
  // The embedding's or the head's weight -> the tensor that takes the place of the base's.
  std::map<std::string, std::string> tables;

  // The tensors that training leaves as they are: frozen tables, and those of a vision tower.
  std::set<std::string> frozen;
  // What the config says of the latter.
  std::vector<std::string> carried_targets;
  std::vector<std::string> carried_modules;
};

// Throws InputError for an adapter that ftune would run otherwise than PEFT does.
StoredAdapter read_adapter(const Path& folder, const ModelDescription& base);

// Its tensors, under the names that the model has for their modules.
TensorFiles open_adapter(const Path& folder, const ModelDescription& model);

// Of a tensor or a module that the model only carries along: the end of its name, which is the same
// in a model's files and in adapters, from any version of transformers.
std::string carried_name(std::string_view name);

}  // namespace ftune
