// The processor that a run uses. Nothing above lib/ops includes a CUDA header.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/matrix.hpp"
#include "recipe/recipe.hpp"
#include "tensor/tensor.hpp"

namespace ftune {

inline constexpr bool kWithCuda = FTUNE_WITH_CUDA;

// Picks the device that `name` asks for (auto, cpu, cuda, cuda:N) and the type to compute in, and
// sets LibTorch up to repeat its results. Throws InputError if either can't be had.
at::TensorOptions open_device(std::string_view name, Precision precision);

// How many GPUs `open_device` could pick from.
std::int64_t gpu_count();
inline bool has_gpu() { return gpu_count() > 0; }

// Leaves the host's cores to `processes` in equal shares, unless OMP_NUM_THREADS says otherwise.
void share_cores(std::int64_t processes);

at::ScalarType scalar_type(Precision precision);

// "bf16", "fp16" or "fp32"
std::string_view type_name(at::ScalarType type);

// "NVIDIA H100 80GB HBM3 in bf16", "the CPU (2 threads) in fp32"
std::string describe(const at::TensorOptions& options);

// 75 for a T4, 90 for an H100, and 0 for the CPU. Setting FTUNE_COMPUTE_CAPABILITY lowers it, so
// that a newer card runs an older one's kernels.
int compute_capability(at::Device device);

// All that the card has, whoever is using it; for the CPU, the host's or its control group's.
std::int64_t total_memory(at::Device device);

// What this process could still get of a GPU, after giving back all that it holds without need.
std::int64_t free_memory(at::Device device);

// Makes tensors on a GPU fail to take more than this.
void limit_memory(at::Device device, std::int64_t bytes);

// Gives back what tensors on a GPU took and no longer use.
void release_spare_memory(at::Device device);

// The most that tensors have taken at once on a GPU; for the CPU, the process's peak.
std::int64_t peak_memory(at::Device device);

// Those of the current GPU, and only in a build with CUDA. The second is this thread's own,
// and copies to the host have a lane to themselves, since the bus carries both ways at once.
kernels::Stream current_stream();
enum class Lane : std::uint8_t { main, to_host };
c10::Stream side_stream(Lane lane = Lane::main);

// Replaces each with a copy on `device`, unless it is there already, or undefined.
void move_to(at::Device device, std::initializer_list<Tensor*> tensors);

// A vector with a copy of `bytes`. The host does not wait for the device.
Tensor upload(std::span<const std::byte> bytes, at::ScalarType type, at::Device device);

template <typename Number>
Tensor upload(const std::vector<Number>& values, at::Device device) {
  return upload(std::as_bytes(std::span(values)), c10::CppTypeToScalarType<Number>(), device);
}

}  // namespace ftune
