// llama.cpp has one fixed graph for each architecture, and reads only a few of its settings from a
// file. Whatever else a config asks for, it would ignore without a word.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string_view>
#include <variant>
#include <vector>

#include "model/description.hpp"

namespace ftune::gguf {

// What that graph does, where it isn't what most do.
struct Architecture {
  enum class Windows : std::uint8_t { ignored, periodic, listed };
  enum class Scale : std::uint8_t { by_head_size, stated, by_width_at_62_layers, one };
  enum class LocalRope : std::uint8_t { as_global, unscaled, own };
  enum class Unrotated : std::uint8_t { none, every_fourth, global, all_or_none, all };

  std::string_view name;
  std::string_view name_with_experts;

  kernels::Activation activation = kernels::Activation::silu;
  bool biases = false;            // Of attention and dense MLPs.
  bool heads_fill_width = false;  // Whether it takes a head's size to be width / heads.
  bool unties = false;            // Whether it wants the head's weight although that is tied.
  Windows windows = Windows::ignored;
  Scale scale = Scale::by_head_size;

  bool rotates_neighbours = false;  // Rather than each element with the one half a head on.
  bool rope_factors = false;        // Whether a tensor can divide each of RoPE's frequencies.
  LocalRope local_rope = LocalRope::as_global;
  Unrotated unrotated = Unrotated::none;

  std::string_view mlp_norm = "ffn_norm";
  std::string_view final_norm = "output_norm";

  // Throws InputError, saying that it can't run a model with `feature`.
  [[noreturn]] void refuse(std::string_view feature) const;
};

// The one that runs `model`. Throws InputError if there is none, or if it would compute something
// else.
Architecture architecture_for(std::string_view model_type, const ModelDescription& model);

// Each layer's block of this kind, or null.
template <typename Block>
std::vector<const Block*> by_layer(const ModelDescription& model) {
  std::vector<const Block*> blocks(model.blocks.size() / model.blocks_each_layer);
  for (std::size_t i = 0; i < model.blocks.size(); ++i) {
    if (const auto* block = std::get_if<Block>(&model.blocks[i]))
      blocks[i / model.blocks_each_layer] = block;
  }
  return blocks;
}

// The first block of this kind, or null.
template <typename Block>
const Block* first_of(const ModelDescription& model) {
  for (const BlockDescription& block : model.blocks) {
    if (const auto* found = std::get_if<Block>(&block)) return found;
  }
  return nullptr;
}

inline bool rotates(const AttentionDescription& attention) {
  return attention.frequencies.front() != 0;
}

// The n for which every n-th layer is marked and no other, or 0 if there is none.
std::int64_t period_of(const std::vector<bool>& marked);

// For each layer, whether it has attention without a window.
std::vector<bool> global_layers(const ModelDescription& model);

}  // namespace ftune::gguf
