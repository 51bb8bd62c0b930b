#pragma once

#include <optional>
#include <string>
#include <vector>

#include "model/builder.hpp"
#include "model/description.hpp"
#include "model/pass.hpp"
#include "support/random.hpp"

namespace ftune {

// Projections of one input that run as one product: frozen, trained, or with LoRA adapters.
//
// The adapters lie in a border of the weight matrix, and activations come with a margin for their
// low-rank products, so LoRA widens each base product by a few columns instead of adding another
// trip through the largest activations:
//
//             ┌ W  B ┐      y  = [ x | u] · [W | B]ᵀ     where  u = s · x · Aᵀ
//    matrix = │      │
//             └ A  0 ┘      dx = [dy | du] · [W ; A]     where du = s · dy · B
//
// Each part has its own rows of A and its own block of B; the rest of the border is zero.
class Linear {
 public:
  Linear(const LinearDescription& description, Builder& builder);

  std::int64_t inputs() const { return inputs_; }
  std::int64_t outputs() const { return outputs_; }
  // The spare columns that an input should have, and that an output's gradient must have.
  std::int64_t margin() const { return border_; }
  // Room for either, with that margin.
  Activations new_input(const Pass& pass) const {
    return {pass.batch.tokens(), inputs_, border_, matrix_.options()};
  }
  Activations new_gradient(const Pass& pass) const {
    return {pass.batch.tokens(), outputs_, border_, matrix_.options()};
  }

  struct Product {
    Tensor output;    // [tokens, outputs]
    Tensor low_rank;  // u, for `backward_weights`; undefined with no adapter.
  };
  Product forward(const Activations& input, const Pass& pass) const;

  // The backward pass comes in two halves, so that the op before this one can compute its output
  // again, between them, as a by-product of its own backward pass. The first returns dx, and leaves
  // du in the gradient's margin; the second adds to the parameters' gradients.
  Tensor backward_input(const Activations& gradient, const Pass& pass) const;
  void backward_weights(const Activations& gradient, const Tensor& input, const Tensor& low_rank,
                        const Pass& pass) const;

 private:
  struct Adapter {
    std::int64_t first_rank;  // Its place in the border.
    RandomKey dropout_key;
    Parameter a;
    Parameter b;
  };
  struct Part {
    std::int64_t first_output;
    Parameter weight;
    Parameter bias;
    std::optional<Adapter> adapter;

    Tensor columns_of(const Tensor& outputs) const {
      return outputs.narrow(1, first_output, weight.value.size(0));
    }
  };

  Tensor ranks_of(const Adapter& adapter, const Tensor& low_rank) const {
    return low_rank.narrow(1, adapter.first_rank, rank_);
  }
  Tensor weights() const { return matrix_.narrow(0, 0, outputs_).narrow(1, 0, inputs_); }
  Tensor all_a() const { return matrix_.narrow(0, outputs_, border_).narrow(1, 0, inputs_); }
  Tensor all_b() const { return matrix_.narrow(0, 0, outputs_).narrow(1, inputs_, border_); }

  bool drops(const Pass& pass) const { return border_ > 0 && pass.training && dropout_ > 0; }
  Tensor drop(const Adapter& adapter, const Tensor& input, const Pass& pass) const;
  void project_down(const Tensor& low_rank, const Tensor& input, const Pass& pass) const;

  std::int64_t inputs_;
  std::int64_t outputs_ = 0;
  double scale_;
  std::int64_t rank_ = 0;
  std::int64_t border_ = 0;
  double lora_scale_ = 0;
  double dropout_ = 0;

  Tensor matrix_;      // [outputs + border, inputs + border]
  Tensor biases_;      // [outputs], if any part has one.
  Tensor a_gradient_;  // [border, inputs]: one product fills it for all parts.
  std::vector<Part> parts_;
};

}  // namespace ftune
