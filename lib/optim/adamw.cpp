#include "optim/adamw.hpp"

#include <algorithm>
#include <cmath>
#include <span>
#include <utility>

#include "kernels/code_book.hpp"
#include "ops/dispatch.hpp"
#include "tensor/split_master.hpp"

namespace ftune::optim {
namespace {

std::optional<Shard> shard_of_scales(const TrainedTensor& tensor) {
  if (!tensor.shard) return std::nullopt;
  const auto blocks = [&](std::int64_t rows) {
    const std::int64_t elements = rows * c10::multiply_integers(tensor.value.sizes().slice(1));
    return round_up(elements, kernels::kDynamicBlock) / kernels::kDynamicBlock;
  };
  return Shard{blocks(tensor.shard->first), blocks(tensor.shard->whole_rows)};
}

}  // namespace

struct AdamW::Updated {
  Tensor master;
  Tensor mean;
  Tensor square;
};

AdamW::AdamW(TensorGroup group)
    : group_(std::move(group)), updates_(group_.tensors().front().value.new_zeros({}, at::kLong)) {
  std::vector<kernels::Moments> rows;
  for (const TrainedTensor& tensor : group_.tensors()) {
    entries_.push_back(
        {tensor, Moment(tensor, Moment::Kind::mean), Moment(tensor, Moment::Kind::square)});
    rows.push_back({.mean = entries_.back().mean.pointers(),
                    .square = entries_.back().square.pointers(),
                    .storage = Moment::storage_for(tensor),
                    .offset = tensor.offset()});
  }
  moment_table_ = upload(std::as_bytes(std::span(rows)), at::kByte, device());
}

std::vector<NamedTensor> AdamW::state() const {
  std::vector<NamedTensor> state;
  for (const auto& [tensor, mean, square] : entries_) {
    state.push_back({"mean/" + tensor.name, mean.values(), tensor.shard});
    state.push_back({"square/" + tensor.name, square.values(), tensor.shard});
    if (tensor.is_split())
      state.push_back({std::string(kRemainderPrefix) + tensor.name, tensor.master, tensor.shard});
    if (!mean.eight_bit()) continue;
    state.push_back({"mean_scale/" + tensor.name, mean.scales(), shard_of_scales(tensor)});
    state.push_back({"square_scale/" + tensor.name, square.scales(), shard_of_scales(tensor)});
  }
  return state;
}

std::int64_t AdamW::state_bytes(const TrainedTensor& tensor) {
  return 2 * (Moment::value_bytes(tensor) + Moment::scale_bytes(tensor));
}

AdamW::Updated AdamW::updated(const Entry& entry, const AdamWSettings& settings,
                              const Verdict& verdict) const {
  const double step = updates_.item<double>() + 1;
  const TrainedTensor& tensor = entry.tensor;
  const Tensor master =
      tensor.is_split() ? join_master(tensor.value, tensor.master) : tensor.master;
  const Tensor gradient = tensor.gradient.to(at::kFloat) * verdict.gradient_factor.item<double>();
  const Tensor mean = (entry.mean.read() * settings.beta1).add_(gradient * (1 - settings.beta1));
  const Tensor square =
      (entry.square.read() * settings.beta2).add_((gradient * (1 - settings.beta2)).mul_(gradient));
  const Tensor root =
      (square.sqrt() / std::sqrt(1 - std::pow(settings.beta2, step))).add_(settings.epsilon);
  const Tensor move = (mean / root).mul_(settings.rate / (1 - std::pow(settings.beta1, step)));
  const double keep = tensor.decays ? 1 - settings.rate * settings.weight_decay : 1;
  return {entry.mean.eight_bit() ? (master - move).mul_(keep) : (master * keep).sub_(move), mean,
          square};
}

void AdamW::commit(const Entry& entry, const Updated& next) const {
  const TrainedTensor& tensor = entry.tensor;
  entry.mean.write(next.mean, updates_.item<std::int64_t>());
  entry.square.write(next.square, updates_.item<std::int64_t>());
  if (tensor.is_split()) {
    split_master(next.master, tensor.value, tensor.master);
  } else {
    tensor.value.copy_(tensor.master.copy_(next.master));
  }
}

kernels::AdamW AdamW::job(const AdamWSettings& settings, const Verdict& verdict) const {
  return {.settings = settings,
          .all = group_.tables(),
          .moments = static_cast<const kernels::Moments*>(moment_table_.const_data_ptr()),
          .updates = updates_.data_ptr<std::int64_t>(),
          .gradient_factor = verdict.gradient_factor.const_data_ptr<double>(),
          .applied = verdict.applied.data_ptr<double>()};
}

// No weight moves by more than rate · max_norm / ε. Below 2^100 that is less than half the gap
// between the largest floats, so a finite weight stays finite. But fp16 ends at 65,504.
void AdamW::rehearse(const AdamWSettings& settings, double max_gradient_norm,
                     const Verdict& verdict) const {
  const bool may_overflow = group_.in_fp16() || max_gradient_norm >= 0x1p60 ||
                            settings.rate * max_gradient_norm / settings.epsilon >= 0x1p100 ||
                            settings.rate * settings.weight_decay > 2;
  if (!may_overflow) return;
  const auto stays_finite = [&](const Entry& entry) {
    const Updated next = updated(entry, settings, verdict);
    return (next.master.to(entry.tensor.value.dtype()).isfinite() & next.square.isfinite())
        .all()
        .item<bool>();
  };
  const auto reference = [&] {
    if (!std::ranges::all_of(entries_, stays_finite)) verdict.applied.zero_();
  };
  ops::dispatch("adamw", verdict.applied, ops::kAllInputs, reference, [&](kernels::Stream stream) {
    kernels::adamw_rehearse(job(settings, verdict), stream);
  });
}

void AdamW::apply(const AdamWSettings& settings, const Verdict& verdict) const {
  const auto reference = [&] {
    const bool applied = verdict.applied.item<bool>();
    for (const Entry& entry : entries_) {
      if (applied) commit(entry, updated(entry, settings, verdict));
      entry.tensor.gradient.zero_();
      if (entry.tensor.additions.defined()) entry.tensor.additions.zero_();
    }
    updates_.add_(applied ? 1 : 0);
  };
  ops::dispatch("adamw", verdict.applied, ops::kAllInputs, reference, [&](kernels::Stream stream) {
    kernels::adamw_apply(job(settings, verdict), stream);
  });
}

}  // namespace ftune::optim
