#include "tensor/device.hpp"

#include <algorithm>
#include <charconv>
#include <cstring>

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <malloc.h>
#include <sys/resource.h>
#include <unistd.h>

#if FTUNE_WITH_CUDA
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>
#endif

#include "support/error.hpp"
#include "support/log.hpp"

namespace ftune {
namespace {

struct Gpu {
  std::string name;
  std::int64_t memory;
  int generation;  // The major compute capability.
};

struct Gpus {
  std::vector<Gpu> found;
  std::string why_none;
};

#if FTUNE_WITH_CUDA
Gpus find_gpus() {
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    return {.why_none = cudaGetErrorString(status)};
  }
  Gpus gpus;
  for (int index = 0; index < count; ++index) {
    cudaDeviceProp card{};
    C10_CUDA_CHECK(cudaGetDeviceProperties(&card, index));
    gpus.found.push_back({card.name, static_cast<std::int64_t>(card.totalGlobalMem), card.major});
  }
  return gpus;
}

void use_gpu(at::Device device) {
  // Batches differ in size, which would fragment segments of a fixed one.
  c10::CachingAllocator::setAllocatorSettings("expandable_segments:True");
  at::globalContext().lazyInitDevice(at::kCUDA);
  c10::cuda::set_device(device.index());
}

std::int64_t peak_on_gpu(at::Device device) {
  return c10::cuda::CUDACachingAllocator::getDeviceStats(device.index()).allocated_bytes[0].peak;
}
#else
Gpus find_gpus() { return {.why_none = "this ftune was built without CUDA"}; }
void use_gpu(at::Device /*device*/) {}
std::int64_t peak_on_gpu(at::Device /*device*/) { return 0; }
#endif

const Gpus& gpus() {
  static const Gpus found = find_gpus();
  return found;
}

// By default malloc returns each large block to the system, and the next one faults in afresh.
void keep_freed_memory() {
  constexpr int kGibibyte = 1 << 30;
  mallopt(M_MMAP_THRESHOLD, kGibibyte);
  mallopt(M_TRIM_THRESHOLD, kGibibyte);
}

at::Device choose_device(std::string_view name) {
  if (name == "cpu") return at::kCPU;
  std::int64_t index = 0;
  if (name != "auto" && name != "cuda") {
    const auto number = name.substr(std::min<std::size_t>(name.size(), 5));
    const auto parsed = std::from_chars(number.begin(), number.end(), index);
    if (!name.starts_with("cuda:") || parsed.ec != std::errc() || parsed.ptr != number.end() ||
        index < 0) {
      throw InputError("device is \"{}\"; expected auto, cpu, cuda or cuda:N", name);
    }
  }
  const std::int64_t count = std::ssize(gpus().found);
  if (count == 0 && name == "auto") {
    log::info("No GPU can be used ({}), so this runs on the CPU", gpus().why_none);
    return at::kCPU;
  }
  if (count == 0) {
    throw InputError("device is {}, but no GPU can be used: {}. Set device: cpu to run without one",
                     name, gpus().why_none);
  }
  if (index >= count) {
    throw InputError("device is {}, but the last GPU here is cuda:{}", name, count - 1);
  }
  if (count > 1) log::info("Using cuda:{}; the other {} GPUs stay idle", index, count - 1);
  return {at::kCUDA, static_cast<at::DeviceIndex>(index)};
}

}  // namespace

at::TensorOptions open_device(std::string_view name, Precision precision) {
  at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/false);
  at::globalContext().setDeterministicFillUninitializedMemory(false);

  const at::Device device = choose_device(name);
  if (device.is_cuda()) {
    const Gpu& gpu = gpus().found[device.index()];
    if (gpu.generation < 8) {
      throw InputError(
          "device: the {} is older than Ampere, which ftune's kernels need. Use a "
          "newer GPU, or set device: cpu",
          gpu.name);
    }
    use_gpu(device);
  } else {
    keep_freed_memory();
  }
  const bool bf16 =
      precision == Precision::automatic ? device.is_cuda() : precision == Precision::bf16;
  return at::TensorOptions(device).dtype(bf16 ? at::kBFloat16 : at::kFloat);
}

std::string describe(const at::TensorOptions& options) {
  const at::Device device = options.device();
  return fmt::format("{} in {}",
                     device.is_cuda() ? gpus().found[device.index()].name
                                      : fmt::format("the CPU ({} threads)", at::get_num_threads()),
                     options.dtype() == at::kBFloat16 ? "bf16" : "fp32");
}

std::int64_t total_memory(at::Device device) {
  if (device.is_cuda()) return gpus().found[device.index()].memory;
  return sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
}

std::int64_t peak_memory(at::Device device) {
  if (device.is_cuda()) return peak_on_gpu(device);
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss * 1024;
}

#if FTUNE_WITH_CUDA
kernels::Stream current_stream() { return c10::cuda::getCurrentCUDAStream(); }
#endif

Tensor upload(std::span<const std::byte> bytes, at::ScalarType type, at::Device device) {
  const Tensor staged = at::empty({static_cast<std::int64_t>(bytes.size() / at::elementSize(type))},
                                  at::dtype(type).pinned_memory(device.is_cuda()));
  if (!bytes.empty()) std::memcpy(staged.data_ptr(), bytes.data(), bytes.size());
  return staged.to(staged.options().device(device), /*non_blocking=*/true);
}

}  // namespace ftune
