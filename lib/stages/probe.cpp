#include "stages/probe.hpp"

#include <algorithm>
#include <cmath>

#include "checkpoint/record.hpp"
#include "engine/passes.hpp"
#include "tensor/device.hpp"
#include "weights/safetensors.hpp"

namespace ftune {
namespace {

// No more than the smallest tile and loss chunk, so that the logits don't depend on the plan.
constexpr std::int64_t kMostBefore = 224;
constexpr std::int64_t kMostAfter = 16;

}  // namespace

Example probe_example(Example example) {
  if (example.target_count() == 0) {
    example.ids.push_back(0);
    example.is_target.assign(example.ids.size(), 0);
    std::fill_n(example.is_target.rbegin(), std::min(kMostAfter, std::ssize(example.ids) - 1), 1);
  }
  const std::int64_t target = std::ranges::find(example.is_target, 1) - example.is_target.begin();
  const std::int64_t first = std::max<std::int64_t>(0, target - kMostBefore);
  const std::int64_t end = std::min(std::ssize(example.ids), target + kMostAfter);
  return {{example.ids.begin() + first, example.ids.begin() + end},
          {example.is_target.begin() + first, example.is_target.begin() + end}};
}

OutputFile probe_file(const Probe& probe) {
  return {.name = std::string(kProbeFile),
          .tensors = {{"ids", upload(probe.example.ids, at::kCPU).to(at::kLong)},
                      {"is_target", upload(probe.example.is_target, at::kCPU)},
                      {"logits", probe.logits}}};
}

Probe read_probe(const Path& checkpoint) {
  const TensorFiles file(checkpoint / kProbeFile);
  const Tensor ids = file.view("ids");
  const Tensor is_target = file.view("is_target");
  Probe probe{.logits = file.view("logits").clone()};
  for (std::int64_t i = 0; i < ids.numel(); ++i) {
    probe.example.ids.push_back(ids[i].item<std::int32_t>());
    probe.example.is_target.push_back(is_target[i].item<std::uint8_t>());
  }
  return probe;
}

Tensor probe_logits(const Model& model, const Example& example) {
  const Batch batch = pack({&example, 1}, model.device());
  return passes::logits(model, batch, {.tile = batch.tokens()}).cpu();
}

double largest_kl(const Tensor& reference, const Tensor& other) {
  if (!(reference.isfinite() & other.isfinite()).all().item<bool>()) return NAN;
  const Tensor p = reference.to(at::kDouble).log_softmax(1);
  const Tensor q = other.to(at::kDouble).log_softmax(1);
  // For logits that all but agree, rounding can take the sum below zero.
  return (p.exp() * (p - q)).sum(1).abs().max().item<double>();
}

}  // namespace ftune
