#include "rollout/decoder.hpp"

#include <algorithm>
#include <bit>

#include "engine/passes.hpp"
#include "support/error.hpp"
#include "support/strings.hpp"
#include "tensor/device.hpp"
#include "tensor/graph.hpp"

namespace ftune {
namespace {

// A sequence that ends early in a run of steps idles for the rest of it.
constexpr std::int64_t kStepsOnGpu = 8;
// A graph keeps its temporaries for good, so only small ones fit the plan's allowance for graphs.
constexpr std::int64_t kMostBytesInAGraph = 32 << 20;

// The state is these vectors, one after the other, and then the page table.
enum Field : std::uint8_t { kIds, kPositions, kKeys, kStarts, kSlots, kFields };

std::int64_t pages_that_fit(const Footprint& footprint, at::TensorList memory) {
  std::vector<std::int64_t> rooms;
  for (const std::int64_t least : footprint.shares(footprint.least_pages)) {
    rooms.push_back(memory.at(rooms.size()).numel());
    if (rooms.back() < least) {
      throw Error("rollouts need {} of memory, but were given {}", human_bytes(least),
                  human_bytes(rooms.back()));
    }
  }
  return footprint.pages_within(rooms);
}

Batch batch_of(std::vector<std::int32_t> ids, at::Device device) {
  const std::size_t count = ids.size();
  const Example example{std::move(ids), std::vector<std::uint8_t>(count)};
  return pack({&example, 1}, device);
}

}  // namespace

Decoder::Decoder(const Model& model, const Model& meta_model, const RolloutShape& shape,
                 at::TensorList memory)
    : model_(&model),
      footprint_(meta_model.split_like(model.partitions()), shape),
      page_count_(pages_that_fit(footprint_, memory)),
      arena_(memory.vec()),
      products_(products_in(memory.front().slice(0, footprint_.partitions.front().scratch_bytes),
                            model, shape.most_sequences)),
      states_(states_in(footprint_.for_states(memory), model, shape.most_sequences)),
      pages_(pages_in(footprint_.for_pages(memory), model, page_count_)),
      state_(products_.new_empty({shape.most_sequences * (kFields + footprint_.table_width)},
                                 at::kLong)) {
  const std::int64_t steps = state_.is_cuda() ? kStepsOnGpu : 1;
  sampled_ = {state_.new_empty({steps, shape.most_sequences}, at::kLong),
              state_.new_empty({steps, shape.most_sequences}, at::kFloat)};
}

void Decoder::prefill(std::span<const std::int32_t> ids, const std::vector<std::int64_t>& pages,
                      std::int64_t start) const {
  const at::Device device = model_->device();
  const Batch batch = batch_of({ids.begin(), ids.end()}, device);
  const Cache cache{.pages = pages_,
                    .table = {upload(pages, device).expand({batch.tokens(), -1}),
                              upload(std::vector(ids.size(), start), device)},
                    .states = states_,
                    .slots = upload(std::vector{kPromptSlot}, device)};
  arena_.run(footprint_.prefill, [&] { LayerLoop(*model_, batch, kPrefillTile).infer(&cache); });
}

void Decoder::start_in(std::int64_t slot, bool from_prefill) const {
  for (const Tensor& slots : states_) {
    if (!slots.defined()) continue;
    if (from_prefill) {
      slots[slot].copy_(slots[kPromptSlot]);
    } else {
      slots[slot].zero_();
    }
  }
}

Decoder::Rows Decoder::state_of(std::int64_t rows) const {
  const auto field = [&](Field which) { return state_.narrow(0, which * rows, rows); };
  const Tensor pages = state_.narrow(0, kFields * rows, rows * footprint_.table_width);
  return {field(kIds),
          field(kPositions),
          field(kKeys),
          {pages.view({rows, -1}), field(kStarts)},
          field(kSlots)};
}

// Rows beyond the cursors get zeros, which make a sequence that starts in the spare page.
void Decoder::load(std::span<const Cursor> cursors, std::int64_t rows) const {
  std::vector<std::int64_t> state(rows * (kFields + footprint_.table_width));
  for (std::int64_t row = 0; const Cursor& cursor : cursors) {
    state[kIds * rows + row] = cursor.id;
    state[kPositions * rows + row] = cursor.position;
    state[kKeys * rows + row] = static_cast<std::int64_t>(cursor.key.value());
    state[kStarts * rows + row] = cursor.start;
    state[kSlots * rows + row] = cursor.slot;
    std::ranges::copy(cursor.pages, state.begin() + kFields * rows + row * footprint_.table_width);
    ++row;
  }
  state_.narrow(0, 0, std::ssize(state)).copy_(upload(state, state_.device()));
}

const std::function<void()>& Decoder::step_for(std::int64_t rows) {
  if (const auto found = steps_.find(rows); found != steps_.end()) return found->second;
  const Rows state = state_of(rows);
  Batch batch = batch_of(std::vector<std::int32_t>(rows), model_->device());
  batch.ids = state.ids;
  batch.positions = state.positions;
  const auto step = [this, batch, state] {
    const Cache cache{pages_, state.table, /*decoding=*/true, states_, state.slots};
    arena_.run(footprint_.step, [&] {
      passes::next_products(*model_, batch, cache, products_.narrow(0, 0, batch.tokens()));
    });
  };
  if (!state_.is_cuda() || !model_->can_be_captured() ||
      footprint_.step_reference_bytes > kMostBytesInAGraph)
    return steps_[rows] = step;
  load({}, rows);  // So that the rehearsal takes no sequence's recurrent states further.
  step();
  const Graph graph(model_->device(), step);
  return steps_[rows] = [graph, its_tensors = batch] { graph.run(); };
}

ops::Sampled Decoder::decode(std::span<const Cursor> cursors, std::int64_t steps,
                             const kernels::Filters& filters) {
  // On a GPU each count of rows takes a graph of its own, and spare rows cost next to nothing.
  const std::int64_t count = std::ssize(cursors);
  const auto bucket = static_cast<std::int64_t>(std::bit_ceil(cursors.size()));
  const std::int64_t rows =
      state_.is_cuda() ? std::min(std::max<std::int64_t>(bucket, 8), products_.size(0)) : count;
  const std::function<void()>& step = step_for(rows);
  load(cursors, rows);

  const Rows state = state_of(rows);
  const Tile used{0, count};
  for (std::int64_t i = 0; i < steps; ++i) {
    step();
    const ops::Sampled sampled{used.of(sampled_.ids[i]), used.of(sampled_.log_probabilities[i])};
    ops::sample(used.of(products_), model_->head, filters,
                {used.of(state.keys), used.of(state.positions)}, sampled);
    used.of(state.ids).copy_(sampled.ids);
    used.of(state.positions).add_(1);
  }
  const auto fetch = [&](const Tensor& all) {
    return all.cpu().narrow(0, 0, steps).narrow(1, 0, count);
  };
  return {fetch(sampled_.ids), fetch(sampled_.log_probabilities)};
}

}  // namespace ftune
