// How every op is put together. An op checks its inputs, states itself in plain ATen, and names
// its kernel. The plain form is the CPU back end, and the oracle that the kernel is tested against.
#pragma once

#include <functional>
#include <initializer_list>
#include <source_location>
#include <string_view>
#include <utility>
#include <vector>

#include <c10/core/DeviceGuard.h>

#include "kernels/matrix.hpp"
#include "ops/trace.hpp"
#include "tensor/device.hpp"
#include "tensor/tensor.hpp"

namespace ftune::ops {

// Throws unless `tensor` has `shape`. That is a fault in ftune, never in a user's input.
void expect_shape(const Tensor& tensor, at::IntArrayRef shape,
                  std::source_location where = std::source_location::current());

// Whether kernels can move all these matrices in whole packs. Undefined ones don't count.
bool packable(std::initializer_list<Tensor> matrices);

// A vector counts as one row, and an undefined tensor as a matrix that is left out.
kernels::Matrix matrix(const Tensor& tensor);

inline const float* floats_if_any(const Tensor& tensor) {
  return tensor.defined() ? tensor.const_data_ptr<float>() : nullptr;
}

// Whether an op's kernel takes its inputs and, in case it doesn't, the most that the reference's
// temporaries take of a GPU at once. They come from the allocator, so the plan leaves that much
// beside the arena. The bound must hold for any smaller batch; tests/ops measures it.
struct Coverage {
  bool fits;
  std::int64_t reference_bytes;
};
inline constexpr Coverage kAllInputs{.fits = true, .reference_bytes = 0};

// The bytes of `count` fp32 tensors shaped as `like` is, each with a few indices or sums by row.
inline std::int64_t fp32_copies(std::int64_t count, const Tensor& like) {
  return count * (like.numel() + 8 * like.size(0)) * std::int64_t{sizeof(float)};
}

// Logs, once for each op, that it runs on a GPU without its kernel.
void report_fallback(std::string_view op);

// Runs `kernel(stream)` if `sample` is on a GPU and the kernel fits the inputs; else `reference()`.
// On the meta device, where passes are planned, it runs neither. So an op gets all its `scratch`
// beforehand, and finds its `coverage`, the same on every device.
template <typename Reference, typename Kernel>
void dispatch(std::string_view op, const Tensor& sample, Coverage coverage, Reference reference,
              [[maybe_unused]] Kernel kernel) {
  if constexpr (kWithCuda) {
    if (sample.is_cuda() && coverage.fits) {
      const c10::DeviceGuard on_its_gpu(sample.device());
      const CodePath of_outer_op = std::exchange(kernels::path_taken, CodePath::kernel);
      kernel(current_stream());
      Trace::note({op, std::exchange(kernels::path_taken, of_outer_op)});
      return;
    }
  }
  if (sample.is_cuda()) report_fallback(op);
  if (!sample.is_meta()) reference();
  Trace::note(coverage.fits ? Dispatched{op}
                            : Dispatched{op, CodePath::reference, coverage.reference_bytes});
}

// The gradient of each of `inputs`, in fp32, by autograd over `forward`: the backward pass of a
// reference that has no explicit one, and the oracle of those that are. An undefined input gets an
// undefined gradient.
std::vector<Tensor> vjp(const std::function<Tensor(const std::vector<Tensor>&)>& forward,
                        std::vector<Tensor> inputs, const Tensor& output_gradient);

// Kernels sum a weight's gradient over tokens in two stages, so as to need no atomics. This is the
// place for the first stage's sums, or undefined if `gradient` is; `add_partials` is the second.
Tensor partials_for(const Tensor& gradient, std::int64_t tokens);
void add_partials(const Tensor& gradient, const Tensor& partials);

}  // namespace ftune::ops
