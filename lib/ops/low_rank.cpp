#include "ops/low_rank.hpp"

#include <algorithm>
#include <vector>

#include "kernels/low_rank.hpp"
#include "ops/dispatch.hpp"
#include "ops/matmul.hpp"

namespace ftune::ops {
namespace {

void expect_shapes(const LowRank& one) {
  const auto& [wide, across, down] = one;
  if (across.factor.defined()) {
    expect_shape(across.factor, {wide.size(1), across.factor.size(1)});
    expect_shape(across.product,
                 {wide.size(0), std::max(across.product.size(1), across.factor.size(1))});
  }
  if (down.gradient.defined()) {
    expect_shape(down.partner, {wide.size(0), down.gradient.size(1)});
    expect_shape(down.gradient, {wide.size(1), down.partner.size(1)});
  }
}

// As separate products. It is no fallback: at high ranks this is as fast as can be.
void reference(const LowRank& one) {
  Trace::note({"low_rank", CodePath::separate_products});
  const auto& [wide, across, down] = one;
  if (across.factor.defined()) {
    const std::int64_t rank = across.factor.size(1);
    matmul(across.product.narrow(1, 0, rank), wide, across.factor, {across.scale});
    if (across.product.size(1) > rank) across.product.slice(1, rank).zero_();
  }
  if (!down.gradient.defined()) return;
  const Blend adding{.scale = down.scale, .keep = 1};
  if (down.gradient.stride(1) == 1) {
    matmul(down.gradient, wide.t(), down.partner, adding);
  } else {
    matmul(down.gradient.t(), down.partner.t(), wide, adding);
  }
}

std::int64_t rank_of(const LowRank& one) {
  return (one.across.factor.defined() ? one.across.factor : one.down.gradient).size(1);
}

kernels::Tall tall(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  return {tensor.data_ptr(), tensor.stride(0), tensor.stride(1)};
}

// The kernel's jobs, with their room for partial sums, which they take on any device.
class Jobs {
 public:
  explicit Jobs(std::span<const LowRank> adapters) : adapters_(adapters) {
    std::ranges::for_each(adapters, expect_shapes);
    const auto suits = [](const LowRank& one) {
      return rank_of(one) <= kernels::kHighestRank && rank_of(one) % kernels::kPack == 0 &&
             one.wide.scalar_type() != at::kFloat && packable({one.wide, one.down.partner});
    };
    if (std::ssize(adapters) > kernels::kMostLowRanks || !std::ranges::all_of(adapters, suits))
      return;
    std::int64_t floats = 0;
    for (const LowRank& one : adapters) floats += for_product(one) + for_gradient(one);
    partials_ = scratch({floats}, adapters.front().wide.options().dtype(at::kFloat));
  }

  // Calls `kernel(jobs, stream)`, if they suit it and the card. Says whether it did.
  template <typename Kernel>
  bool start(Kernel kernel) const {
    if (!partials_.defined() || compute_capability(partials_.device()) < 80) return false;
    dispatch(
        "low_rank", partials_, kAllInputs, [] {}, [&](auto stream) { kernel(jobs(), stream); });
    return true;
  }

 private:
  static std::int64_t for_product(const LowRank& one) {
    if (!one.across.factor.defined()) return 0;
    return kernels::product_partials_size(one.wide.size(0), one.wide.size(1));
  }
  static std::int64_t for_gradient(const LowRank& one) {
    return one.down.gradient.defined() ? kernels::gradient_partials_size(one.wide.size(1)) : 0;
  }

  std::vector<kernels::LowRank> jobs() const {
    std::vector<kernels::LowRank> jobs;
    jobs.reserve(adapters_.size());
    auto* room = partials_.data_ptr<float>();
    for (const LowRank& one : adapters_) {
      jobs.push_back({.wide = matrix(one.wide),
                      .rank = static_cast<int>(rank_of(one)),
                      .factor = tall(one.across.factor),
                      .product_scale = static_cast<float>(one.across.scale),
                      .product = matrix(one.across.product),
                      .partner = matrix(one.down.partner),
                      .gradient_scale = static_cast<float>(one.down.scale),
                      .gradient = tall(one.down.gradient),
                      .product_partials = room,
                      .gradient_partials = room + for_product(one)});
      room += for_product(one) + for_gradient(one);
    }
    return jobs;
  }

  std::span<const LowRank> adapters_;
  Tensor partials_;
};

}  // namespace

void low_rank(std::span<const LowRank> adapters) {
  if (adapters.empty()) return;
  const auto kernel = [](const auto& jobs, auto stream) { kernels::low_rank(jobs, stream); };
  if (!Jobs(adapters).start(kernel)) std::ranges::for_each(adapters, reference);
}

void gate_low_rank(Activation activation, const Tensor& gate_up, const Tensor& output,
                   const LowRankProduct& across) {
  expect_shape(gate_up, {output.size(0), 2 * output.size(1)});
  const LowRank adapter{.wide = output, .across = across};
  const auto kernel = [&](const auto& jobs, auto stream) {
    kernels::gate_low_rank(activation, matrix(gate_up), jobs[0], stream);
  };
  if (packable({gate_up}) && Jobs({&adapter, 1}).start(kernel)) return;
  gate(activation, gate_up, output);
  reference(adapter);
}

void gate_low_rank_backward(Activation activation, const Tensor& gate_up, const Tensor& gradient,
                            std::span<const LowRank> adapters, const LowRankGradient& of_output) {
  const std::int64_t width = gradient.size(1) / 2;
  expect_shape(gate_up, {gradient.size(0), 2 * width});
  const Tensor output = gate_up.narrow(1, 0, width);
  const Tensor output_gradient = gradient.narrow(1, 0, width);
  for (const LowRank& one : adapters) expect_shape(one.wide, output.sizes());
  std::vector<LowRank> all(adapters.begin(), adapters.end());
  all.push_back({.wide = output, .down = of_output});
  const auto kernel = [&](const auto& jobs, auto stream) {
    kernels::gate_low_rank_backward(
        {activation, matrix(gate_up), matrix(output_gradient), jobs[0], jobs[1], jobs[2]}, stream);
  };
  if (adapters.size() == 2 && packable({gate_up, output_gradient}) && Jobs(all).start(kernel))
    return;
  gate_backward(activation, gate_up, output_gradient, gradient, output);
  std::ranges::for_each(all, reference);
}

}  // namespace ftune::ops
