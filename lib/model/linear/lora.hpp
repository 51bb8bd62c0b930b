#pragma once

#include <optional>
#include <vector>

#include "model/linear/storage.hpp"
#include "ops/low_rank.hpp"
#include "support/random.hpp"

namespace ftune {

// The LoRA adapters of a Linear's parts, of which there may be none. They make the low-rank
// products u and du and their own gradients; the storage's products do the rest. The letters are
// those of model/linear/linear.hpp.
class Lora {
 public:
  // The border that the adapters of `linear` need: their ranks, padded.
  static std::int64_t border_for(const LinearDescription& linear, const Builder& builder);

  Lora(const LinearDescription& linear, Border border, Builder& builder);
  // Gives the next part its adapter, if it is to have one.
  void add(const Projection& part, Tile outputs, Builder& builder);

  // Gives `layer`, which has its parts, their adapters.
  void add_to(ops::SkinnyLayer& layer) const;

  std::int64_t margin() const { return border_.width; }
  // Scratch memory to keep u in. Undefined with no adapter.
  Tensor new_low_rank(const Pass& pass) const;

  // Writes u to the input's margin, and to `low_rank` if that is defined, unless it is decoding.
  void project_down(const Activations& input, const Tensor& low_rank, const Pass& pass) const;

  // What writes du to the gradient's margin, and adds to the gradient of each B.
  std::vector<ops::LowRank> through_b(const Activations& gradient, const Tensor& low_rank) const;
  // Adds to the gradient of each A.
  void backward_a(const Activations& gradient, const Tensor& input, const Pass& pass) const;

  // With dropout, the adapters' part of dx can't ride in the storage's product, and is added here.
  bool drops(const Pass& pass) const { return margin() > 0 && pass.training && dropout_.applies(); }
  void add_dropped(const Activations& gradient, const Tensor& dx, const Pass& pass) const;

  // The work of `project_down` and `backward_a`, for an op that does it in passing. It is one job
  // for all adapters, unless their scales or their masks differ.
  std::vector<ops::LowRank> through_a(const Activations& input, const Tensor& low_rank,
                                      const Pass& pass) const;
  std::vector<ops::LowRank> into_a(const Activations& gradient, const Tensor& input,
                                   const Pass& pass) const;
  std::size_t count() const { return adapters_.size(); }

 private:
  struct Adapter {
    Tile outputs;
    Tile ranks;  // Its place in the border.
    double scale = 0;
    RandomKey dropout_key;
    Parameter a;
    Parameter b;
  };

  ops::SkinnyLayer only_a() const;
  ops::Dropout dropout(const Adapter& adapter, const Pass& pass) const;
  // The columns of `ranks`; for the last, with any padding after them.
  Tensor padded_columns(Tile ranks, const Tensor& matrix) const;

  Border border_;
  std::int64_t ranks_;  // Of all adapters, without the border's padding.
  double output_scale_;
  ops::Dropout dropout_;  // Without any keys.
  Tensor a_gradient_;     // [ranks, inputs]: one product fills it for all parts.
  std::optional<double> common_scale_;
  std::vector<Adapter> adapters_;
};

}  // namespace ftune
