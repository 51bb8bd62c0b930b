#include "engine/layer_loop.hpp"

#include <utility>

#include "model/blocks/balance_loss.hpp"
#include "model/vision/tower.hpp"
#include "ops/gradient_sum.hpp"
#include "ops/noise.hpp"
#include "ops/rows.hpp"
#include "ops/token_rows.hpp"
#include "support/error.hpp"
#include "tensor/arena.hpp"
#include "tensor/device.hpp"

namespace ftune {
namespace {

// Pages and recurrent states are with their blocks already. A prompt's rows all show one list of
// pages.
Cache moved(Cache cache, at::Device device) {
  Tensor& pages = cache.table.pages;
  const Tensor distinct = pages.stride(0) == 0 ? pages[0] : pages;
  pages = distinct.to(device).expand(pages.sizes());
  move_to(device, {&cache.table.starts, &cache.table.spans, &cache.slots});
  return cache;
}

}  // namespace

Activations spread_gradient(const Model& model, const Tensor& some, const Tensor& rows,
                            std::int64_t tokens) {
  Activations all(tokens, model.description.width_of_streams(), model.gradient_margin(),
                  some.options().dtype(model.stream_type));
  ops::add_rows(all.values().zero_().narrow(1, 0, model.description.width), rows, some);
  return all;
}

// Takes along all that blocks read, other than the stream.
at::Device LayerLoop::go_to(std::int64_t partition) {
  const at::Device device = model_->partitions()[partition].device;
  partition_ = partition;
  use_scratch_of(partition);
  moved_ = partition > 0 ? std::optional(given_->to(device)) : std::nullopt;
  if (given_cache_ != nullptr) cache_ = moved(*given_cache_, device);
  if (balance_ != nullptr) balance_->move_to(device);
  if (gradient_level_.defined()) gradient_level_ = gradient_level_.to(device);
  return device;
}

// A copy between GPUs waits for the streams of both, and holds both up until it is done. So the
// arenas on either side may be used again at once. Adding first is what the next norm would do.
void LayerLoop::carry(Stream& stream, std::int64_t partition) {
  if (partition == partition_) return;
  const Tensor sum = ops::add(stream.residual, stream.branch);
  const at::Device device = go_to(partition);
  stream = {scratch(sum.sizes(), sum.options().device(device)).copy_(sum)};
}

// The margin goes too, as only a contiguous copy needs no memory on the way.
void LayerLoop::carry(Activations& gradient, std::int64_t partition) {
  if (partition == partition_) return;
  const std::int64_t margin = model_->gradient_margin();
  const Tensor whole = gradient.with_margin(margin);
  const at::Device device = go_to(partition);
  gradient = Activations(whole.size(0), model_->description.width_of_streams(), margin,
                         whole.options().device(device));
  gradient.with_margin(margin).copy_(whole);
}

SharedTensor& LayerLoop::bring(const std::string& name) {
  SharedTensor& shared = shared_.at(name);
  if (std::exchange(shared.partition, partition_) == partition_) return shared;
  const at::Device device = model_->partitions()[partition_].device;
  for (Tensor* tensor : {&shared.value, &shared.gradient}) {
    if (tensor->defined())
      *tensor = scratch(tensor->sizes(), tensor->options().device(device)).copy_(*tensor);
  }
  return shared;
}

// Whether it is one of the `count` layers that an activation policy means.
bool LayerLoop::is_among(std::int64_t count, std::int64_t layer) const {
  const std::int64_t own = partition_of(layer);
  for (std::int64_t partition = 0; partition < own; ++partition)
    layer -= model_->partitions()[partition].layers;
  return layer * model_->layers() < count * model_->partitions()[own].layers;
}

void LayerLoop::start_return(std::int64_t layer) {
  use_scratch_of(partition_of(layer));
  for (Stash& stash : stashes_of(layer)) stash.start_return();
  use_scratch_of(partition_);
}

Stream LayerLoop::embed() {
  const ModelDescription& description = model_->description;
  model_->exchange->fetch(Units::kEmbedding);
  ops::place_rows(model_->embedding.value, model_->embedding_rows);
  const Tensor embedded =
      ops::gather_rows(model_->embedding.value, given_->ids, description.embedding_scale);
  if (given_->noise_bounds.defined())
    ops::add_noise(embedded, given_->row_keys, given_->noise_bounds);
  if (model_->tower && (given_cache_ == nullptr || !given_cache_->decoding)) {
    taps_ = model_->tower->forward(*given_, embedded, /*training=*/!stashes_.empty());
  } else if (!given_->pictures.views.empty()) {
    throw Error("a batch has pictures, but its model was made without a vision tower");
  }
  if (model_->mtp && !stashes_.empty()) embedded_ = embedded;
  Stream stream{ops::as_type(embedded, model_->stream_type)};
  show({description.embedding, "embedding"}, stream.residual);
  return stream;
}

// No block keeps its branch, so this changes nothing that a backward pass reads.
void LayerLoop::add_tap(std::int64_t layer, Stream& stream) {
  if (layer >= std::ssize(taps_)) return;
  Tensor tap = std::exchange(taps_[layer], {});
  if (partition_ != 0) tap = scratch(tap.sizes(), stream.branch.options()).copy_(tap);
  stream.branch.add_(tap);
}

bool LayerLoop::takes_last_rows(std::int64_t block) const {
  return model_->ends_on_targets && given_cache_ == nullptr &&
         block + 1 == std::ssize(model_->blocks);
}

void LayerLoop::narrow_for(std::int64_t block, Stream& stream) const {
  if (!takes_last_rows(block)) return;
  for (Tensor* part : {&stream.residual, &stream.branch}) {
    if (part->defined()) *part = ops::gather_rows(*part, batch().last_rows);
  }
}

Pass LayerLoop::pass_through(std::int64_t block, bool backward) {
  Pass pass{.batch = batch(),
            .training = !stashes_.empty(),
            .tile_rows = tile_rows_,
            .balance = balance_,
            .shared = &shared_,
            .gradient_level = gradient_level_};
  // Around a block there may be hyper-connections, and around the first the embedding's weights.
  pass.wants_input_gradient =
      block == 0 || block > model_->frozen_blocks || model_->description.streams > 1;
  if (takes_last_rows(block)) {
    pass.tile = {0, batch().last_rows.size(0)};
    pass.row_keys = batch().last_row_keys;
  }
  if (observer_) {
    const std::string_view module = module_of(model_->description.blocks[block]);
    pass.watch = [=, this](std::string_view operation, const Tensor& result) {
      observer_({module, operation, backward}, result);
    };
  }
  return pass;
}

Saved LayerLoop::run_forward(std::int64_t block, Stream& stream, const Pass& pass) {
  const Sharing sharing = model_->blocks[block]->sharing();
  for (const std::string& name : sharing.reads) bring(name);
  Saved saved = model_->blocks[block]->forward(stream, pass);
  if (pass.repeats) return saved;
  for (const std::string& name : sharing.leaves) shared_.at(name).partition = partition_;
  return saved;
}

void LayerLoop::run_backward(std::int64_t block, const Activations& gradient) {
  if (block < model_->frozen_blocks) {
    stashes_[block].take();  // No gradient is wanted from here on.
    return;
  }
  const Sharing sharing = model_->blocks[block]->sharing();
  for (const std::string& name : sharing.reads) {
    SharedTensor& shared = bring(name);
    if (!shared.gradient.defined())
      shared.gradient = scratch(shared.value.sizes(), gradient.values().options()).zero_();
  }
  for (const std::string& name : sharing.leaves) {
    shared_.at(name).value.reset();
    bring(name);
  }
  model_->blocks[block]->backward(stashes_[block].take(), {gradient, gradient.values()},
                                  pass_through(block, /*backward=*/true));
  for (const std::string& name : sharing.leaves) shared_.erase(name);
}

// None for a layer before the first.
std::span<Stash> LayerLoop::stashes_of(std::int64_t layer) {
  const std::int64_t each = model_->description.blocks_each_layer;
  return layer < 0 ? std::span<Stash>() : std::span(stashes_).subspan(layer * each, each);
}

Stream LayerLoop::infer(const Cache* cache) {
  given_cache_ = cache;
  model_->exchange->begin(Exchange::PassKind::forward);
  Stream stream = embed();
  const std::int64_t each = model_->description.blocks_each_layer;
  for (std::int64_t block = 0; block < std::ssize(model_->blocks); ++block) {
    if (block % each == 0) model_->exchange->fetch(Units::of_layer(block / each));
    carry(stream, partition_of(block / each));
    Pass pass = pass_through(block, /*backward=*/false);
    pass.cache = cache_ ? &*cache_ : cache;
    pass.block = block;
    narrow_for(block, stream);
    run_forward(block, stream, pass);
    if ((block + 1) % each == 0) add_tap(block / each, stream);
  }
  shared_.clear();
  carry(stream, 0);
  return stream;
}

// A layer's offload has until the end of the next layer. The last layer's is never worth it.
Stream LayerLoop::forward(const ActivationPolicy& policy, const Tensor& host,
                          BalanceLoss* balance) {
  policy_ = policy;
  balance_ = balance;
  stashes_.resize(model_->blocks.size());
  model_->exchange->begin(Exchange::PassKind::forward_backward);
  Stream stream = embed();
  std::int64_t block = 0;
  for (std::int64_t layer = 0; layer < model_->layers(); ++layer) {
    model_->exchange->fetch(Units::of_layer(layer));
    carry(stream, partition_of(layer));
    for (Stash& stash : stashes_of(layer)) {
      Pass pass = pass_through(block, /*backward=*/false);
      pass.keeps_all = block >= model_->frozen_blocks && !is_among(policy.selective, layer);
      narrow_for(block, stream);
      Saved saved = run_forward(block++, stream, pass);
      if (is_among(policy.recomputed, layer))
        saved.resize(&stash == stashes_of(layer).data() ? 1 : 0);
      stash = Stash(std::move(saved));
      if (is_among(policy.offloaded, layer) && layer + 1 < model_->layers()) {
        offloaded_bytes_ = stash.start_offload(host, offloaded_bytes_);
      }
    }
    add_tap(layer, stream);
    for (Stash& stash : stashes_of(layer - 1)) stash.finish_offload();
  }
  carry(stream, 0);
  return stream;
}

// Fills a layer's stashes again from its input.
void LayerLoop::recomputed(std::int64_t layer) {
  const std::span<Stash> stashes = stashes_of(layer);
  Stream stream{stashes.front().take().front()};
  for (Stash& stash : stashes) {
    const std::int64_t index = &stash - stashes_.data();
    const Block& block = *model_->blocks[index];
    if (&stash != &stashes.front()) narrow_for(index, stream);  // The first kept what it took.
    if (&stash == &stashes.back() && block.needs_only_input()) {
      stash = Stash({ops::add(stream.residual, stream.branch)});
    } else {
      Pass pass = pass_through(index, /*backward=*/false);
      pass.keeps_all = pass.repeats = true;
      stash = Stash(run_forward(index, stream, pass));
    }
  }
}

void LayerLoop::backward(Activations gradient, const Tensor& level,
                         const Tensor& embedded_gradient) {
  embedded_.reset();
  gradient_level_ = level;
  const bool trains_tower = model_->tower && model_->tower->is_trained();
  std::vector<Tensor> of_taps(trains_tower ? model_->tower->taps() : 0);
  for (Tensor& each : of_taps) {
    each = scratch({given_->tokens(), gradient.values().size(1)}, gradient.values().options());
    each.zero_();
  }
  model_->exchange->reduce(model_->units().head());
  std::int64_t block = std::ssize(model_->blocks);
  for (std::int64_t layer = model_->layers() - 1; layer >= 0; --layer) {
    if (layer < std::ssize(of_taps)) of_taps[layer].copy_(gradient.values());
    start_return(layer - 1);
    carry(gradient, partition_of(layer));
    model_->exchange->fetch(Units::of_layer(layer));
    if (is_among(policy_.recomputed, layer)) recomputed(layer);
    for (std::int64_t i = 0; i < model_->description.blocks_each_layer; ++i) {
      run_backward(--block, gradient);
      if (takes_last_rows(block))
        gradient = spread_gradient(*model_, gradient.values(), batch().last_rows, batch().tokens());
    }
    model_->exchange->reduce(Units::of_layer(layer));
  }
  carry(gradient, 0);
  const Tensor embedded = gradient.values().narrow(1, 0, model_->description.width);
  if (embedded_gradient.defined()) ops::scaled_sum(embedded, embedded_gradient, {}, embedded);
  if (trains_tower) {
    model_->exchange->fetch(Units::kEmbedding);
    model_->tower->backward(*given_, embedded, of_taps, level);
  }
  for (const Tile run : given_->pictures.runs) run.of(embedded).zero_();
  const double scale = model_->description.embedding_scale;
  if (model_->embedding.gradient.defined())
    ops::add_to_rows(model_->embedding.gradient_sum(), given_->ids, embedded, scale);
  ops::add_embedding_gradient(model_->embedding_rows, given_->ids, embedded, scale);
  model_->exchange->reduce(Units::kEmbedding);
}

}  // namespace ftune
