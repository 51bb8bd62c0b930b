#include "ops/dispatch.hpp"

#include <algorithm>
#include <set>
#include <string>

#include <c10/core/AutogradState.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <fmt/ranges.h>

#include "support/error.hpp"
#include "support/log.hpp"

namespace ftune::ops {
namespace {

kernels::Type type_of(const Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kFloat: return kernels::Type::fp32;
    case at::kBFloat16: return kernels::Type::bf16;
    case at::kHalf: return kernels::Type::fp16;
    default: throw Error("kernels take fp32, bf16 and fp16, but got a {}", tensor.toString());
  }
}

}  // namespace

void expect_shape(const Tensor& tensor, at::IntArrayRef shape, std::source_location where) {
  if (tensor.sizes() != shape) {
    throw Error("{}: expected a tensor of shape {}, but got {}", where.function_name(), shape.vec(),
                tensor.sizes().vec());
  }
}

bool packable(std::initializer_list<Tensor> matrices) {
  return std::ranges::all_of(matrices, [](const Tensor& tensor) {
    return !tensor.defined() || (tensor.size(-1) % kernels::kPack == 0 &&
                                 tensor.storage_offset() % kernels::kPack == 0 &&
                                 (tensor.dim() == 1 || tensor.stride(0) % kernels::kPack == 0));
  });
}

kernels::Matrix matrix(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  const std::int64_t columns = tensor.size(-1);
  if (tensor.dim() > 2 || (columns > 1 && tensor.stride(-1) != 1)) {
    throw Error("kernels take row-major matrices, but got strides {}", tensor.strides().vec());
  }
  return {.data = tensor.data_ptr(),
          .type = type_of(tensor),
          .rows = tensor.dim() == 2 ? tensor.size(0) : 1,
          .columns = columns,
          .stride = std::max(tensor.stride(0), columns)};
}

void report_fallback(std::string_view op) {
  static std::set<std::string, std::less<>> reported;
  if (reported.emplace(op).second) {
    log::warn("{} has no kernel for this GPU, precision and shape, so its slower reference runs",
              op);
  }
}

std::vector<Tensor> vjp(const std::function<Tensor(const std::vector<Tensor>&)>& forward,
                        std::vector<Tensor> inputs, const Tensor& output_gradient) {
  const c10::impl::ForceDispatchKeyGuard with_autograd(c10::default_included_set,
                                                       c10::default_excluded_set);
  const c10::AutoGradMode recording(true);
  // Scratch memory has to be let go of on this thread, and before this returns.
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  for (Tensor& input : inputs) {
    if (input.defined()) input = input.to(at::kFloat).detach().requires_grad_();
  }
  forward(inputs).backward(output_gradient.to(at::kFloat));
  for (Tensor& input : inputs) {
    if (input.defined()) input = Tensor(input.grad());
  }
  return inputs;
}

Tensor partials_for(const Tensor& gradient, std::int64_t tokens) {
  constexpr std::int64_t kEnoughToFillAGpu = 2048;
  if (!gradient.defined()) return {};
  return scratch({std::min(tokens, kEnoughToFillAGpu), gradient.size(0)}, gradient.options());
}

void add_partials(const Tensor& gradient, const Tensor& partials) {
  if (gradient.defined()) gradient.add_(partials.sum(0));
}

}  // namespace ftune::ops
