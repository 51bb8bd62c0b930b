// The stream's gradient shrinks as the stream grows, and a block with large outputs enlarges it
// again on the way in. So where the stream outgrows fp16, no one loss scale fits all blocks.
#pragma once

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "model/blocks/wrappers.hpp"

namespace ftune {

// Gives its inner block the branch's gradient in fp16, multiplied by the power of two that brings
// it towards `Pass::gradient_level`. What that block adds to the stream's gradient and to its
// parameters' comes out without the scale.
class ScaledGradient final : public Wrapper {
 public:
  // Which way the block needs fp16's range. Attention spreads a gradient over thousands of keys.
  // Blocks that write the stream's largest values enlarge theirs by about as much.
  enum class Room : std::uint8_t { below, above };

  ScaledGradient(std::unique_ptr<const Block> inner, Room room,
                 std::vector<Tensor> parameter_gradients)
      : Wrapper(std::move(inner)),
        room_(room),
        parameter_gradients_(std::move(parameter_gradients)) {}

  Saved forward(Stream& stream, const Pass& pass) const override {
    return inner().forward(stream, pass);
  }
  void backward(Saved saved, const Gradients& gradients, const Pass& pass) const override;
  std::int64_t gradient_margin() const override { return 0; }
  bool needs_only_input() const override { return inner().needs_only_input(); }

 private:
  Room room_;
  std::vector<Tensor> parameter_gradients_;
};

}  // namespace ftune
