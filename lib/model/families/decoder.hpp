// The Llama-style decoder that most families are, and the ways in which they vary it.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "model/description.hpp"
#include "weights/config.hpp"

namespace ftune::families {

using Windows = std::vector<std::optional<std::int64_t>>;

struct Decoder {
  // What absent keys mean, where that is not what follows from the other sizes.
  std::optional<std::int64_t> default_kv_heads;
  std::optional<std::int64_t> default_head_size;

  bool qkv_bias = false;
  bool out_bias = false;
  bool mlp_bias = false;
  bool head_norms = false;
  std::optional<double> attention_scale;  // In place of 1 / √head_size.
  double branch_scale = 1;
  Windows windows;  // One for each layer, or none at all.
};

ModelDescription describe_decoder(const Config& config, const Decoder& decoder);

// `sliding_window`: 4,096 if absent, and none if null.
std::optional<std::int64_t> sliding_window(const Config& config);

// With `use_sliding_window`, the layers that `layer_types` says, or those from `max_window_layers`.
Windows windows_by_layer(const Config& config);

}  // namespace ftune::families
