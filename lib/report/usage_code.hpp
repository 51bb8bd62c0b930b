#pragma once

#include <string>

#include "recipe/result_settings.hpp"

namespace ftune {

// A Python program that loads a result from its own folder with transformers, and PEFT if it is an
// `adapter`, and replies as `ftune generate --prompt` does.
std::string usage_code(const ResultSettings& settings, bool adapter, bool has_template);

}  // namespace ftune
