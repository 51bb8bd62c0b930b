#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "model/builder.hpp"
#include "model/description.hpp"
#include "ops/experts.hpp"

namespace ftune {

// One projection of all experts: frozen, trained, or with a LoRA adapter for each; dense, or in
// four bits. Weights are named expert by expert, as files have them. The adapters are two tensors,
// as PEFT has them: A is [experts · rank, inputs], and B [outputs, rank · experts].
class ExpertLinear {
 public:
  // `adapter` is what PEFT calls the module that holds A and B.
  ExpertLinear(const ExpertProjection& description, std::int64_t experts,
               const std::string& adapter, Builder& builder);

  // Rows are the copies that `route` lists.
  struct Trace {
    Tensor input;
    Tensor low_rank;
    Tensor output;
  };
  Trace apply(const Tensor& input, const ops::Route& route) const;
  // Returns the input's gradient, and adds to the parameters'.
  Tensor pull_back(const Trace& trace, const Tensor& gradient, const ops::Route& route) const;

 private:
  struct Part {
    std::string module;
    std::int64_t expert;
    Tile outputs;
    std::optional<ops::FourBit> packed;
    Tensor dense;
  };
  void add_adapters(const std::string& adapter, Builder& builder);
  // Gives `visit` the weights of a run of experts at a time, as [experts, outputs, inputs].
  // Four-bit ones are unpacked into scratch memory, and all at once would take gigabytes.
  void for_each_run(const std::function<void(const Tensor&, std::int64_t first)>& visit) const;

  // [experts, rank, inputs] and [experts, outputs, rank], of the weights or of their gradients.
  Tensor each_a(const Tensor& a) const { return a.unflatten(0, {experts_, -1}); }
  Tensor each_b(const Tensor& b) const { return b.unflatten(1, {-1, experts_}).permute({2, 0, 1}); }

  at::TensorOptions options_;
  std::int64_t experts_;
  std::int64_t inputs_;
  std::int64_t outputs_ = 0;
  std::vector<Part> parts_;
  Tensor matrices_;   // Unless a part is in four bits.
  Tensor gradients_;  // If they are trained.
  Parameter a_;
  Parameter b_;
  double lora_scale_ = 0;
};

}  // namespace ftune
