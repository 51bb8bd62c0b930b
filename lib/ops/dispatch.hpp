// How every op is put together. An op checks its inputs, states itself in plain ATen, and names
// its kernel. The plain form is the CPU back end, and the oracle that the kernel is tested against.
#pragma once

#include <functional>
#include <initializer_list>
#include <source_location>
#include <string_view>
#include <vector>

#include <c10/core/DeviceGuard.h>

#include "kernels/matrix.hpp"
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

// Logs, once for each op, that it runs on a GPU without its kernel.
void report_fallback(std::string_view op);
// How often any op has done so on this thread.
std::int64_t fallbacks_so_far();

// Runs `kernel(stream)` if `sample` is on a GPU and the kernel `fits` the inputs; else
// `reference()`. On the meta device, where passes are planned, it runs neither. So an op gets all
// its `scratch` beforehand, the same on every device.
template <typename Reference, typename Kernel>
void dispatch(std::string_view op, const Tensor& sample, bool fits, Reference reference,
              [[maybe_unused]] Kernel kernel) {
  if constexpr (kWithCuda) {
    if (sample.is_cuda() && fits) {
      const c10::DeviceGuard on_its_gpu(sample.device());
      kernel(current_stream());
      return;
    }
  }
  if (sample.is_cuda()) report_fallback(op);
  if (!sample.is_meta()) reference();
}

// The reference backward pass: the gradient of each of `inputs`, in fp32, by autograd over
// `forward`. An undefined input gets an undefined gradient.
std::vector<Tensor> pull_back(const std::function<Tensor(const std::vector<Tensor>&)>& forward,
                              std::vector<Tensor> inputs, const Tensor& output_gradient);

// Kernels sum a weight's gradient over tokens in two stages, so as to need no atomics. This is the
// place for the first stage's sums, or undefined if `gradient` is; `add_partials` is the second.
Tensor partials_for(const Tensor& gradient, std::int64_t tokens);
void add_partials(const Tensor& gradient, const Tensor& partials);

}  // namespace ftune::ops
