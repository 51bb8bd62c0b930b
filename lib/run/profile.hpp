// Where a step's time goes, for `--profile`.
#pragma once

#include <functional>
#include <string>

#include <c10/core/Device.h>

namespace ftune {

// Runs `work` under LibTorch's profiler, which changes none of its results. Returns two tables of
// its time: by kind, and for the costliest kernels, or on the CPU for the costliest ATen ops.
std::string profile(c10::Device device, const std::function<void()>& work);

}  // namespace ftune
