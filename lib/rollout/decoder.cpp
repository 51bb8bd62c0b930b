#include "rollout/decoder.hpp"

#include <algorithm>
#include <array>
#include <bit>

#include <c10/util/ScopeExit.h>

#include "engine/passes.hpp"
#include "kernels/overlap.hpp"
#include "ops/spans.hpp"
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

// The state is these vectors, one after the other, and then the page table and its spans.
enum Field : std::uint8_t { kIds, kPositions, kKeys, kStarts, kSlots, kLagging, kFields };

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

Example untargeted(std::vector<std::int32_t> ids) {
  const std::size_t count = ids.size();
  return {std::move(ids), std::vector<std::uint8_t>(count)};
}

// On a GPU each count of rows takes a graph of its own, and a few spare rows cost next to nothing.
std::int64_t bucket_of(std::size_t count) {
  const auto rows = static_cast<std::int64_t>(std::bit_ceil(std::max<std::size_t>(count, 8)));
  return std::min(rows, round_up(static_cast<std::int64_t>(count), ops::kFewRows));
}

// The rows of a decoding step in which a sequence has one for each of several tokens.
struct ExtensionRows {
  // Its neighbours share the pages that were full before the sequence's first row.
  void add(const Extension& sequence, std::int64_t index, std::int64_t table_width) {
    const std::int64_t position = sequence.position + index;
    if (index == 0 || ids.empty()) full_pages = (sequence.start + position) / kernels::kPageTokens;
    ids.push_back(sequence.ids[index]);
    positions.push_back(position);
    lagging.push_back(position - sequence.lag);
    starts.push_back(sequence.start);
    pages.insert(pages.end(), sequence.pages.begin(), sequence.pages.end());
    pages.resize(ids.size() * table_width);
    extents.push_back({sequence.start, sequence.start + position + 1,
                       full_pages * kernels::kPageTokens,
                       full_pages > 0 ? sequence.pages[full_pages - 1] : 0});
  }

  std::vector<std::int32_t> ids;
  std::vector<std::int64_t> positions;
  std::vector<std::int64_t> lagging;
  std::vector<std::int64_t> starts;
  std::vector<std::int64_t> pages;
  std::vector<ops::Extent> extents;
  std::int64_t full_pages = 0;
};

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
      state_(products_.new_empty({state_size(shape.most_sequences)}, at::kLong)) {
  const std::int64_t steps = state_.is_cuda() ? kStepsOnGpu : 1;
  sampled_ = {state_.new_empty({steps, shape.most_sequences}, at::kLong),
              state_.new_empty({steps, shape.most_sequences}, at::kFloat)};
}

// All rows show one list, of all the sequences' pages.
void Decoder::prefill(std::span<const Prefill> sequences) const {
  std::vector<Example> examples;
  std::vector<std::int64_t> pages;
  std::vector<std::int64_t> starts;
  std::vector<std::int64_t> slots;
  for (const Prefill& sequence : sequences) {
    examples.push_back(untargeted(sequence.ids));
    examples.back().pictures = sequence.pictures;
    starts.insert(starts.end(), sequence.ids.size(),
                  std::ssize(pages) * kernels::kPageTokens + sequence.start);
    pages.insert(pages.end(), sequence.pages.begin(), sequence.pages.end());
    slots.push_back(sequence.slot);
  }
  const at::Device device = model_->device();
  const Batch batch = pack(examples, device);
  const Cache cache{
      .pages = pages_,
      .table = {upload(pages, device).expand({batch.tokens(), -1}), upload(starts, device)},
      .states = states_,
      .slots = upload(slots, device)};
  arena_.run(footprint_.prefill, [&] { LayerLoop(*model_, batch, kPrefillTile).infer(&cache); });
}

// Each layer stores all the rows' keys and values before any row attends. That doesn't hold in a
// step's graph, whose overlapping launches read all but a row's last pages early.
void Decoder::extend(std::span<const Extension> sequences) const {
  std::vector<ExtensionRows> all;
  for (const Extension& sequence : sequences) {
    for (std::int64_t index = 0; index < std::ssize(sequence.ids); ++index) {
      if (all.empty() || std::ssize(all.back().ids) == footprint_.extension_tokens)
        all.emplace_back();
      all.back().add(sequence, index, footprint_.table_width);
    }
  }
  const at::Device device = model_->device();
  for (const ExtensionRows& pass : all) {
    const std::int64_t rows = std::ssize(pass.ids);
    Batch batch = pack(std::array{untargeted(pass.ids)}, device);
    batch.positions = upload(pass.positions, device);
    if (model_->tower) batch.lagging_positions = upload(pass.lagging, device);
    const ops::PageTable table{upload(pass.pages, device).view({rows, -1}),
                               upload(pass.starts, device),
                               upload(ops::span_table(pass.extents, rows), device)};
    const Cache cache{pages_, table, /*decoding=*/true, states_};
    arena_.run(footprint_.extension(rows), [&] { LayerLoop(*model_, batch, rows).infer(&cache); });
  }
}

void Decoder::set_states(std::int64_t slot, std::optional<std::int64_t> source) const {
  for (const Tensor& slots : states_) {
    if (!slots.defined() || source == slot) continue;
    source ? slots[slot].copy_(slots[*source]) : slots[slot].zero_();
  }
}

void Decoder::clear_states() const {
  for (const Tensor& slots : states_) {
    if (slots.defined()) slots.zero_();
  }
}

std::int64_t Decoder::state_size(std::int64_t rows) const {
  return rows * (kFields + footprint_.table_width) + ops::SpanLimits(rows).table_size;
}

Decoder::Rows Decoder::state_of(std::int64_t rows) const {
  const auto field = [&](Field which) { return state_.narrow(0, which * rows, rows); };
  const std::int64_t spans = rows * (kFields + footprint_.table_width);
  return {field(kIds),
          field(kPositions),
          field(kKeys),
          {state_.slice(0, kFields * rows, spans).view({rows, -1}), field(kStarts),
           state_.slice(0, spans, state_size(rows))},
          field(kSlots),
          field(kLagging)};
}

// Rows beyond the cursors get zeros, which make a sequence that starts in the spare page. They are
// routed too, and so decide how the experts' sums are cut: each has a free slot to itself, so that
// they repeat to the bit. Without cursors, all have the spare slot.
void Decoder::load(std::span<const Cursor> cursors, std::int64_t rows, std::int64_t steps) const {
  std::vector<std::int64_t> state(rows * (kFields + footprint_.table_width));
  std::vector<ops::Extent> extents;
  for (std::int64_t row = 0; const Cursor& cursor : cursors) {
    state[kIds * rows + row] = cursor.id;
    state[kPositions * rows + row] = cursor.position;
    state[kLagging * rows + row] = cursor.position - cursor.lag;
    state[kKeys * rows + row] = static_cast<std::int64_t>(cursor.key.value());
    state[kStarts * rows + row] = cursor.start;
    state[kSlots * rows + row] = cursor.slot;
    std::ranges::copy(cursor.pages, state.begin() + kFields * rows + row * footprint_.table_width);
    extents.push_back({cursor.start, cursor.start + cursor.position + steps,
                       cursor.prompt_pages * kernels::kPageTokens, cursor.pages.front()});
    ++row;
  }
  for (std::int64_t row = std::ssize(cursors), slot = kSpareSlots; row > 0 && row < rows; ++slot) {
    if (std::ranges::count(cursors, slot, &Cursor::slot) == 0) state[kSlots * rows + row++] = slot;
  }
  const std::vector<std::int64_t> spans = ops::span_table(extents, rows);
  state.insert(state.end(), spans.begin(), spans.end());
  state_.narrow(0, 0, std::ssize(state)).copy_(upload(state, state_.device()));
}

const std::function<void()>& Decoder::step_for(std::int64_t rows) {
  if (const auto found = steps_.find(rows); found != steps_.end()) return found->second;
  const Rows state = state_of(rows);
  Batch batch = pack(std::array{untargeted(std::vector<std::int32_t>(rows))}, model_->device());
  batch.ids = state.ids;
  batch.positions = state.positions;
  if (model_->tower) batch.lagging_positions = state.lagging_positions;
  const auto step = [this, batch, state] {
    const Cache cache{pages_, state.table, /*decoding=*/true, states_, state.slots};
    arena_.run(footprint_.step(batch.tokens()), [&] {
      passes::next_products(*model_, batch, cache, products_.narrow(0, 0, batch.tokens()));
    });
  };
  if (!state_.is_cuda() || !model_->can_be_captured() ||
      footprint_.step_reference_bytes > kMostBytesInAGraph)
    return steps_[rows] = step;
  load({}, rows, 1);  // So that the rehearsal takes no sequence's recurrent states further.
  step();
  kernels::launches_overlap = compute_capability(model_->device()) >= kernels::kOverlapCapability;
  const auto apart_again = c10::make_scope_exit([] { kernels::launches_overlap = false; });
  const Graph graph(model_->device(), step);
  return steps_[rows] = [graph, its_tensors = batch] { graph.run(); };
}

ops::Sampled Decoder::decode(std::span<const Cursor> cursors, std::int64_t steps,
                             const kernels::Filters& filters) {
  const std::int64_t count = std::ssize(cursors);
  const std::int64_t rows =
      state_.is_cuda() ? std::min(bucket_of(cursors.size()), most_rows()) : count;
  const std::function<void()>& step = step_for(rows);
  load(cursors, rows, steps);

  const Rows state = state_of(rows);
  const Tile used{0, count};
  for (std::int64_t i = 0; i < steps; ++i) {
    step();
    const ops::Sampled sampled{used.of(sampled_.ids[i]), used.of(sampled_.log_probabilities[i])};
    ops::sample(used.of(products_), model_->head, filters,
                {used.of(state.keys), used.of(state.positions)}, sampled);
    used.of(state.ids).copy_(sampled.ids);
    used.of(state.positions).add_(1);
    if (model_->tower) used.of(state.lagging_positions).add_(1);
  }
  const auto fetch = [&](const Tensor& all) {
    return all.cpu().narrow(0, 0, steps).narrow(1, 0, count);
  };
  return {fetch(sampled_.ids), fetch(sampled_.log_probabilities)};
}

}  // namespace ftune
