#include "ops/adamw.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <span>
#include <utility>

#include "kernels/code_book.hpp"
#include "ops/dispatch.hpp"

namespace ftune::ops {
namespace {

// As in bitsandbytes: small tensors have little to save.
bool gets_eight_bits(const TrainedTensor& tensor) {
  return tensor.eight_bit &&
         c10::multiply_integers(whole_shape(tensor.value, tensor.shard)) >= 4096;
}

std::optional<Shard> shard_of_scales(const TrainedTensor& tensor) {
  if (!tensor.shard) return std::nullopt;
  const auto blocks = [&](std::int64_t rows) {
    const std::int64_t elements = rows * c10::multiply_integers(tensor.value.sizes().slice(1));
    return round_up(elements, kernels::kDynamicBlock) / kernels::kDynamicBlock;
  };
  return Shard{blocks(tensor.shard->first), blocks(tensor.shard->whole_rows)};
}

template <typename Row>
Tensor upload_table(const std::vector<Row>& rows, at::Device device) {
  return upload(std::as_bytes(std::span(rows)), at::kByte, device);
}

}  // namespace

AdamW::Part::Part(const std::vector<TrainedTensor>& tensors)
    : updates(tensors.front().master.new_zeros({}, at::kLong)),
      loss_scale(updates.new_ones({}, at::kFloat)) {
  if (tensors.front().value.scalar_type() == at::kHalf) {
    loss_scale.fill_(kernels::kFirstLossScale);
    good_steps = updates.new_zeros({});
  }
  using enum Moment::Storage;
  std::vector<kernels::TrainedTensor> rows;
  std::vector<kernels::Chunk> chunks;
  for (const TrainedTensor& tensor : tensors) {
    expect_shape(tensor.master, tensor.value.sizes());
    expect_shape(tensor.gradient, tensor.value.sizes());
    const bool eight_bit = gets_eight_bits(tensor);
    entries.push_back({tensor, Moment(tensor.master, eight_bit ? signed_bytes : fp32),
                       Moment(tensor.master, eight_bit ? unsigned_bytes : fp32)});
    for (std::int64_t first = 0; first < tensor.value.numel(); first += kernels::kChunk) {
      chunks.push_back({std::ssize(rows), first});
    }
    rows.push_back({tensor.master.data_ptr<float>(), tensor.gradient.data_ptr<float>(),
                    entries.back().mean.pointers(), entries.back().square.pointers(),
                    matrix(tensor.value), tensor.decays});
  }
  if (chunks.empty()) chunks.push_back({0, 0});  // A rank with no rows still takes part.
  tensor_table = upload_table(rows, updates.device());
  chunk_table = upload_table(chunks, updates.device());
}

AdamW::AdamW(const std::vector<TrainedTensor>& tensors, Pool pool) : pool_(std::move(pool)) {
  std::map<std::int64_t, std::vector<TrainedTensor>> by_site;
  for (const TrainedTensor& tensor : tensors) by_site[tensor.site].push_back(tensor);
  for (const auto& [site, own] : by_site) parts_.emplace_back(own);
}

std::vector<NamedTensor> AdamW::state() const {
  const Part& first = parts_.at(0);
  std::vector<NamedTensor> state{{"updates", first.updates}};
  if (first.in_fp16()) {
    state.push_back({"loss_scale", first.loss_scale});
    state.push_back({"good_steps", first.good_steps});
  }
  for (const Part& part : parts_) {
    for (const auto& [tensor, mean, square] : part.entries) {
      state.push_back({"mean/" + tensor.name, mean.values(), tensor.shard});
      state.push_back({"square/" + tensor.name, square.values(), tensor.shard});
      if (!mean.eight_bit()) continue;
      state.push_back({"mean_scale/" + tensor.name, mean.scales(), shard_of_scales(tensor)});
      state.push_back({"square_scale/" + tensor.name, square.scales(), shard_of_scales(tensor)});
    }
  }
  return state;
}

std::int64_t AdamW::state_bytes(const TrainedTensor& tensor) {
  return 2 * Moment::bytes(tensor.value.numel(), gets_eight_bits(tensor));
}

// One part's share of an update, in the stages of kernels/adamw.hpp.
struct AdamW::Update {
  struct Updated {
    Tensor master;
    Tensor mean;
    Tensor square;
  };

  Update(const Part& of, const AdamWSettings& with, const Tensor& whole_loss)
      : part(&of),
        settings(with),
        loss(whole_loss.to(of.updates.device())),
        squares(loss.new_empty(
            {static_cast<std::int64_t>(of.chunk_table.nbytes() / sizeof(kernels::Chunk))})),
        verdict{loss.new_empty({}), loss.new_empty({}), loss.new_empty({})} {}

  bool needs_rehearsal() const;
  Updated updated(const Entry& entry) const;
  kernels::AdamW job() const;

  void measure() const;
  void judge() const;
  void apply() const;

  const Part* part;
  AdamWSettings settings;
  Tensor loss;
  Tensor squares;  // They add up to the square of the scaled gradient's norm.
  Verdict verdict;
};

// No weight moves by more than rate · max_norm / ε. Below 2^100 that is less than half the gap
// between the largest floats, so a finite weight stays finite. But fp16 ends at 65,504.
bool AdamW::Update::needs_rehearsal() const {
  return part->in_fp16() || settings.max_gradient_norm >= 0x1p60 ||
         settings.rate * settings.max_gradient_norm / settings.epsilon >= 0x1p100 ||
         settings.rate * settings.weight_decay > 2;
}

AdamW::Update::Updated AdamW::Update::updated(const Entry& entry) const {
  const double clip =
      std::min(1.0, settings.max_gradient_norm / (verdict.gradient_norm.item<double>() + 1e-6));
  const double step = part->updates.item<double>() + 1;
  const TrainedTensor& tensor = entry.tensor;
  const Tensor gradient = tensor.gradient * (clip / part->loss_scale.item<double>());
  const Tensor mean = (entry.mean.read() * settings.beta1).add_(gradient * (1 - settings.beta1));
  const Tensor square =
      (entry.square.read() * settings.beta2).add_((gradient * (1 - settings.beta2)).mul_(gradient));
  const Tensor root =
      (square.sqrt() / std::sqrt(1 - std::pow(settings.beta2, step))).add_(settings.epsilon);
  const Tensor move = (mean / root).mul_(settings.rate / (1 - std::pow(settings.beta1, step)));
  const double keep = tensor.decays ? 1 - settings.rate * settings.weight_decay : 1;
  return {entry.mean.eight_bit() ? (tensor.master - move).mul_(keep)
                                 : (tensor.master * keep).sub_(move),
          mean, square};
}

kernels::AdamW AdamW::Update::job() const {
  return {
      .settings = settings,
      .value_type = matrix(part->entries.front().tensor.value).type,
      .tensors = static_cast<const kernels::TrainedTensor*>(part->tensor_table.const_data_ptr()),
      .chunks = static_cast<const kernels::Chunk*>(part->chunk_table.const_data_ptr()),
      .chunk_count = squares.numel(),
      .partials = squares.data_ptr<double>(),
      .loss = loss.const_data_ptr<double>(),
      .rehearse = needs_rehearsal(),
      .updates = part->updates.data_ptr<std::int64_t>(),
      .loss_scale = part->loss_scale.data_ptr<float>(),
      .good_steps = part->in_fp16() ? part->good_steps.data_ptr<std::int64_t>() : nullptr,
      .gradient_norm = verdict.gradient_norm.data_ptr<double>(),
      .applied = verdict.applied.data_ptr<double>(),
      .lowered_scale = verdict.lowered_scale.data_ptr<double>()};
}

void AdamW::Update::measure() const {
  const auto reference = [&] {
    const Tensor sum = squares.zero_()[0];
    for (const Entry& entry : part->entries)
      sum.add_(entry.tensor.gradient.to(at::kDouble).square().sum());
  };
  dispatch("adamw", loss, kAllInputs, reference,
           [&](kernels::Stream stream) { kernels::adamw_measure(job(), stream); });
}

void AdamW::Update::judge() const {
  const auto stays_finite = [&](const Entry& entry) {
    const Updated next = updated(entry);
    return (next.master.to(entry.tensor.value.dtype()).isfinite() & next.square.isfinite())
        .all()
        .item<bool>();
  };
  const auto reference = [&] {
    const double norm = std::sqrt(squares.sum().item<double>()) / part->loss_scale.item<double>();
    verdict.gradient_norm.fill_(norm);
    const bool sound = std::isfinite(loss.item<double>()) && std::isfinite(norm) &&
                       (!needs_rehearsal() || std::ranges::all_of(part->entries, stays_finite));
    verdict.applied.fill_(sound ? 1 : 0);
  };
  dispatch("adamw", loss, kAllInputs, reference,
           [&](kernels::Stream stream) { kernels::adamw_judge(job(), stream); });
}

void AdamW::Update::apply() const {
  const auto reference = [&] {
    const bool applied = verdict.applied.item<bool>();
    for (const Entry& entry : part->entries) {
      if (applied) {
        const Updated next = updated(entry);
        entry.mean.write(next.mean);
        entry.square.write(next.square);
        entry.tensor.value.copy_(entry.tensor.master.copy_(next.master));
      }
      entry.tensor.gradient.zero_();
    }
    const bool overflowed =
        std::isfinite(loss.item<double>()) && !std::isfinite(verdict.gradient_norm.item<double>());
    const bool lowered =
        part->in_fp16() &&
        kernels::adapt_loss_scale(*part->loss_scale.data_ptr<float>(),
                                  *part->good_steps.data_ptr<std::int64_t>(), applied, overflowed);
    part->updates.add_(applied ? 1 : 0);
    verdict.lowered_scale.fill_(lowered ? 1 : 0);
  };
  dispatch("adamw", loss, kAllInputs, reference,
           [&](kernels::Stream stream) { kernels::adamw_apply(job(), stream); });
}

// Leaves the total of all parts and ranks in the first of each part's sums, and zero in the rest.
void AdamW::pool_squares(const std::vector<Update>& updates) const {
  if (!pools()) return;
  const Tensor total = updates.front().loss.new_zeros({});
  for (const Update& update : updates) total.add_(update.squares.sum().to(total.device()));
  if (pool_) pool_(total);
  for (const Update& update : updates) update.squares.zero_()[0].copy_(total);
}

// One part's or rank's refusal is that of all.
void AdamW::pool_verdicts(const std::vector<Update>& updates) const {
  if (!pools()) return;
  const Tensor refusals = updates.front().loss.new_zeros({});
  for (const Update& update : updates)
    refusals.add_(1 - update.verdict.applied.to(refusals.device()));
  if (pool_) pool_(refusals);
  refusals.eq_(0);
  for (const Update& update : updates) update.verdict.applied.copy_(refusals);
}

Verdict AdamW::update(const AdamWSettings& settings, const Tensor& loss) const {
  expect_shape(loss, {});
  const Part& first = parts_.at(0);
  for (const Part& part : std::span(parts_).subspan(1)) {
    part.updates.copy_(first.updates);
    part.loss_scale.copy_(first.loss_scale);
    if (part.in_fp16()) part.good_steps.copy_(first.good_steps);
  }
  std::vector<Update> updates;
  for (const Part& part : parts_) updates.emplace_back(part, settings, loss).measure();
  pool_squares(updates);
  for (const Update& update : updates) update.judge();
  pool_verdicts(updates);
  for (const Update& update : updates) update.apply();
  return updates.front().verdict;
}

}  // namespace ftune::ops
