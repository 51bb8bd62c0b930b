// What a rollout keeps in its memory, worked out from shapes alone.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/pages.hpp"
#include "model/model.hpp"
#include "plan/layout.hpp"

namespace ftune {

struct RolloutShape {
  std::int64_t most_sequences = 1;  // That are decoded together.
  std::int64_t longest_prompt = 1;
  std::int64_t longest_completion = 1;
  std::int64_t group = 1;  // How many sequences usually share a prompt. It sizes ample memory.
};

constexpr std::int64_t pages_for(std::int64_t tokens) {
  return round_up(tokens, kernels::kPageTokens) / kernels::kPageTokens;
}

// The memory holds the passes' scratch, then the head's products, the recurrent blocks' memories,
// and the pages.
struct Footprint {
  // `outline` is on the meta device.
  Footprint(const Model& outline, const RolloutShape& shape);

  std::int64_t bytes(std::int64_t pages) const {
    return scratch_bytes + product_bytes + memory_bytes + pages * page_bytes;
  }

  Layout prefill;
  Layout step;
  std::int64_t scratch_bytes = 0;
  std::int64_t product_bytes = 0;
  std::int64_t memory_bytes = 0;  // These two are over all blocks.
  std::int64_t page_bytes = 0;

  std::int64_t table_width;  // The most pages that a sequence has.
  std::int64_t least_pages;
  std::int64_t ample_pages;
};

// Page 0 belongs to no sequence: the rows that fill up a batch write there.
inline constexpr std::int64_t kSparePages = 1;

// Recurrent blocks remember each sequence in a slot. Slot 0 is spare too, and slot 1 has the latest
// prompt, from which each of its sequences starts.
inline constexpr std::int64_t kPromptSlot = 1;
inline constexpr std::int64_t kSpareSlots = 2;

// How many rows of a prompt go through an MLP at a time.
inline constexpr std::int64_t kPrefillTile = 2048;

// A cache of `pages` pages for each block, as views of the bytes `memory`.
std::vector<ops::Pages> pages_in(const Tensor& memory, const Model& model, std::int64_t pages);

// For each block, the slots of this many sequences, as views of the bytes `memory`.
std::vector<Tensor> memories_in(const Tensor& memory, const Model& model, std::int64_t sequences);

// [rows, vocabulary], as a view of the bytes `memory`.
Tensor products_in(const Tensor& memory, const Model& model, std::int64_t rows);

}  // namespace ftune
