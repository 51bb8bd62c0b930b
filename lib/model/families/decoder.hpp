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
  std::string mlp = ".mlp";
  std::string mlp_size_key = "intermediate_size";

  // What absent keys mean, where that is not what follows from the other sizes.
  std::optional<std::int64_t> default_kv_heads;
  std::optional<std::int64_t> default_head_size;

  bool qkv_bias = false;
  bool out_bias = false;
  bool mlp_bias = false;
  bool head_norms = false;
  OutputGate gate = OutputGate::none;
  bool has_layers_without_rope = false;  // See remove_rope.
  bool partial_rope = false;             // Whether it heeds partial_rotary_factor.
  double norm_offset = 0;
  bool branch_norms = false;
  std::optional<double> attention_scale;  // In place of 1 / √head_size.
  double branch_scale = 1;
  std::optional<ops::QueryScaling> query_scaling;
  // Each has one for each layer, or none at all.
  Windows windows;
  std::vector<Rope> ropes;
  std::vector<Config> layer_configs;  // Where the layers differ in their sizes.
};

ModelDescription describe_decoder(const Config& config, const Decoder& decoder);

AttentionDescription describe_attention(const Config& config, const Decoder& decoder,
                                        const std::string& module, const NormDescription& norm,
                                        std::int64_t layer = 0);

// gate_proj and up_proj, and then down_proj, in `module`.
LinearPair gated_mlp(const std::string& module, std::int64_t width, std::int64_t inner,
                     bool bias = false);

NormDescription renamed(NormDescription norm, const std::string& module);
NormDescription weightless(NormDescription norm);

void remove_rope(AttentionDescription& attention);
// Makes its projections one module, and so gives them one adapter.
void fuse_parts(LinearDescription& linear, const std::string& module);

// For each layer, whether `layer_types` gives it `type` rather than full attention; or without that
// key, `otherwise`.
std::vector<bool> layers_of_type(const Config& config, std::string_view type,
                                 const std::function<bool(std::int64_t)>& otherwise,
                                 std::string_view also_full = "full_attention");

// `sliding_window`: 4,096 if absent, and none if null.
std::optional<std::int64_t> sliding_window(const Config& config);

// That window for the layers that slide.
Windows windows_where(const std::vector<bool>& slides, const Config& config);

// With `use_sliding_window`, the layers that `layer_types` says, or those from `max_window_layers`.
Windows windows_by_layer(const Config& config);

}  // namespace ftune::families
