#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "kernels/adamw.hpp"
#include "ops/adamw_moment.hpp"
#include "tensor/tensor.hpp"

namespace ftune::ops {

using kernels::AdamWSettings;

// The three have one shape. `master` and `gradient` are contiguous and fp32.
struct TrainedTensor {
  std::string name;
  Tensor value;
  Tensor master;
  Tensor gradient;
  bool decays = false;
  bool eight_bit = false;      // Its moments, unless it has fewer than 4,096 elements.
  std::optional<Shard> shard;  // It starts at a multiple of 256 elements, or has no rows.
  std::int64_t site = 0;       // Those of one site are on one device.
};

// fp64 scalars, on the first tensor's device.
struct Verdict {
  Tensor gradient_norm;  // Before clipping, and without the loss scale.
  Tensor applied;        // 1 or 0.
  Tensor lowered_scale;  // 1 if the update was refused only to go on at a lower loss scale, or 0.
};

// Gradient clipping and AdamW over a fixed set of tensors, whose values have one type. The formulas
// are torch's, and for 8-bit moments those of bitsandbytes' CUDA kernel.
class AdamW {
 public:
  // For shards: replaces an fp64 scalar on the device with its sum over all ranks.
  using Pool = std::function<void(const Tensor&)>;

  explicit AdamW(const std::vector<TrainedTensor>& tensors, Pool pool = {});

  // Applies the gradients and zeroes them. If they or `loss` (an fp64 scalar, not scaled) aren't
  // finite, or a result wouldn't be, it only zeroes them. On a GPU this is decided without the
  // host.
  Verdict update(const AdamWSettings& settings, const Tensor& loss) const;

  // An fp32 scalar on the first tensor's device, by which the caller multiplies all gradients. It
  // is 1 unless the values are fp16. Then it halves, down to 1, when the loss is finite but a
  // gradient isn't, and doubles after 200 updates without that.
  const Tensor& loss_scale() const { return parts_.front().loss_scale; }

  // All that must survive a resume, which copies into these contiguous tensors: "updates";
  // "mean/NAME" and "square/NAME"; in 8 bits "mean_scale/NAME" and "square_scale/NAME"; and in
  // fp16 "loss_scale" and "good_steps". A refused update changes none but those last two.
  std::vector<NamedTensor> state() const;

  // What the moments of one tensor take.
  static std::int64_t state_bytes(const TrainedTensor& tensor);

 private:
  struct Entry {
    TrainedTensor tensor;
    Moment mean;
    Moment square;
  };
  // One site's tensors. The first part's counters are the state; the others take them over for each
  // update.
  struct Part {
    std::vector<Entry> entries;
    Tensor updates;
    Tensor loss_scale;
    Tensor good_steps;    // Updates since the scale last changed or gradients overflowed.
    Tensor tensor_table;  // What the kernel reads, as bytes on the device.
    Tensor chunk_table;

    explicit Part(const std::vector<TrainedTensor>& tensors);
    bool in_fp16() const { return good_steps.defined(); }
  };
  struct Update;

  bool pools() const { return pool_ || parts_.size() > 1; }
  void pool_squares(const std::vector<Update>& updates) const;
  void pool_verdicts(const std::vector<Update>& updates) const;

  Pool pool_;
  std::vector<Part> parts_;
};

}  // namespace ftune::ops
