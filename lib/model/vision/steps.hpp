// The steps of model/vision/description.hpp, made of tensors.
#pragma once

#include <memory>
#include <vector>

#include "model/builder.hpp"
#include "model/pass.hpp"
#include "model/vision/description.hpp"
#include "model/vision/grid.hpp"

namespace ftune::vision {

// Some views' way through the tower, together. Its matrices have their rows one view after another.
struct Trip {
  const Batch& batch;
  std::vector<Grid> views;
  Segments segments;   // One for each view.
  Tensor places;       // See `places_of`.
  bool drops = false;  // Whether dropout applies. `batch` then has a row key for each patch.

  // A view's rows of a matrix that has one for each patch, or for each token.
  Tensor rows_of(std::size_t view, const Tensor& matrix) const {
    const std::int64_t each = segments.starts.back() / matrix.size(0);
    return matrix.slice(0, segments.starts[view] / each, segments.starts[view + 1] / each);
  }
  Pass pass_of(const Tensor& input) const {
    return {.batch = batch, .tile = {0, input.size(0)}, .training = drops};
  }
};

// A step keeps nothing: its backward pass starts from its input again. All matrices are contiguous
// scratch memory. Neither pass changes its arguments, and what it returns is the caller's to
// change.
class Step {
 public:
  virtual ~Step() = default;

  virtual Tensor forward(const Tensor& input, const Trip& trip) const = 0;
  // The output plus `addend`, and its tanh-GELU. A product does either on its way out.
  virtual Tensor forward_onto(const Tensor& input, const Tensor& addend, const Trip& trip) const;
  virtual Tensor forward_gelu(const Tensor& input, const Trip& trip) const;
  // Returns the input's gradient, and adds to the parameters'.
  virtual Tensor backward(const Tensor& input, const Tensor& gradient, const Trip& trip) const = 0;
  // How wide the output is, for an input of this width. No `Parallel` has a `Merge`.
  virtual std::int64_t outputs(std::int64_t inputs) const { return inputs; }
};

using StepPointer = std::unique_ptr<const Step>;

StepPointer make_step(const StepDescription& step, Builder& builder);
// `chain` is not empty.
StepPointer make_chain(const Chain& chain, Builder& builder);

}  // namespace ftune::vision
