#include "ops/adamw.hpp"

#include <algorithm>
#include <cmath>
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

AdamW::AdamW(const std::vector<TrainedTensor>& tensors, Pool pool)
    : pool_(std::move(pool)),
      updates_(tensors.at(0).master.new_zeros({}, at::kLong)),
      loss_scale_(updates_.new_ones({}, at::kFloat)) {
  if (tensors.front().value.scalar_type() == at::kHalf) {
    loss_scale_.fill_(kernels::kFirstLossScale);
    good_steps_ = updates_.new_zeros({});
  }
  using enum Moment::Storage;
  std::vector<kernels::TrainedTensor> rows;
  std::vector<kernels::Chunk> chunks;
  for (const TrainedTensor& tensor : tensors) {
    expect_shape(tensor.master, tensor.value.sizes());
    expect_shape(tensor.gradient, tensor.value.sizes());
    const bool eight_bit = gets_eight_bits(tensor);
    entries_.push_back({tensor, Moment(tensor.master, eight_bit ? signed_bytes : fp32),
                        Moment(tensor.master, eight_bit ? unsigned_bytes : fp32)});
    for (std::int64_t first = 0; first < tensor.value.numel(); first += kernels::kChunk) {
      chunks.push_back({std::ssize(rows), first});
    }
    rows.push_back({tensor.master.data_ptr<float>(), tensor.gradient.data_ptr<float>(),
                    entries_.back().mean.pointers(), entries_.back().square.pointers(),
                    matrix(tensor.value), tensor.decays});
  }
  if (chunks.empty()) chunks.push_back({0, 0});  // A rank with no rows still takes part.
  tensor_table_ = upload_table(rows, updates_.device());
  chunk_table_ = upload_table(chunks, updates_.device());
}

std::vector<NamedTensor> AdamW::state() const {
  std::vector<NamedTensor> state{{"updates", updates_}};
  if (in_fp16()) {
    state.push_back({"loss_scale", loss_scale_});
    state.push_back({"good_steps", good_steps_});
  }
  for (const auto& [tensor, mean, square] : entries_) {
    state.push_back({"mean/" + tensor.name, mean.values(), tensor.shard});
    state.push_back({"square/" + tensor.name, square.values(), tensor.shard});
    if (mean.eight_bit()) {
      state.push_back({"mean_scale/" + tensor.name, mean.scales(), shard_of_scales(tensor)});
      state.push_back({"square_scale/" + tensor.name, square.scales(), shard_of_scales(tensor)});
    }
  }
  return state;
}

std::int64_t AdamW::state_bytes(const TrainedTensor& tensor) {
  return 2 * Moment::bytes(tensor.value.numel(), gets_eight_bits(tensor));
}

// Leaves the total of all ranks in the first, and zero in the rest.
void AdamW::pool_squares(const Tensor& sums) const {
  if (!pool_) return;
  const Tensor total = sums.sum();
  pool_(total);
  sums.zero_()[0].copy_(total);
}

// One rank's refusal is that of all.
void AdamW::pool_verdicts(const Tensor& applied) const {
  if (!pool_) return;
  pool_(applied.sub_(1));
  applied.eq_(0);
}

// No weight moves by more than rate · max_norm / ε. Below 2^100 that is less than half the gap
// between the largest floats, so a finite weight stays finite. But fp16 ends at 65,504.
bool AdamW::needs_rehearsal(const AdamWSettings& settings) const {
  return in_fp16() || settings.max_gradient_norm >= 0x1p60 ||
         settings.rate * settings.max_gradient_norm / settings.epsilon >= 0x1p100 ||
         settings.rate * settings.weight_decay > 2;
}

struct AdamW::Updated {
  Tensor master;
  Tensor mean;
  Tensor square;
};

AdamW::Updated AdamW::updated(const Entry& entry, const AdamWSettings& settings,
                              double gradient_factor, double step) {
  const TrainedTensor& tensor = entry.tensor;
  const Tensor gradient = tensor.gradient * gradient_factor;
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

void AdamW::reference(const AdamWSettings& settings, const Tensor& loss,
                      const Verdict& verdict) const {
  const Tensor squares = loss.new_zeros({1});
  for (const Entry& entry : entries_)
    squares.add_(entry.tensor.gradient.to(at::kDouble).square().sum());
  pool_squares(squares);
  float& scale = *loss_scale_.data_ptr<float>();
  const double norm = std::sqrt(squares.item<double>()) / scale;
  const double factor = std::min(1.0, settings.max_gradient_norm / (norm + 1e-6)) / scale;
  const double step = updates_.item<double>() + 1;
  const auto stays_finite = [&](const Entry& entry) {
    const Updated next = updated(entry, settings, factor, step);
    return (next.master.to(entry.tensor.value.dtype()).isfinite() & next.square.isfinite())
        .all()
        .item<bool>();
  };
  const bool finite_loss = std::isfinite(loss.item<double>());
  const bool sound = finite_loss && std::isfinite(norm) &&
                     (!needs_rehearsal(settings) || std::ranges::all_of(entries_, stays_finite));
  pool_verdicts(verdict.applied.fill_(sound ? 1 : 0));
  const bool applied = verdict.applied.item<bool>();

  for (const Entry& entry : entries_) {
    if (applied) {
      const Updated next = updated(entry, settings, factor, step);
      entry.mean.write(next.mean);
      entry.square.write(next.square);
      entry.tensor.value.copy_(entry.tensor.master.copy_(next.master));
    }
    entry.tensor.gradient.zero_();
  }
  const bool lowered =
      in_fp16() && kernels::adapt_loss_scale(scale, *good_steps_.data_ptr<std::int64_t>(), applied,
                                             finite_loss && !std::isfinite(norm));
  updates_.add_(applied ? 1 : 0);
  verdict.gradient_norm.fill_(norm);
  verdict.lowered_scale.fill_(lowered ? 1 : 0);
}

Verdict AdamW::update(const AdamWSettings& settings, const Tensor& loss) const {
  expect_shape(loss, {});
  Verdict verdict{loss.new_empty({}), loss.new_empty({}), loss.new_empty({})};
  dispatch(
      "adamw", loss, true, [&] { reference(settings, loss, verdict); },
      [&](kernels::Stream stream) {
        const auto chunks =
            static_cast<std::int64_t>(chunk_table_.nbytes() / sizeof(kernels::Chunk));
        const Tensor partials = loss.new_empty({chunks});
        const kernels::AdamW job{
            .settings = settings,
            .value_type = matrix(entries_.front().tensor.value).type,
            .tensors = static_cast<const kernels::TrainedTensor*>(tensor_table_.const_data_ptr()),
            .chunks = static_cast<const kernels::Chunk*>(chunk_table_.const_data_ptr()),
            .chunk_count = chunks,
            .partials = partials.data_ptr<double>(),
            .loss = loss.const_data_ptr<double>(),
            .rehearse = needs_rehearsal(settings),
            .updates = updates_.data_ptr<std::int64_t>(),
            .loss_scale = loss_scale_.data_ptr<float>(),
            .good_steps = in_fp16() ? good_steps_.data_ptr<std::int64_t>() : nullptr,
            .gradient_norm = verdict.gradient_norm.data_ptr<double>(),
            .applied = verdict.applied.data_ptr<double>(),
            .lowered_scale = verdict.lowered_scale.data_ptr<double>()};
        kernels::adamw_measure(job, stream);
        pool_squares(partials);
        kernels::adamw_judge(job, stream);
        pool_verdicts(verdict.applied);
        kernels::adamw_apply(job, stream);
      });
  return verdict;
}

}  // namespace ftune::ops
