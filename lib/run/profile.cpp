#include "run/profile.hpp"

#include <algorithm>
#include <cstdint>
#include <map>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include <fmt/format.h>
#include <torch/csrc/autograd/profiler_kineto.h>

#include "support/stopwatch.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

namespace kineto = torch::autograd::profiler;

constexpr double kNanosecond = 1e-9;

// A kernel is of the first kind that has a word of its signature, in lower case. A signature names
// the kernel's job too, so a new kernel with a known job needs no new word.
std::string kind_of(std::string signature) {
  static const std::vector<std::pair<std::string, std::vector<std::string_view>>> kinds{
      {"traffic between ranks", {"nccl", "ftune::all_", "ftune::reduce_scatter"}},
      {"experts", {"expert", "grouped", "route"}},
      {"adapters, and gates with them", {"low_rank", "dropout"}},
      {"recurrent layers", {"scan::", "mamba", "convolution"}},
      {"matrix products", {"skinny"}},  // Ahead of attention, which has a hopper_kernel too.
      {"attention", {"attention", "hopper_kernel", "kvcache"}},
      {"matrix products",
       {"product", "nvjet", "gemm", "gemv", "cublas", "cutlass", "aten::mm", "addmm", "bmm"}},
      {"rotary positions", {"rope"}},
      {"norms", {"addnorm", "layernorm", "streams", "inject"}},
      {"activations", {"gate_", "silu", "gelu", "swiglu"}},
      {"loss", {"crossentropy", "log_softmax"}},
      {"optimizer", {"adamw", "guard"}},
      {"sampling", {"sample_kernel"}},
      {"quantizing and unpacking", {"quantize"}},
      {"copies and fills", {"memcpy", "memset", "copy", "fill", "rows_kernel", "transpose_codes"}}};
  signature = lower_case(signature);
  const auto has = [&](std::string_view word) { return signature.find(word) != std::string::npos; };
  for (const auto& [kind, words] : kinds) {
    if (std::ranges::any_of(words, has)) return kind;
  }
  return "other";
}

// Without the namespaces and parameters that make signatures long and alike.
std::string short_name(std::string signature) {
  for (const std::string_view noise :
       {"void ", "(anonymous namespace)::", "ftune::kernels::", "at::native::", "__nv_"}) {
    for (std::size_t at = 0; (at = signature.find(noise, at)) != std::string::npos;)
      signature.erase(at, noise.size());
  }
  return signature.starts_with("Mem") ? signature : signature.substr(0, signature.find('('));
}

struct Cost {
  std::int64_t nanoseconds = 0;
  std::int64_t calls = 0;
};
using Costs = std::map<std::string, Cost>;

// Gives each moment to the latest of the events that are under way, so none counts twice: an op's
// time is without that of the ops it calls, and a copy's without that of the kernels beside it.
Costs costs_on(c10::DeviceType device, const std::vector<kineto::KinetoEvent>& events) {
  struct Span {
    std::int64_t start;
    std::int64_t end;
    Cost* cost;
  };
  Costs costs;
  std::vector<Span> spans;
  for (const kineto::KinetoEvent& event : events) {
    if (event.deviceType() != device || event.isAsync()) continue;
    const auto start = static_cast<std::int64_t>(event.startNs());
    spans.push_back(
        {start, start + static_cast<std::int64_t>(event.durationNs()), &costs[event.name()]});
    ++spans.back().cost->calls;
  }
  std::ranges::sort(spans, {}, [](const Span& span) { return std::pair(span.start, -span.end); });

  // A kernel that starts early and ends after the one ahead of it has only waited until then.
  for (std::int64_t end = 0; Span& span : spans) {
    if (span.end > end) span.start = std::max(span.start, std::exchange(end, span.end));
  }
  std::ranges::stable_sort(spans, {}, &Span::start);

  std::vector<Span> under_way;
  std::int64_t now = 0;
  const auto advance_to = [&](std::int64_t time) {
    for (; !under_way.empty(); under_way.pop_back()) {
      const Span& latest = under_way.back();
      const std::int64_t until = std::clamp(latest.end, now, time);
      latest.cost->nanoseconds += until - std::exchange(now, until);
      if (latest.end > time) break;
    }
    now = time;
  };
  for (const Span& span : spans) {
    advance_to(span.start);
    under_way.push_back(span);
  }
  advance_to(INT64_MAX);
  return costs;
}

Costs grouped(const Costs& costs, std::string (*group_of)(std::string)) {
  Costs groups;
  for (const auto& [name, cost] : costs) {
    Cost& group = groups[group_of(name)];
    group.nanoseconds += cost.nanoseconds;
    group.calls += cost.calls;
  }
  return groups;
}

std::string table(std::string_view heading, const Costs& costs, double seconds) {
  constexpr std::size_t kMostRows = 20;
  std::vector<std::pair<std::string, Cost>> rows(costs.begin(), costs.end());
  std::ranges::stable_sort(rows, {}, [](const auto& row) { return -row.second.nanoseconds; });
  std::string text = fmt::format("{:>10}{:>8}{:>10}  {}", "ms", "share", "calls", heading);
  for (const auto& [name, cost] : std::span(rows).first(std::min(rows.size(), kMostRows))) {
    const double own = static_cast<double>(cost.nanoseconds) * kNanosecond;
    text += fmt::format("\n{:10.2f}{:7.1f}%{:>10}  {:.70}", 1e3 * own, 100 * own / seconds,
                        cost.calls > 0 ? human_count(cost.calls) : "-", name);
  }
  return text;
}

}  // namespace

std::string profile(c10::Device device, const std::function<void()>& work) {
  const bool gpu = device.is_cuda();
  const kineto::ProfilerConfig config(kineto::ProfilerState::KINETO);
  const std::set activities{gpu ? kineto::ActivityType::CUDA : kineto::ActivityType::CPU};
  kineto::prepareProfiler(config, activities);
  kineto::enableProfiler(config, activities);
  const Stopwatch whole;
  try {
    work();
  } catch (...) {
    kineto::disableProfiler();
    throw;
  }
  const double seconds = whole.seconds();
  const Costs costs = costs_on(device.type(), kineto::disableProfiler()->events());
  if (costs.empty()) return "The profiler saw nothing run. Is another one attached?";

  Costs kinds = grouped(costs, kind_of);
  auto rest = static_cast<std::int64_t>(seconds / kNanosecond);
  for (const auto& [kind, cost] : kinds) rest -= cost.nanoseconds;
  kinds[gpu ? "the device idle" : "outside ATen"].nanoseconds = std::max<std::int64_t>(rest, 0);
  return fmt::format("It took {:.2f} ms.\n{}\n{}", 1e3 * seconds, table("kind", kinds, seconds),
                     table(gpu ? "kernel" : "op", grouped(costs, short_name), seconds));
}

}  // namespace ftune
