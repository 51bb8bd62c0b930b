#include "tensor/device.hpp"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <optional>

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <malloc.h>
#include <sys/resource.h>

#if FTUNE_WITH_CUDA
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#endif

#include "support/error.hpp"
#include "support/host.hpp"
#include "support/log.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

struct Gpu {
  std::string name;
  std::int64_t memory;
  int capability;
};

std::optional<int> whole_number(std::string_view text) {
  int number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc() || end != text.end() || number < 0) return std::nullopt;
  return number;
}

struct Gpus {
  std::vector<Gpu> found;
  std::string why_none;
};

#if FTUNE_WITH_CUDA
int highest_capability() {
  const char* text = std::getenv("FTUNE_COMPUTE_CAPABILITY");
  const auto number = whole_number(text != nullptr ? text : "1000");
  if (!number)
    throw InputError("FTUNE_COMPUTE_CAPABILITY is \"{}\"; expected a number such as 75", text);
  return *number;
}

Gpus find_gpus() {
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    return {.why_none = cudaGetErrorString(status)};
  }
  Gpus gpus;
  for (int index = 0; index < count; ++index) {
    cudaDeviceProp card{};
    C10_CUDA_CHECK(cudaGetDeviceProperties(&card, index));
    gpus.found.push_back({card.name, static_cast<std::int64_t>(card.totalGlobalMem),
                          std::min(10 * card.major + card.minor, highest_capability())});
  }
  return gpus;
}

// Batches differ in size, which would fragment segments of a fixed one. But some drivers, as under
// WSL2, claim to map memory page by page and then fail to, so only a try can tell.
void try_expandable_segments(at::Device device) {
  c10::CachingAllocator::setAllocatorSettings("expandable_segments:True");
  try {
    at::empty({1}, device);
  } catch (const c10::OutOfMemoryError&) {
    return;  // The plan will say who holds the card.
  } catch (const c10::Error&) {
    c10::CachingAllocator::setAllocatorSettings("expandable_segments:False");
    log::info("This driver can't map expandable segments, so tensors take a little more memory");
  }
}

bool user_chose_segments() {
  const auto chooses = [](const char* variable) {
    const char* settings = std::getenv(variable);
    return settings != nullptr && std::strstr(settings, "expandable_segments") != nullptr;
  };
  return chooses("PYTORCH_ALLOC_CONF") || chooses("PYTORCH_CUDA_ALLOC_CONF");
}

void use_gpu(at::Device device) {
  at::globalContext().lazyInitDevice(at::kCUDA);
  c10::cuda::set_device(device.index());
  static std::once_flag chosen;
  if (!user_chose_segments()) std::call_once(chosen, try_expandable_segments, device);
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
  const auto numbered = name.starts_with("cuda:") ? whole_number(name.substr(5)) : std::nullopt;
  if (!numbered && name != "auto" && name != "cuda") {
    throw InputError("device is \"{}\"; expected auto, cpu, cuda or cuda:N", name);
  }
  const int index = numbered.value_or(0);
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
  return {at::kCUDA, static_cast<at::DeviceIndex>(index)};
}

}  // namespace

at::TensorOptions open_device(std::string_view name, Precision precision) {
  at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/false);
  at::globalContext().setDeterministicFillUninitializedMemory(false);

  const at::Device device = choose_device(name);
  if (device.is_cuda()) {
    const Gpu& gpu = gpus().found[device.index()];
    if (gpu.capability < 75) {
      throw InputError(
          "device: the {} is older than Turing (the T4), which ftune's kernels need. Use a "
          "newer GPU, or set device: cpu",
          gpu.name);
    }
    if (gpu.capability < 80 && precision == Precision::bf16) {
      throw InputError("model.precision is bf16, which the {} lacks. Use fp16, or auto", gpu.name);
    }
    if (precision == Precision::automatic)
      precision = gpu.capability < 80 ? Precision::fp16 : Precision::bf16;
    use_gpu(device);
  } else {
    keep_freed_memory();
  }
  return at::TensorOptions(device).dtype(scalar_type(precision));
}

std::int64_t gpu_count() { return std::ssize(gpus().found); }

void share_cores(std::int64_t processes) {
  if (processes == 1 || std::getenv("OMP_NUM_THREADS") != nullptr) return;
  at::set_num_threads(std::max(1, at::get_num_threads() / static_cast<int>(processes)));
}

at::ScalarType scalar_type(Precision precision) {
  if (precision == Precision::bf16) return at::kBFloat16;
  return precision == Precision::fp16 ? at::kHalf : at::kFloat;
}

std::string_view type_name(at::ScalarType type) {
  if (type == at::kFloat) return "fp32";
  return type == at::kHalf ? "fp16" : "bf16";
}

std::string describe(const at::TensorOptions& options) {
  const at::Device device = options.device();
  return fmt::format("{} in {}",
                     device.is_cuda()
                         ? gpus().found[device.index()].name
                         : fmt::format("the CPU ({})", count_of(at::get_num_threads(), "thread")),
                     type_name(options.dtype().toScalarType()));
}

int compute_capability(at::Device device) {
  return device.is_cuda() ? gpus().found[device.index()].capability : 0;
}

std::int64_t total_memory(at::Device device) {
  if (device.is_cuda()) return gpus().found[device.index()].memory;
  return host_memory();
}

std::int64_t peak_memory(at::Device device) {
  if (device.is_cuda()) return peak_on_gpu(device);
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss * 1024;
}

#if FTUNE_WITH_CUDA
std::int64_t free_memory(at::Device device) {
  release_spare_memory(device);
  const c10::cuda::CUDAGuard on_it(device);
  std::size_t free = 0;
  std::size_t total = 0;
  C10_CUDA_CHECK(cudaMemGetInfo(&free, &total));
  return static_cast<std::int64_t>(free);
}

void limit_memory(at::Device device, std::int64_t bytes) {
  const c10::cuda::CUDAGuard on_it(device);
  const double share = static_cast<double>(bytes) / static_cast<double>(total_memory(device));
  c10::cuda::CUDACachingAllocator::setMemoryFraction(std::min(share, 1.0), device.index());
}

void release_spare_memory(at::Device device) {
  if (device.is_cuda()) c10::cuda::CUDACachingAllocator::emptyCache();
}

kernels::Stream current_stream() { return c10::cuda::getCurrentCUDAStream(); }

// Not from LibTorch's pool, which makes 128 streams at once: 70 MiB of the GPU.
c10::Stream side_stream(Lane lane) {
  thread_local std::map<std::pair<at::DeviceIndex, Lane>, cudaStream_t> streams;
  const at::DeviceIndex device = c10::cuda::current_device();
  cudaStream_t& stream = streams[{device, lane}];
  if (stream == nullptr) C10_CUDA_CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return c10::cuda::getStreamFromExternal(stream, device);
}
#else
std::int64_t free_memory(at::Device /*device*/) { return 0; }
void limit_memory(at::Device /*device*/, std::int64_t /*bytes*/) {}
void release_spare_memory(at::Device /*device*/) {}
#endif

void move_to(at::Device device, std::initializer_list<Tensor*> tensors) {
  for (Tensor* tensor : tensors) {
    if (tensor->defined()) *tensor = tensor->to(device);
  }
}

Tensor upload(std::span<const std::byte> bytes, at::ScalarType type, at::Device device) {
  const Tensor staged = at::empty({static_cast<std::int64_t>(bytes.size() / at::elementSize(type))},
                                  at::dtype(type).pinned_memory(device.is_cuda()));
  if (!bytes.empty()) std::memcpy(staged.data_ptr(), bytes.data(), bytes.size());
  return staged.to(staged.options().device(device), /*non_blocking=*/true);
}

}  // namespace ftune
