// The device's side of a rollout. Between calls it remembers nothing but what is in the pages and
// slots.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "model/model.hpp"
#include "ops/sample.hpp"
#include "rollout/footprint.hpp"
#include "support/random.hpp"
#include "tensor/arena.hpp"

namespace ftune {

// Where a sequence stands. Its tokens before `position` are in its pages, from slot `start` of the
// first on.
struct Cursor {
  std::vector<std::int64_t> pages;
  std::int64_t start = 0;
  std::int64_t position = 0;
  std::int32_t id = 0;  // The token at `position`.
  RandomKey key;
  std::int64_t slot = 0;  // Of its recurrent states.
  std::int64_t prompt_pages =
      0;                 // The first so many. Neighbours with the same first page share them.
  std::int64_t lag = 0;  // See `grid_lag`.
};

// The beginning of a sequence, and where it is to be kept: as for a Cursor.
struct Prefill {
  std::vector<std::int32_t> ids;
  std::vector<std::int64_t> pages;
  std::int64_t start = 0;
  std::int64_t slot = 0;
  std::vector<Picture> pictures;
};

// Tokens that go into a sequence's pages from `position` on.
struct Extension {
  std::vector<std::int32_t> ids;
  std::vector<std::int64_t> pages;
  std::int64_t start = 0;
  std::int64_t position = 0;
  std::int64_t lag = 0;
};

class Decoder {
 public:
  Decoder(const Model& model, const Model& meta_model, const RolloutShape& shape,
          at::TensorList memory);
  // Its steps hold its address.
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;

  const Footprint& footprint() const { return footprint_; }
  std::int64_t pages() const { return page_count_; }

  std::int64_t most_rows() const { return products_.size(0); }
  // How many steps are worth taking without a look at their tokens.
  std::int64_t most_steps() const { return sampled_.ids.size(0); }

  // In one pass, within the footprint's limits.
  void prefill(std::span<const Prefill> sequences) const;
  // In as many passes as it takes. The footprint must have `extension_tokens`.
  void extend(std::span<const Extension> sequences) const;

  // Gives `slot` the recurrent states of another, or else those of a sequence with no tokens.
  void set_states(std::int64_t slot, std::optional<std::int64_t> source) const;
  void clear_states() const;

  // Samples `steps` tokens for each sequence, waiting for the device only at the end. The results
  // are [steps, cursors], on the host.
  ops::Sampled decode(std::span<const Cursor> cursors, std::int64_t steps,
                      const kernels::Filters& filters);

 private:
  // Views of `state_`, each with a row for each sequence.
  struct Rows {
    Tensor ids;
    Tensor positions;
    Tensor keys;
    ops::PageTable table;
    Tensor slots;
    Tensor lagging_positions;
  };

  Rows state_of(std::int64_t rows) const;
  std::int64_t state_size(std::int64_t rows) const;
  void load(std::span<const Cursor> cursors, std::int64_t rows, std::int64_t steps) const;
  const std::function<void()>& step_for(std::int64_t rows);

  const Model* model_;
  Footprint footprint_;
  std::int64_t page_count_;
  Arena arena_;
  Tensor products_;
  std::vector<Tensor> states_;
  std::vector<ops::KvCache> pages_;
  Tensor state_;
  ops::Sampled sampled_;
  std::map<std::int64_t, std::function<void()>> steps_;  // By their count of rows.
};

}  // namespace ftune
