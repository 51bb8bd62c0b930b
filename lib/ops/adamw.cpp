#include "ops/adamw.hpp"

#include <algorithm>
#include <cmath>
#include <span>

#include "ops/dispatch.hpp"

namespace ftune::ops {
namespace {

// No weight moves by more than rate · max_norm / ε. Below 2^100 that is less than half the gap
// between the largest floats, so a finite weight stays finite and no rehearsal is needed.
bool could_overflow(const AdamWSettings& settings) {
  return !(settings.rate * settings.max_gradient_norm / settings.epsilon < 0x1p100 &&
           settings.max_gradient_norm < 0x1p60 && settings.rate * settings.weight_decay <= 2);
}

struct Updated {
  Tensor master;
  Tensor mean;
  Tensor square;
};

Updated updated(const TrainedTensor& tensor, const AdamWSettings& settings, double clip,
                double step) {
  const Tensor gradient = tensor.gradient * clip;
  const Tensor mean = tensor.mean.lerp(gradient, 1 - settings.beta1);
  const Tensor square =
      (tensor.square * settings.beta2).addcmul_(gradient, gradient, 1 - settings.beta2);
  const Tensor root =
      (square.sqrt() / std::sqrt(1 - std::pow(settings.beta2, step))).add_(settings.epsilon);
  const double keep = tensor.decays ? 1 - settings.rate * settings.weight_decay : 1;
  const double step_size = settings.rate / (1 - std::pow(settings.beta1, step));
  return {(tensor.master * keep).sub_((mean / root).mul_(step_size)), mean, square};
}

template <typename Entry>
Tensor upload_table(const std::vector<Entry>& entries, at::Device device) {
  return upload(std::as_bytes(std::span(entries)), at::kByte, device);
}

}  // namespace

AdamW::AdamW(std::vector<TrainedTensor> tensors)
    : tensors_(std::move(tensors)), updates_(tensors_.at(0).master.new_zeros({}, at::kLong)) {
  std::vector<kernels::TrainedTensor> entries;
  std::vector<kernels::Chunk> chunks;
  for (const TrainedTensor& tensor : tensors_) {
    for (const Tensor& part : {tensor.master, tensor.gradient, tensor.mean, tensor.square}) {
      expect_shape(part, tensor.value.sizes());
    }
    for (std::int64_t first = 0; first < tensor.value.numel(); first += kernels::kChunk) {
      chunks.push_back({std::ssize(entries), first});
    }
    entries.push_back({tensor.master.data_ptr<float>(), tensor.gradient.data_ptr<float>(),
                       tensor.mean.data_ptr<float>(), tensor.square.data_ptr<float>(),
                       matrix(tensor.value), tensor.decays});
  }
  tensor_table_ = upload_table(entries, updates_.device());
  chunk_table_ = upload_table(chunks, updates_.device());
}

void AdamW::reference(const AdamWSettings& settings, const Tensor& loss,
                      const Verdict& verdict) const {
  double squares = 0;
  for (const TrainedTensor& tensor : tensors_) {
    squares += tensor.gradient.to(at::kDouble).square().sum().item<double>();
  }
  const double clip = std::min(1.0, settings.max_gradient_norm / (std::sqrt(squares) + 1e-6));
  const double step = updates_.item<double>() + 1;
  const auto stays_finite = [&](const TrainedTensor& tensor) {
    const Updated next = updated(tensor, settings, clip, step);
    return (next.master.to(tensor.value.dtype()).isfinite() & next.square.isfinite())
        .all()
        .item<bool>();
  };
  const bool applied = std::isfinite(squares) && std::isfinite(loss.item<double>()) &&
                       (!could_overflow(settings) || std::ranges::all_of(tensors_, stays_finite));

  for (const TrainedTensor& tensor : tensors_) {
    if (applied) {
      const Updated next = updated(tensor, settings, clip, step);
      tensor.mean.copy_(next.mean);
      tensor.square.copy_(next.square);
      tensor.value.copy_(tensor.master.copy_(next.master));
    }
    tensor.gradient.zero_();
  }
  updates_.add_(applied ? 1 : 0);
  verdict.gradient_norm.fill_(std::sqrt(squares));
  verdict.applied.fill_(applied ? 1 : 0);
}

Verdict AdamW::update(const AdamWSettings& settings, const Tensor& loss) const {
  expect_shape(loss, {});
  Verdict verdict{loss.new_empty({}), loss.new_empty({})};
  dispatch(
      "adamw", loss, true, [&] { reference(settings, loss, verdict); },
      [&](kernels::Stream stream) {
        const auto chunks =
            static_cast<std::int64_t>(chunk_table_.nbytes() / sizeof(kernels::Chunk));
        const Tensor partials = loss.new_empty({chunks});
        kernels::adamw(
            {.settings = settings,
             .value_type = matrix(tensors_.front().value).type,
             .tensors = static_cast<const kernels::TrainedTensor*>(tensor_table_.const_data_ptr()),
             .chunks = static_cast<const kernels::Chunk*>(chunk_table_.const_data_ptr()),
             .chunk_count = chunks,
             .partials = partials.data_ptr<double>(),
             .loss = loss.const_data_ptr<double>(),
             .rehearse = could_overflow(settings),
             .updates = updates_.data_ptr<std::int64_t>(),
             .gradient_norm = verdict.gradient_norm.data_ptr<double>(),
             .applied = verdict.applied.data_ptr<double>()},
            stream);
      });
  return verdict;
}

}  // namespace ftune::ops
