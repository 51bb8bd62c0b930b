// Starting the stages that multiply tiles. `S` names a generation of card, as `S::Card`.
#pragma once

#include "kernels/device.cuh"

namespace ftune::kernels::scan {

// A pass is a struct that lies in shared memory.
template <typename S, typename Pass, typename Job, typename... Arguments>
__global__ void __launch_bounds__(Pass::kThreads, Pass::kBlocksTogether)
    pass_kernel(const __grid_constant__ Job job, Arguments... arguments) {
  if constexpr (kCompiledCapability >= S::Card::kCapability) {
    extern __shared__ uint4 memory[];
    reinterpret_cast<Pass*>(memory)->run(job, arguments...);
  } else {
    __trap();
  }
}

template <template <typename> typename PassOf, typename S, typename Job, typename... Arguments>
void start_as(const Job& job, dim3 blocks, Stream stream, Arguments... arguments) {
  using Pass = PassOf<S>;
  static_assert(sizeof(Pass) <= S::Card::kSharedBytes);
  const auto kernel = pass_kernel<S, Pass, Job, Arguments...>;
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Pass));
  kernel<<<blocks, Pass::kThreads, sizeof(Pass), stream>>>(job, arguments...);
  check_launch("scan");
}

}  // namespace ftune::kernels::scan
