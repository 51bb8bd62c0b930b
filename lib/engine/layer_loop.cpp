#include "engine/layer_loop.hpp"

#include <utility>

#include "ops/rows.hpp"

namespace ftune {

Stream LayerLoop::embed() const {
  const ModelDescription& description = model_->description;
  model_->exchange->fetch(Units::kEmbedding);
  Stream stream{
      ops::gather_rows(model_->embedding.value, batch_->ids, description.embedding_scale)};
  show({description.embedding, "embedding"}, stream.residual);
  return stream;
}

Pass LayerLoop::pass_through(std::int64_t block, bool backward) const {
  Pass pass{.batch = *batch_,
            .training = !stashes_.empty(),
            .tile_rows = tile_rows_,
            .balance = balance_};
  if (observer_) {
    const std::string_view module =
        std::visit([](const auto& kind) -> std::string_view { return kind.module; },
                   model_->description.blocks[block]);
    pass.watch = [=, this](std::string_view operation, const Tensor& result) {
      observer_({module, operation, backward}, result);
    };
  }
  return pass;
}

// None for a layer before the first.
std::span<Stash> LayerLoop::stashes_of(std::int64_t layer) {
  const std::int64_t each = model_->description.blocks_each_layer;
  return layer < 0 ? std::span<Stash>() : std::span(stashes_).subspan(layer * each, each);
}

Stream LayerLoop::infer(const Cache* cache) const {
  model_->exchange->begin(Exchange::Trip::forward);
  Stream stream = embed();
  const std::int64_t each = model_->description.blocks_each_layer;
  for (std::int64_t block = 0; block < std::ssize(model_->blocks); ++block) {
    if (block % each == 0) model_->exchange->fetch(Units::of_layer(block / each));
    Pass pass = pass_through(block, /*backward=*/false);
    pass.cache = cache;
    pass.block = block;
    model_->blocks[block]->forward(stream, pass);
  }
  return stream;
}

// A layer's offload has until the end of the next layer. The last layer's is never worth it.
Stream LayerLoop::forward(const Placement& placement, const Tensor& host, const Balance* balance) {
  placement_ = placement;
  balance_ = balance;
  stashes_.resize(model_->blocks.size());
  model_->exchange->begin(Exchange::Trip::there_and_back);
  Stream stream = embed();
  std::int64_t block = 0;
  for (std::int64_t layer = 0; layer < model_->layers(); ++layer) {
    model_->exchange->fetch(Units::of_layer(layer));
    for (Stash& stash : stashes_of(layer)) {
      Pass pass = pass_through(block, /*backward=*/false);
      pass.keeps_all = layer >= placement.trimmed;
      Saved saved = model_->blocks[block++]->forward(stream, pass);
      if (layer < placement.rerun) saved.resize(&stash == stashes_of(layer).data() ? 1 : 0);
      stash = Stash(std::move(saved));
      if (layer < placement.offloaded && layer + 1 < model_->layers()) {
        offloaded_bytes_ = stash.start_offload(host, offloaded_bytes_);
      }
    }
    for (Stash& stash : stashes_of(layer - 1)) stash.finish_offload();
  }
  return stream;
}

// Fills a layer's stashes again from its input.
void LayerLoop::rerun(std::int64_t layer) {
  const std::span<Stash> stashes = stashes_of(layer);
  Stream stream{stashes.front().take().front()};
  for (Stash& stash : stashes) {
    const std::int64_t index = &stash - stashes_.data();
    const Block& block = *model_->blocks[index];
    if (&stash == &stashes.back() && block.needs_only_input()) {
      stash = Stash({ops::add(stream.residual, stream.branch)});
    } else {
      Pass pass = pass_through(index, /*backward=*/false);
      pass.keeps_all = pass.repeats = true;
      stash = Stash(block.forward(stream, pass));
    }
  }
}

void LayerLoop::backward(const Activations& gradient) {
  model_->exchange->reduce(model_->units().head());
  std::int64_t block = std::ssize(model_->blocks);
  for (std::int64_t layer = model_->layers() - 1; layer >= 0; --layer) {
    for (Stash& stash : stashes_of(layer - 1)) stash.start_return();
    model_->exchange->fetch(Units::of_layer(layer));
    if (layer < placement_.rerun) rerun(layer);
    for (std::int64_t i = 0; i < model_->description.blocks_each_layer; ++i) {
      --block;
      model_->blocks[block]->backward(stashes_[block].take(), {gradient, gradient.values()},
                                      pass_through(block, /*backward=*/true));
    }
    model_->exchange->reduce(Units::of_layer(layer));
  }
  if (model_->embedding.gradient.defined()) {
    ops::add_rows(model_->embedding.gradient, batch_->ids, gradient.values(),
                  model_->description.embedding_scale);
  }
  model_->exchange->reduce(Units::kEmbedding);
}

}  // namespace ftune
