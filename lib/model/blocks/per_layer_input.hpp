// Per-layer embeddings (PLE). Besides the embedding that starts the stream, each token has a
// narrow one for every layer, which gates a small branch of that layer.
#pragma once

#include <string>
#include <vector>

#include "model/blocks/wrappers.hpp"
#include "model/linear/linear.hpp"

namespace ftune {

// Goes around the first block, where the stream is still the embedding x. It shares all layers'
// inputs, side by side: (table[token] + norm(projection(x))) / √2, with a norm for each layer's.
class PerLayerEmbedding final : public Wrapper {
 public:
  PerLayerEmbedding(std::unique_ptr<const Block> inner,
                    const PerLayerEmbeddingDescription& description, std::int64_t vocabulary,
                    Builder& builder);

  Saved forward(Stream& stream, const Pass& pass) const override;
  void backward(Saved saved, const Gradients& gradients, const Pass& pass) const override;
  Sharing sharing() const override;

 private:
  Tensor ids_of(const Batch& batch) const;
  Tensor by_layer(const Tensor& side_by_side) const;
  void project_backward(const Tensor& embedded, const Tensor& gradient, const Tensor& of_stream,
                        const Pass& whole) const;

  std::string name_;
  std::int64_t picture_id_;
  Parameter table_;
  double table_scale_;
  std::size_t first_gradient_;
  Linear projection_;
  ops::Norm norm_;
  std::vector<Tensor> gradients_;  // Of those two.
};

// out(activation(in(x)) · this layer's input)
class PerLayerInput final : public Block {
 public:
  PerLayerInput(const PerLayerInputDescription& description, Builder& builder);

  Saved forward(Stream& stream, const Pass& pass) const override;
  void backward(Saved saved, const Gradients& gradients, const Pass& pass) const override;
  CacheShape cache_shape() const override { return {}; }
  Sharing sharing() const override { return {.reads = {source_}}; }
  std::int64_t gradient_margin() const override { return out_.margin(); }
  bool needs_only_input() const override { return false; }

 private:
  std::string source_;
  Tile columns_;  // Of all layers' inputs.
  Linear in_;
  Linear out_;
  kernels::Activation activation_;
};

}  // namespace ftune
