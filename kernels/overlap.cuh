// Programmatic dependent launch, from Hopper on. A decoding step is hundreds of kernels of a few
// microseconds each, and memory would idle between them. So each lets the next one start at once,
// which then fetches its weights while it waits for its inputs.
//
// Before `await_earlier_kernels` a kernel writes nothing, and reads only what overlap.hpp says is
// constant. It reads nothing else through __ldg, which the compiler may move ahead of the wait.
#pragma once

#include "kernels/device.cuh"
#include "kernels/overlap.hpp"

namespace ftune::kernels {

__device__ inline void admit_next_kernel() {
  if constexpr (kCompiledCapability >= kOverlapCapability)
    asm volatile("griddepcontrol.launch_dependents;");
}

__device__ inline void await_earlier_kernels() {
  if constexpr (kCompiledCapability >= kOverlapCapability)
    asm volatile("griddepcontrol.wait;" ::: "memory");
}

// Into the L2 cache, so it does no harm if that memory is still being written.
__device__ inline void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

struct Grid {
  dim3 blocks;
  dim3 threads;
  int shared_bytes = 0;
};

// For kernels that call `await_earlier_kernels`.
template <typename... Parameters>
void start_overlapping(void (*kernel)(Parameters...), const Grid& grid, Stream stream,
                       const std::type_identity_t<Parameters>&... arguments) {
  // Code that the driver compiled from an older card's PTX has no wait in it.
  cudaFuncAttributes compiled{};
  if (launches_overlap) cudaFuncGetAttributes(&compiled, kernel);
  cudaLaunchAttribute early{.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                            .val = {.programmaticStreamSerializationAllowed = 1}};
  const cudaLaunchConfig_t config{.gridDim = grid.blocks,
                                  .blockDim = grid.threads,
                                  .dynamicSmemBytes = static_cast<std::size_t>(grid.shared_bytes),
                                  .stream = stream,
                                  .attrs = &early,
                                  .numAttrs = compiled.ptxVersion >= kOverlapCapability ? 1U : 0U};
  cudaLaunchKernelEx(&config, kernel, arguments...);
}

}  // namespace ftune::kernels
