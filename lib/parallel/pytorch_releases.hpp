// All that differs between the releases of PyTorch in scripts/pins/supported.txt.
#pragma once

#if FTUNE_WITH_CUDA
#if __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

namespace ftune {
using Nccl = c10d::ProcessGroupNCCL;
inline void connect_now(Nccl& group, at::Device device) { group.eagerConnectSingleDevice(device); }
}  // namespace ftune

#else  // Later releases have only its successor.
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>

namespace ftune {
using Nccl = c10d::nccl2::ProcessGroupNCCL;
inline void connect_now(Nccl& group, at::Device device) {
  group.setBoundDeviceId(device);
  group.eagerConnectSingleDevice(device);
}
}  // namespace ftune
#endif
#endif
