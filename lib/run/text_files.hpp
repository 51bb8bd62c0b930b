// The files of a result that aren't its weights: the tokenizer, the chat template and the record.
#pragma once

#include <optional>
#include <string>

#include <nlohmann/json_fwd.hpp>

#include "recipe/result_settings.hpp"
#include "weights/folder.hpp"

namespace ftune {

// How a result is to be used.
struct Usage {
  ResultSettings settings;
  // Without defaults. If there is none, it is the one beside the tokenizer.
  std::optional<std::string> chat_template;
};

// Those of the two folders, with the record, and with its settings written into the chat template
// and the generation config, where other programs look for them.
OutputFolder text_files(const Path& base_folder, const Path& text_folder, const Usage& usage);

// The text of a config, without the keys in which transformers notes where it read a model from.
std::string portable_text(nlohmann::ordered_json config);

}  // namespace ftune
