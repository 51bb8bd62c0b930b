// How a Linear's weights are held and multiplied: dense, in four bits (QLoRA) or in FP8. The
// matrices and the letters are those of model/linear/linear.hpp.
#pragma once

#include <memory>

#include "model/builder.hpp"
#include "model/description.hpp"
#include "model/pass.hpp"
#include "ops/skinny.hpp"

namespace ftune {

// The adapters' weights, where the storage's products can take them along. Undefined with none.
struct Border {
  std::int64_t width = 0;
  Tensor a;  // [width, inputs]
  Tensor b;  // [outputs, width]
};

class Storage {
 public:
  virtual ~Storage() = default;

  virtual const Border& border() const = 0;

  // Lists the weight of the description's part number `part`. It has a gradient if it is trained.
  virtual Parameter add_weight(std::size_t part, const std::string& module, Builder& builder) = 0;

  // As they are stored. Empty if the parts aren't all stored alike.
  virtual ops::SkinnyWeights weights() const = 0;
  // The bordered matrix, if the two products below need one. It may be scratch memory.
  virtual Tensor fetch() const = 0;
  // Whether the products quantize x and dy, and scratch memory for those codes if they do.
  virtual bool takes_codes() const { return false; }
  virtual ops::Fp8 new_codes(std::int64_t /*rows*/, std::int64_t /*width*/) const { return {}; }

  // y, from an input that has its u. `codes` and `biases` may be undefined.
  virtual void multiply(const Tensor& matrix, const Activations& input, const ops::Fp8& codes,
                        const Tensor& biases, const Tensor& output) const = 0;
  // dx, from a gradient and `border` columns of its du: all of them, or none.
  virtual void multiply_back(const Tensor& matrix, const Activations& gradient,
                             const ops::Fp8& codes, std::int64_t border,
                             const Tensor& dx) const = 0;
};

// The one that the builder's tuning and quantizer ask for, with a zeroed border of this width.
std::unique_ptr<Storage> make_storage(const LinearDescription& linear, std::int64_t border,
                                      Builder& builder);

}  // namespace ftune
