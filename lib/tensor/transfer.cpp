#include "tensor/transfer.hpp"

#include <algorithm>

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <sys/mman.h>

#if FTUNE_WITH_CUDA
#include <c10/core/Event.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#endif

#include "support/error.hpp"
#include "support/files.hpp"
#include "support/strings.hpp"
#include "support/threads.hpp"
#include "tensor/device.hpp"

namespace ftune {

#if FTUNE_WITH_CUDA
namespace {

// The driver would fault the pages in by itself, but on one core, and while it holds up launches.
void touch_pages(char* memory, std::int64_t bytes) {
  constexpr std::int64_t kPage = 4096;
  constexpr std::int64_t kShare = 16 << 20;
  in_parallel(round_up(bytes, kShare) / kShare, [&](std::size_t share) {
    const std::int64_t first = static_cast<std::int64_t>(share) * kShare;
    for (std::int64_t i = first; i < std::min(first + kShare, bytes); i += kPage) memory[i] = 0;
  });
}

// Several times faster than cudaMallocHost.
Tensor pin(std::int64_t bytes, at::Device gpu) {
  const auto failure = [&](std::string_view cause) {
    return Error("can't pin {} of host memory: {}", human_bytes(bytes), cause);
  };
  const c10::cuda::CUDAGuard on_it(gpu);
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw failure(last_system_error());
  madvise(memory, bytes, MADV_HUGEPAGE);
  touch_pages(static_cast<char*>(memory), bytes);
  const cudaError_t status =
      cudaHostRegister(memory, bytes, cudaHostRegisterPortable | cudaHostRegisterMapped);
  if (status != cudaSuccess) {
    munmap(memory, bytes);
    throw failure(cudaGetErrorString(cudaGetLastError()));
  }
  const auto release = [bytes, gpu](void* pinned) {
    const c10::cuda::CUDAGuard on_its_gpu(gpu);
    cudaDeviceSynchronize();  // A copy or a kernel may still be using it.
    cudaHostUnregister(pinned);
    munmap(pinned, bytes);
  };
  return at::from_blob(memory, {bytes}, release, at::kByte);
}

}  // namespace
#endif

Tensor host_buffer(std::int64_t bytes, at::Device device) {
#if FTUNE_WITH_CUDA
  if (device.is_cuda() && bytes > 0) return pin(bytes, device);
#endif
  return at::empty({bytes}, at::dtype(at::kByte).device(device));
}

Tensor empty_on_host(at::IntArrayRef shape, const at::TensorOptions& options) {
#if FTUNE_WITH_CUDA
  const std::int64_t bytes =
      c10::multiply_integers(shape) * static_cast<std::int64_t>(options.dtype().itemsize());
  if (options.device().is_cuda() && bytes > 0) {
    const Tensor pinned = pin(bytes, options.device());
    const c10::cuda::CUDAGuard on_it(options.device());
    void* on_device = nullptr;  // Under WSL2 it is not the host's address.
    C10_CUDA_CHECK(cudaHostGetDevicePointer(&on_device, pinned.data_ptr(), 0));
    return at::from_blob(
        on_device, shape, [pinned](void* /*memory*/) {}, options, options.device());
  }
#endif
  return at::empty(shape, options);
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
  const c10::cuda::CUDAStream side(side_stream(to.is_cuda() ? Lane::main : Lane::to_host));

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
