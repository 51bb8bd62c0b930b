// Hyper-connections: several residual streams, side by side, in place of one stream and its norms.
// Outside the first and the last block there is one stream, whose gradient lies where the first
// stream's does.
#pragma once

#include <memory>
#include <vector>

#include "model/blocks/wrappers.hpp"
#include "model/linear/linear.hpp"
#include "model/linear/scorer.hpp"

namespace ftune {

// Makes one stream of all: the mean of n · σ(up(SiLU(down(n)))), where n is each stream's own norm.
class StreamMixer {
 public:
  StreamMixer(const StreamMixerDescription& description, std::int64_t streams, Builder& builder);

  // What `mix` gives is cheap to compute again, and is never kept.
  struct Gates {
    Activations normed;
    Tensor hidden;
    Activations activated;
    Tensor logits;
    Tensor in_low_rank;
    Tensor out_low_rank;
  };
  Gates gates(const Tensor& streams, const Pass& pass) const;
  Tensor mix(const Gates& gates, at::ScalarType type) const;

  // The backward pass has two halves, so that others who read n can add to its gradient between.
  Tensor backward_to_normed(const Gates& gates, const Tensor& mixed_gradient,
                            const Pass& pass) const;
  void backward_to_streams(const Tensor& streams, const Tensor& normed_gradient,
                           const Tensor& stream_gradient) const;

 private:
  Tile columns_of(std::size_t stream) const {
    return {static_cast<std::int64_t>(stream) * width_, width_};
  }

  std::int64_t width_;
  std::vector<ops::Norm> norms_;
  Linear in_;
  Linear out_;
};

// The inner block, which has no norm, reads a mix of the streams. Its branch is added to each of
// them with a weight that depends on the token.
class HyperConnection final : public Wrapper {
 public:
  HyperConnection(std::unique_ptr<const Block> inner, const StreamMixerDescription& description,
                  std::int64_t streams, Builder& builder);

  Saved forward(Stream& stream, const Pass& pass) const override;
  void backward(Saved saved, const Gradients& gradients, const Pass& pass) const override;
  std::int64_t gradient_margin() const override { return 0; }

 private:
  StreamMixer mixer_;
  Scorer injection_;
};

// Every stream starts as the embedding.
class SplitStream final : public Wrapper {
 public:
  SplitStream(std::unique_ptr<const Block> inner, std::int64_t streams)
      : Wrapper(std::move(inner)), streams_(streams) {}

  Saved forward(Stream& stream, const Pass& pass) const override;
  void backward(Saved saved, const Gradients& gradients, const Pass& pass) const override;

 private:
  std::int64_t streams_;
};

// The head reads a mix of the streams.
class MergedStreams final : public Wrapper {
 public:
  MergedStreams(std::unique_ptr<const Block> inner, const StreamMixerDescription& description,
                std::int64_t streams, Builder& builder)
      : Wrapper(std::move(inner)), mixer_(description, streams, builder), streams_(streams) {}

  Saved forward(Stream& stream, const Pass& pass) const override;
  void backward(Saved saved, const Gradients& gradients, const Pass& pass) const override;

 private:
  StreamMixer mixer_;
  std::int64_t streams_;
};

}  // namespace ftune
