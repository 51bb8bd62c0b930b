// The device's side of a rollout. Between calls it remembers nothing but what is in the pages and
// slots.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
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
};

class Decoder {
 public:
  Decoder(const Model& model, const Model& meta_model, const RolloutShape& shape,
          at::TensorList memory);
  // Its steps hold its address.
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;

  std::int64_t pages() const { return page_count_; }

  // How many steps are worth taking without a look at their tokens.
  std::int64_t most_steps() const { return sampled_.ids.size(0); }

  // Computes the beginning of a sequence, and stores it in `pages` from slot `start` on.
  void prefill(std::span<const std::int32_t> ids, const std::vector<std::int64_t>& pages,
               std::int64_t start) const;

  // Gives `slot` the recurrent states of the latest prefill; or with `from_prefill` off, none.
  void start_in(std::int64_t slot, bool from_prefill) const;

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
  };

  Rows state_of(std::int64_t rows) const;
  void load(std::span<const Cursor> cursors, std::int64_t rows) const;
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
