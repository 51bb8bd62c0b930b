// What a rollout keeps in its memory, worked out from shapes alone.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/kv_cache.hpp"
#include "model/model.hpp"
#include "ops/skinny.hpp"
#include "plan/layout.hpp"

namespace ftune {

struct RolloutShape {
  std::int64_t most_sequences = 1;  // That are decoded together.
  std::int64_t longest_prompt = 1;
  std::int64_t longest_completion = 1;
  std::int64_t group = 1;    // How many sequences usually share a prompt. It sizes ample memory.
  bool has_partner = false;  // Whether sequences may be answered, and go on.
};

constexpr std::int64_t pages_for(std::int64_t tokens) {
  return round_up(tokens, kernels::kPageTokens) / kernels::kPageTokens;
}

// On each partition, the memory holds the passes' scratch, then the head's products, the recurrent
// states, and the paged KV cache. A page has its part on every partition that has attention.
struct Footprint {
  struct Share {
    std::int64_t scratch_bytes = 0;
    std::int64_t product_bytes = 0;
    std::int64_t state_bytes = 0;  // These two are over all of its blocks.
    std::int64_t page_bytes = 0;

    std::int64_t bytes(std::int64_t pages) const {
      return scratch_bytes + product_bytes + state_bytes + pages * page_bytes;
    }
  };

  // `meta_model` is on the meta device.
  Footprint(const Model& meta_model, const RolloutShape& shape);

  // On each partition, and on all together.
  std::vector<std::int64_t> shares(std::int64_t pages) const;
  std::int64_t bytes(std::int64_t pages) const;
  // As many as fit into these bytes on each partition, but from `least_pages` to `ample_pages`.
  std::int64_t pages_within(const std::vector<std::int64_t>& rooms) const;
  // The same, for bytes that the partitions may share out as they need.
  std::int64_t pages_in_all(std::int64_t room) const;

  // Each partition's memory, from where the blocks' recurrent states or the pages start.
  std::vector<Tensor> for_states(at::TensorList memory) const;
  std::vector<Tensor> for_pages(at::TensorList memory) const;

  // A pass with few rows takes other paths than one with many.
  const Layout& step(std::int64_t rows) const {
    return rows <= ops::kFewRows ? short_step : long_step;
  }
  const Layout& extension(std::int64_t rows) const {
    return rows <= ops::kFewRows ? short_extension : long_extension;
  }

  Layout prefill;
  Layout short_step;
  Layout long_step;
  Layout short_extension;
  Layout long_extension;
  std::vector<Share> partitions;
  // Beside the memory, on a GPU, for ops that have no kernel.
  std::int64_t prefill_reference_bytes = 0;
  std::int64_t step_reference_bytes = 0;

  std::int64_t prefill_tokens;    // The most in one pass,
  std::int64_t prefill_segments;  // and from how many sequences.
  // The most that one pass appends to cached sequences. It is 0 without a partner, and for a
  // recurrent model, whose states have by then run on past the end of a turn.
  std::int64_t extension_tokens = 0;
  std::int64_t table_width;  // The most pages that a sequence has.
  std::int64_t least_pages;  // These run one sequence of the greatest length at a time,
  std::int64_t ample_pages;  // and these `most_sequences` of them.
};

// Page 0 belongs to no sequence: the rows that fill up a batch write there.
inline constexpr std::int64_t kSparePages = 1;

// Recurrent blocks remember each sequence in a slot. Slot 0 is spare too, and slot 1 has the latest
// prompt, from which each of its sequences starts.
inline constexpr std::int64_t kPromptSlot = 1;
inline constexpr std::int64_t kSpareSlots = 2;

// Prompts are prefilled together up to this many rows, and go through an MLP that many at a time.
inline constexpr std::int64_t kPrefillTile = 2048;

// A cache of `pages` pages for each block, as views of its partition's bytes in `memory`.
std::vector<ops::KvCache> pages_in(std::vector<Tensor> memory, const Model& model,
                                   std::int64_t pages);

// For each block, the slots of this many sequences, as views of its partition's bytes in `memory`.
std::vector<Tensor> states_in(std::vector<Tensor> memory, const Model& model,
                              std::int64_t sequences);

// [rows, vocabulary], as a view of the bytes `memory`.
Tensor products_in(const Tensor& memory, const Model& model, std::int64_t rows);

}  // namespace ftune
