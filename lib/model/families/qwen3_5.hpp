#pragma once

#include <string>
#include <string_view>

#include "model/description.hpp"
#include "weights/config.hpp"

namespace ftune::families {

// What Qwen4 shares with Qwen3.5.
struct QwenHybrid {
  std::string root;
  bool has_experts = false;
  std::string_view attention_type = "full_attention";  // Its other name in `layer_types`.
};
ModelDescription describe_qwen_hybrid(const Config& text, const QwenHybrid& hybrid);

}  // namespace ftune::families
