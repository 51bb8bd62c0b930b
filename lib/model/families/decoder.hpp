// The Llama-style decoder that most families are, and the ways in which they vary it.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "model/description.hpp"
#include "model/families/rope.hpp"
#include "weights/config.hpp"

namespace ftune::families {

using Windows = std::vector<std::optional<std::int64_t>>;

struct Decoder {
  std::string root = "model";
  std::string activation_key = "hidden_act";

  // What absent keys mean, where that is not what follows from the other sizes.
  std::optional<std::int64_t> default_kv_heads;
  std::optional<std::int64_t> default_head_size;

  bool qkv_bias = false;
  bool out_bias = false;
  bool mlp_bias = false;
  bool head_norms = false;
  double norm_offset = 0;
  bool branch_norms = false;
  std::optional<double> attention_scale;  // In place of 1 / √head_size.
  double branch_scale = 1;
  std::optional<ops::QueryScaling> query_scaling;
  // Each has one for each layer, or none at all.
  Windows windows;
  std::vector<Rope> ropes;
};

ModelDescription describe_decoder(const Config& config, const Decoder& decoder);

AttentionDescription describe_attention(const Config& config, const Decoder& decoder,
                                        const std::string& module, const NormDescription& norm,
                                        std::int64_t layer = 0);

// For each layer, whether `layer_types` calls it sliding; or without that, `otherwise`.
std::vector<bool> sliding_layers(const Config& config,
                                 const std::function<bool(std::int64_t)>& otherwise);

// `sliding_window`: 4,096 if absent, and none if null.
std::optional<std::int64_t> sliding_window(const Config& config);

// With `use_sliding_window`, the layers that `layer_types` says, or those from `max_window_layers`.
Windows windows_by_layer(const Config& config);

}  // namespace ftune::families
