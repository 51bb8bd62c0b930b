#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "parallel/exchange.hpp"
#include "tensor/tensor.hpp"
#include "tensor/transfer.hpp"

namespace ftune {

// Brings layers' frozen weights from the host's memory, each while the layers before it compute.
//
// Streamed layers take turns in two buffers on the device, and their blocks are built on views of
// those. So they compute on the same shapes, strides and values as if the weights had stayed. A
// layer's image on the host is laid out as its buffer is, and travels in one copy.
class WeightStreamer final : public Exchange {
 public:
  explicit WeightStreamer(at::Device device);

  // While the model is built, one unit after another: an uninitialised view of the unit's buffer.
  Tensor new_view(std::int64_t unit, at::IntArrayRef shape, at::ScalarType type);
  bool is_view(const Tensor& tensor) const;
  // For a part of a view that is trained, as an adapter in a matrix's border is: a tensor that
  // stays on the device, and is copied into that part whenever the unit is fetched.
  Tensor resident(std::int64_t unit, const Tensor& view);
  // Where a view's values are for good. The first call ends the unit's building: it makes the
  // image, from what the buffer holds by then.
  Tensor on_host(std::int64_t unit, const Tensor& view);
  // It passes every call on to this one, which comes last.
  void wrap(std::unique_ptr<Exchange> inner) { inner_ = std::move(inner); }

  void begin(PassKind pass) override;
  void fetch(std::int64_t unit) override;
  void reduce(std::int64_t unit) override;
  void expect_last() override { inner_->expect_last(); }
  void settle() override { inner_->settle(); }
  Traffic traffic() const override { return inner_->traffic(); }

 private:
  struct Resident {
    Tensor view;
    Tensor value;
  };
  struct Layer {
    std::size_t buffer = 0;
    std::int64_t bytes = 0;
    Tensor image;
    std::vector<Resident> residents;
  };
  struct Buffer {
    Tensor memory;
    const Layer* layer = nullptr;  // That it holds, once `arrival` is over.
    std::optional<Transfer> arrival;
  };

  void start_copy(const Layer& layer);

  std::array<Buffer, 2> buffers_;
  std::map<std::int64_t, Layer> layers_;  // By unit.
  std::unique_ptr<Exchange> inner_;
  bool goes_backward_ = false;
};

}  // namespace ftune
