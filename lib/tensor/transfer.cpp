#include "tensor/transfer.hpp"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#if FTUNE_WITH_CUDA
#include <c10/core/Event.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#endif

#include "support/error.hpp"
#include "support/strings.hpp"
#include "tensor/device.hpp"

namespace ftune {

Tensor host_buffer(std::int64_t bytes, at::Device device) {
#if FTUNE_WITH_CUDA
  if (device.is_cuda() && bytes > 0) {
    void* memory = nullptr;
    if (const cudaError_t status = cudaMallocHost(&memory, bytes); status != cudaSuccess) {
      throw Error("can't pin {} of host memory: {}", human_bytes(bytes),
                  cudaGetErrorString(status));
    }
    return at::from_blob(memory, {bytes}, cudaFreeHost, at::kByte);
  }
#endif
  return at::empty({bytes}, at::dtype(at::kByte).device(device));
}

Tensor empty_on_host(at::IntArrayRef shape, const at::TensorOptions& options) {
  if (!options.device().is_cuda()) return at::empty(shape, options);
  const auto element_size = static_cast<std::int64_t>(options.dtype().itemsize());
  const Tensor pinned = host_buffer(c10::multiply_integers(shape) * element_size, options.device());
  return at::from_blob(
      pinned.data_ptr(), shape, [pinned](void* /*memory*/) {}, options, options.device());
}

#if FTUNE_WITH_CUDA
struct Transfer::Event {
  c10::Event event{at::kCUDA};
};

Transfer::Transfer(const Tensor& to, const Tensor& from) : source_(from) {
  if (!to.is_cuda() && !from.is_cuda()) {
    to.copy_(from);
    return;
  }
  const c10::cuda::CUDAGuard on_its_gpu((to.is_cuda() ? to : from).device());
  const c10::cuda::CUDAStream compute = c10::cuda::getCurrentCUDAStream();
  const c10::cuda::CUDAStream side(side_stream());

  c10::Event ready(at::kCUDA);
  ready.record(compute);
  ready.block(side);
  C10_CUDA_CHECK(cudaMemcpyAsync(to.data_ptr(), from.const_data_ptr(), from.nbytes(),
                                 cudaMemcpyDefault, side));
  done_ = std::make_shared<Event>();
  done_->event.record(side);
}

void Transfer::await() const {
  if (done_) done_->event.block(c10::cuda::getCurrentCUDAStream(done_->event.device_index()));
}
#else
Transfer::Transfer(const Tensor& to, const Tensor& from) { to.copy_(from); }
void Transfer::await() const {}
#endif

}  // namespace ftune
