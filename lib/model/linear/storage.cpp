#include "model/linear/storage.hpp"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "model/linear/weight_rows.hpp"
#include "ops/matmul.hpp"
#include "ops/rows.hpp"

namespace ftune {
namespace {

using Role = Parameter::Role;

// What every storage knows of its layer.
struct Geometry {
  at::TensorOptions options;
  std::int64_t inputs = 0;
  std::int64_t outputs = 0;
  std::int64_t border = 0;
  double scale = 1;
  std::vector<WeightRows> parts;
  bool tuned = false;  // Whether any part's own weights are.

  std::array<std::int64_t, 2> bordered() const { return {outputs + border, inputs + border}; }
  Tensor weights_in(const Tensor& matrix) const {
    return matrix.narrow(0, 0, outputs).narrow(1, 0, inputs);
  }
  Border border_in(const Tensor& matrix) const {
    if (border == 0) return {};
    return {border, matrix.narrow(0, outputs, border).narrow(1, 0, inputs),
            matrix.narrow(0, 0, outputs).narrow(1, inputs, border)};
  }
  Border new_border(Builder& builder) const {
    if (border == 0) return {};
    return {border, builder.empty({border, inputs}), builder.empty({outputs, border})};
  }

  // The biases go first, and the product keeps them.
  ops::Blend start_from(const Tensor& biases, const Tensor& output) const {
    if (biases.defined()) output.copy_(biases);
    return {.scale = scale, .keep = biases.defined() ? scale : 0};
  }
  void multiply(const Tensor& matrix, const Activations& input, const Tensor& biases,
                const Tensor& output) const {
    ops::matmul(output, input.with_margin(border), matrix.narrow(0, 0, outputs).t(),
                start_from(biases, output));
  }
  void multiply_back(const Tensor& matrix, const Activations& gradient, std::int64_t used_border,
                     const Tensor& dx) const {
    ops::matmul(dx, gradient.with_margin(used_border),
                matrix.narrow(0, 0, outputs + used_border).narrow(1, 0, inputs), {.scale = scale});
  }
};

// The weights and the adapters are views of one matrix.
class DenseStorage final : public Storage {
 public:
  DenseStorage(Geometry layer, Builder& builder)
      : layer_(std::move(layer)),
        matrix_(builder.empty_weights(layer_.bordered(), layer_.tuned)),
        border_(layer_.border_in(matrix_)) {}

  const Border& border() const override { return border_; }

  Parameter add_weight(std::size_t part, const std::string& module, Builder& builder) override {
    return builder.add_matrix({module + ".weight", Role::matrix, builder.tuning().tunes(module),
                               layer_.parts[part].outputs.of(layer_.weights_in(matrix_))});
  }

  ops::SkinnyWeights weights() const override { return {layer_.weights_in(matrix_).unsqueeze(0)}; }
  Tensor fetch() const override { return matrix_; }

  void multiply(const Tensor& matrix, const Activations& input, const ops::Fp8& /*codes*/,
                const Tensor& biases, const Tensor& output) const override {
    layer_.multiply(matrix, input, biases, output);
  }

  void multiply_back(const Tensor& matrix, const Activations& gradient, const ops::Fp8& /*codes*/,
                     std::int64_t border, const Tensor& dx) const override {
    layer_.multiply_back(matrix, gradient, border, dx);
  }

 private:
  Geometry layer_;
  Tensor matrix_;
  Border border_;
};

// Some parts, or all, are in four bits, and are dequantized into a matrix for each use.
class FourBitStorage final : public Storage {
 public:
  FourBitStorage(Geometry layer, Builder& builder)
      : layer_(std::move(layer)), border_(layer_.new_border(builder)) {}

  const Border& border() const override { return border_; }

  Parameter add_weight(std::size_t part, const std::string& module, Builder& builder) override {
    WeightRows& rows = layer_.parts[part];
    if (rows.packed) return {};
    const bool tuned = builder.tuning().tunes(module);
    rows.dense = builder.empty_weights({rows.outputs.rows, layer_.inputs}, tuned);
    return builder.add({module + ".weight", Role::matrix, tuned, rows.dense});
  }

  ops::SkinnyWeights weights() const override {
    auto packed = std::make_shared<ops::PackedParts>();
    for (const WeightRows& part : layer_.parts) {
      if (!part.packed) return {};
      packed->list.push_back(*part.packed);
    }
    return {.packed = packed};
  }

  Tensor fetch() const override {
    Tensor matrix = scratch(layer_.bordered(), layer_.options);
    for (const WeightRows& part : layer_.parts)
      part.unpack_into(part.outputs.of(layer_.weights_in(matrix)));
    if (const Border into = layer_.border_in(matrix); into.width > 0) {
      ops::copy_rows(into.a, border_.a);
      ops::copy_rows(into.b, border_.b);
    }
    return matrix;
  }

  void multiply(const Tensor& matrix, const Activations& input, const ops::Fp8& /*codes*/,
                const Tensor& biases, const Tensor& output) const override {
    layer_.multiply(matrix, input, biases, output);
  }

  void multiply_back(const Tensor& matrix, const Activations& gradient, const ops::Fp8& /*codes*/,
                     std::int64_t border, const Tensor& dx) const override {
    layer_.multiply_back(matrix, gradient, border, dx);
  }

 private:
  Geometry layer_;
  Border border_;
};

// There is no matrix: W, x and dy are codes, and ops::fp8_product takes the border as a second
// term, in 16 bits. The adapters never see a code.
class Fp8Storage final : public Storage {
 public:
  Fp8Storage(Geometry layer, ops::Fp8 weights, Builder& builder)
      : layer_(std::move(layer)),
        weights_(std::move(weights)),
        border_(layer_.new_border(builder)) {}

  const Border& border() const override { return border_; }

  Parameter add_weight(std::size_t part, const std::string& module, Builder& builder) override {
    return builder.add({module + ".weight", Role::matrix, /*tuned=*/false,
                        layer_.parts[part].outputs.of(weights_.codes)});
  }

  ops::SkinnyWeights weights() const override {
    return {weights_.codes.unsqueeze(0), weights_.scales};
  }
  Tensor fetch() const override { return {}; }

  bool takes_codes() const override { return true; }

  ops::Fp8 new_codes(std::int64_t rows, std::int64_t width) const override {
    return ops::scratch_fp8(rows, width, layer_.options.device());
  }

  void multiply(const Tensor& /*matrix*/, const Activations& input, const ops::Fp8& codes,
                const Tensor& biases, const Tensor& output) const override {
    ops::LoraTerm adapters;
    if (border_.width > 0) adapters = {input.margin(border_.width), border_.b};
    ops::fp8_product(output, codes_of(input.values(), codes), weights_, adapters, layer_.scale);
    if (biases.defined()) output.add_(biases, layer_.scale);
  }

  void multiply_back(const Tensor& /*matrix*/, const Activations& gradient, const ops::Fp8& codes,
                     std::int64_t border, const Tensor& dx) const override {
    const ops::Fp8 dy = codes_of(gradient.values(), codes);
    ops::LoraTerm adapters;
    if (border > 0) {
      adapters = {gradient.margin(border),
                  scratch({layer_.inputs, border}, layer_.options).copy_(border_.a.t())};
    }
    ops::fp8_product(dx, dy, ops::transposed(weights_), adapters, layer_.scale);
  }

 private:
  // `ready` if it is defined.
  ops::Fp8 codes_of(const Tensor& values, const ops::Fp8& ready) const {
    if (ready.defined()) return ready;
    ops::Fp8 codes = new_codes(values.size(0), values.size(1));
    ops::quantize_rows(values, codes);
    return codes;
  }

  Geometry layer_;
  ops::Fp8 weights_;  // [outputs, inputs]
  Border border_;
};

std::unique_ptr<Storage> choose_storage(const LinearDescription& linear, std::int64_t border,
                                        Builder& builder) {
  const Tuning& tuning = builder.tuning();
  const ops::Fp8 fp8 = builder.add_fp8(linear);
  Geometry layer{builder.options(), linear.inputs, 0, border, linear.scale};
  for (const Projection& part : linear.parts) {
    layer.parts.push_back({{layer.outputs, part.outputs}});
    if (!tuning.lora || !tuning.tunes(part.module))
      layer.parts.back().packed = builder.add_packed(part.module, part.outputs, linear.inputs);
    layer.outputs += part.outputs;
    layer.tuned = layer.tuned || tuning.tunes(part.module);
  }
  if (fp8.defined()) return std::make_unique<Fp8Storage>(std::move(layer), fp8, builder);
  const auto is_packed = [](const WeightRows& part) { return part.packed.has_value(); };
  if (std::ranges::any_of(layer.parts, is_packed))
    return std::make_unique<FourBitStorage>(std::move(layer), builder);
  return std::make_unique<DenseStorage>(std::move(layer), builder);
}

}  // namespace

std::unique_ptr<Storage> make_storage(const LinearDescription& linear, std::int64_t border,
                                      Builder& builder) {
  std::unique_ptr<Storage> storage = choose_storage(linear, border, builder);
  if (border > 0) {
    storage->border().a.zero_();
    storage->border().b.zero_();
  }
  return storage;
}

}  // namespace ftune
