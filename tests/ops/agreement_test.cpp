#include <array>
#include <cstdlib>
#include <iostream>
#include <regex>
#include <set>

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/StreamGuard.h>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <fmt/format.h>

#include "support/stopwatch.hpp"
#include "tests/devices.hpp"
#include "tests/ops/cases.hpp"

namespace ftune {
namespace {

std::vector<NamedTensor> run(const Case& one, at::TensorOptions options,
                             const Inputs::Allocator& allocate = scratch) {
  Inputs inputs(options, allocate);
  std::vector<NamedTensor> results = one.prepare(inputs)();
  std::erase_if(results, [](const NamedTensor& result) { return !result.tensor.defined(); });
  return results;
}

using Paths = std::map<std::string_view, Expectation>;

// FTUNE_CASES is a regular expression that picks some by their names.
bool is_wanted(const Case& one) {
  const char* const pattern = std::getenv("FTUNE_CASES");
  return pattern == nullptr || std::regex_search(one.name, std::regex(pattern));
}

void for_each_case(const std::function<void(const Case&, const Paths&)>& check) {
  for (const auto& [paths, cases] : Cases::all().awkward) {
    for (const Case& one : cases) {
      INFO(one.name);
      if (is_wanted(one)) check(one, paths);
    }
  }
}

std::string describe(std::string_view op, ops::CodePath path) {
  constexpr std::array kNames{"reference", "kernel",   "hopper",
                              "few_rows",  "libtorch", "separate_products"};
  return fmt::format("{}: {}", op, kNames.at(fmt::underlying(path)));
}

std::vector<NamedTensor> run_on_paths(const Case& one, at::TensorOptions options,
                                      const Paths& paths) {
  using enum ops::CodePath;
  const Card card{options.dtype().toScalarType(), compute_capability(options.device())};
  std::set<std::string> expected;
  for (const auto& [op, expectation] : paths) {
    const ops::CodePath path = expectation(card);
    // The CPU can only tell that a GPU would have some kernel.
    expected.insert(describe(op, path == few_rows && options.device().is_cpu() ? kernel : path));
  }
  std::set<std::string> taken;
  const ops::Trace trace([&](const ops::Dispatched& call) {
    if (call.path != kernel || paths.contains(call.op)) taken.insert(describe(call.op, call.path));
  });
  std::vector<NamedTensor> results = run(one, options);
  CHECK(taken == expected);
  return results;
}

// The oracle is the reference in fp32 on the CPU, which backward_test.cpp holds to autograd.
void check_every_case(at::TensorOptions options, double tolerance) {
  for_each_case([&](const Case& one, const Paths& paths) {
    const auto expected = run(one, at::kFloat);
    const auto actual = run_on_paths(one, options, paths);
    const auto repeated = run(one, options);
    REQUIRE(actual.size() == expected.size());
    for (std::size_t i = 0; i < expected.size(); ++i) {
      INFO(expected[i].name);
      CHECK(relative_error(actual[i].tensor, expected[i].tensor) < tolerance);
      CHECK(actual[i].tensor.equal(repeated[i].tensor));
    }
  });
}

// Stretches of a GPU's memory with nothing mapped on either side. LibTorch's allocator gives each
// stream addresses of its own, and maps and unmaps them in pages of this size.
constexpr std::int64_t kIslandBytes = 20 << 20;
std::vector<Tensor> islands_on(at::Device gpu, int count) {
  const c10::StreamGuard afresh(c10::impl::VirtualGuardImpl(gpu.type()).getNewStream(gpu));
  const auto page = [&] { return at::empty({kIslandBytes}, at::dtype(at::kByte).device(gpu)); };
  std::vector<Tensor> islands;
  std::vector<Tensor> sea{page()};
  for (int i = 0; i < count; ++i) {
    islands.push_back(page());
    sea.push_back(page());
  }
  sea.clear();
  release_spare_memory(gpu);
  return islands;
}

// Rounding to bf16 alone gives about 2e-3.
constexpr double kBf16Tolerance = 1e-2;

}  // namespace

TEST_CASE("kernels agree with their references in fp32, and repeat exactly") {
  check_every_case(Gpu::open(Precision::fp32), 1e-5);
}

TEST_CASE("kernels agree with their references in bf16, and repeat exactly") {
  check_every_case(Gpu::open(Precision::bf16), kBf16Tolerance);
}

TEST_CASE("kernels agree with their references in fp16, and repeat exactly") {
  check_every_case(Gpu::open(Precision::fp16), kBf16Tolerance / 4);
}

// A stray access that changes no result would otherwise end a run only when its memory lay just so.
TEST_CASE("kernels take matrices that start or end where mapped memory does") {
  const at::TensorOptions options = Gpu::open(Precision::automatic);
  const std::vector<Tensor> islands = islands_on(options.device(), 64);
  const bool at_end = GENERATE(false, true);
  for_each_case([&](const Case& one, const Paths& /*paths*/) {
    std::size_t used = 0;
    const auto on_a_shore = [&](at::IntArrayRef shape, const at::TensorOptions& wanted) {
      const std::int64_t bytes =
          c10::multiply_integers(shape) * static_cast<std::int64_t>(wanted.dtype().itemsize());
      if (bytes > kIslandBytes || used == islands.size()) return at::empty(shape, wanted);
      const Tensor place = islands[used++].narrow(0, at_end ? kIslandBytes - bytes : 0, bytes);
      return at::from_blob(place.data_ptr(), shape, wanted);
    };
    const auto expected = run(one, options);
    const auto actual = run(one, options, on_a_shore);
    for (std::size_t i = 0; i < expected.size(); ++i)
      REQUIRE(relative_error(actual[i].tensor, expected[i].tensor) < kBf16Tolerance);
  });
}

TEST_CASE("references take no more of a GPU than they tell the plan") {
  constexpr std::int64_t kSmallTensors = 64 << 10;
  const at::TensorOptions options = Gpu::open(GENERATE(Precision::fp32, Precision::fp16));
  const at::DeviceIndex gpu = options.device().index();
  c10::DeviceAllocator* allocator = c10::getDeviceAllocator(at::kCUDA);
  const auto in_use = [&] { return allocator->getDeviceStats(gpu).requested_bytes[0]; };
  for_each_case([&](const Case& one, const Paths& /*paths*/) {
    Inputs inputs(options);
    const Run once = one.prepare(inputs);
    once();  // cuBLAS takes its workspace.
    allocator->resetPeakStats(gpu);
    std::int64_t before = in_use().current;
    // An op's scratch is still there when it is reported, and its temporaries are gone.
    const ops::Trace trace([&](const ops::Dispatched& call) {
      const auto bytes = in_use();
      if (call.path == ops::CodePath::reference && bytes.peak > before) {
        INFO(call.op << " in " << options.dtype());
        CHECK(bytes.peak - bytes.current <= call.reference_bytes + kSmallTensors);
      }
      allocator->resetPeakStats(gpu);
      before = bytes.current;
    });
    once();
  });
}

TEST_CASE("references in bf16 agree with themselves in fp32") {
  check_every_case(Cpu::open(Precision::bf16), kBf16Tolerance);
}

// A benchmark, which runs only when asked for: ops_test [speed]
TEST_CASE("time each op, forward and backward", "[.speed]") {
  constexpr int kRepeats = 20;
  for (const Case& one : Cases::all().large) {
    if (!is_wanted(one)) continue;
    Inputs inputs(Gpu::open(Precision::bf16));
    const Run once = one.prepare(inputs);
    const auto wait = [marker = inputs.vector(1)] { marker.cpu(); };
    once();
    wait();
    const Stopwatch stopwatch;
    for (int i = 0; i < kRepeats; ++i) once();
    wait();
    std::cout << fmt::format("{:9.3f} ms  {}\n", stopwatch.seconds() * 1e3 / kRepeats, one.name);
  }
}

}  // namespace ftune
