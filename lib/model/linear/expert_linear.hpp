#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "model/builder.hpp"
#include "model/description.hpp"
#include "model/linear/weight_rows.hpp"
#include "ops/grouped.hpp"
#include "ops/skinny.hpp"

namespace ftune {

// One projection of the experts that this rank works for: frozen, trained, or with a LoRA adapter
// for each; dense, or in four bits. It is used as a Linear is, on rows that are sorted by expert,
// and `ends` says where each expert's end.
//
// Weights are named expert by expert, as files have them. The adapters of all experts are two
// tensors, as PEFT has them: A is [experts · rank, inputs], and B [outputs, rank · experts].
class ExpertLinear {
 public:
  // `adapter` is what PEFT calls the module that holds A and B.
  ExpertLinear(const ExpertProjection& description, std::int64_t experts,
               const std::string& adapter, Builder& builder);

  std::int64_t inputs() const { return inputs_; }
  std::int64_t outputs() const { return outputs_; }
  // Of low-rank products: the adapters' rank in whole packs, or 0.
  std::int64_t border() const { return border_; }

  // `low_rank` is [rows, border], and undefined with no adapter. Both write it.
  void project_down(const Tensor& input, const Tensor& ends, const Tensor& low_rank) const;
  void forward(const Tensor& input, const Tensor& ends, const Tensor& low_rank,
               const Tensor& output, double output_scale = 1) const;

  // For a decoding step, which reads only the experts that have rows. Nothing without a kernel.
  std::optional<ops::SkinnyLayer> skinny(double output_scale = 1) const;

  // The first returns the gradient of the low-rank product, for the second.
  Tensor backward_input(const Tensor& gradient, const Tensor& ends,
                        const Tensor& input_gradient) const;
  struct Sides {
    Tensor full;
    Tensor low_rank;
  };
  void backward_weights(const Sides& gradient, const Sides& input, const Tensor& ends) const;
  // Adds the dot product of each row with its expert's bias, if there are any, to fp32 [rows, 1].
  void add_bias_dots(const Tensor& rows, const Tensor& ends, const Tensor& dots) const;

 private:
  // Its outputs are among those of all own experts.
  struct Part : WeightRows {
    std::string module;
  };

  void add_weights(const ExpertProjection& description, Builder& builder);
  void add_adapters(const std::string& adapter, peft::LoraSize size, Builder& builder);

  // output = scale · (input · W + `adapted`), where W is each expert's matrix; or its transpose,
  // and then any biases are added too.
  void multiply(const Tensor& output, const Tensor& ends, const Tensor& input, bool transposed,
                const ops::GroupedTerm& adapted, double scale = 1) const;
  Tensor unpack(Tile experts) const;

  // [own experts, rank, inputs] and [own experts, outputs, rank], of weights or of their gradients.
  Tensor each_a(const Tensor& a) const { return own_.of(a.unflatten(0, {experts_, -1})); }
  Tensor each_b(const Tensor& b) const {
    return own_.of(b.unflatten(1, {-1, experts_}).permute({2, 0, 1}));
  }
  // The same weights in contiguous memory, with the rank filled up to the border.
  Tensor fetch_a() const { return padded(each_a(a_.value), 1); }
  Tensor fetch_b() const;
  Tensor padded(const Tensor& factors, std::int64_t rank_dimension) const;

  at::TensorOptions options_;
  std::int64_t experts_;
  Tile own_;
  std::int64_t inputs_;
  std::int64_t outputs_ = 0;
  std::vector<Part> parts_;
  std::shared_ptr<const ops::PackedParts> packed_;  // If all parts are in four bits.
  Tensor matrices_;                                 // [own experts, outputs, inputs], if none is.
  GradientSum gradients_;                           // If they are trained.
  Parameter biases_;                                // [experts, outputs], of all ranks. Optional.
  Parameter a_;
  Parameter b_;
  std::int64_t border_ = 0;
  double lora_scale_ = 0;
};

}  // namespace ftune
