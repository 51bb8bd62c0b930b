// The steps that follow from where a patch lies in its view.
#include <optional>
#include <vector>

#include <ATen/ops/mean.h>

#include "model/vision/steps/kinds.hpp"

namespace ftune::vision {
namespace {

std::vector<std::int64_t> shape_of(const Positions& table) {
  if (table.kind == Positions::Kind::by_axis) return {2, table.side, table.width};
  return {table.side * table.side, table.width};
}

class PositionsStep final : public Step {
 public:
  PositionsStep(const Positions& table, Builder& builder)
      : described_(table),
        table_(add_weight(table.module, table.weight, Parameter::Role::embedding, shape_of(table),
                          builder)) {}

  Tensor forward(const Tensor& input, const Trip& trip) const override {
    return ops::blend_rows(input, flat(table_.value), blend(trip.grid));
  }
  Tensor backward(const Tensor& /*input*/, const Tensor& gradient,
                  const Trip& trip) const override {
    if (table_.gradient.defined())
      ops::blend_rows_backward(gradient, blend(trip.grid), flat(table_.gradient));
    return copy_of(gradient);
  }

 private:
  Tensor flat(const Tensor& table) const { return table.view({-1, described_.width}); }
  // Most views have the shape of the one before.
  const ops::RowBlend& blend(const Grid& grid) const {
    if (last_grid_ != grid) last_blend_ = blend_for(described_, grid, table_.value.device());
    last_grid_ = grid;
    return last_blend_;
  }

  Positions described_;
  Parameter table_;
  mutable std::optional<Grid> last_grid_;
  mutable ops::RowBlend last_blend_;
};

class MergeStep final : public Step {
 public:
  explicit MergeStep(const Merge& merge) : averages_(merge.averages) {}

  Tensor forward(const Tensor& input, const Trip& trip) const override {
    const Tensor squares = trip.grid.squares(input);
    const std::int64_t tokens = squares.size(0) * squares.size(1);
    if (!averages_) return scratch_like(squares).copy_(squares).view({tokens, -1});
    Tensor means = scratch({squares.size(0), squares.size(1), input.size(1)}, input.options());
    if (!input.is_meta()) at::mean_out(means, squares, at::IntArrayRef{2, 3});
    return means.view({tokens, -1});
  }
  Tensor backward(const Tensor& input, const Tensor& gradient, const Trip& trip) const override {
    Tensor result = scratch_like(input);
    const Tensor squares = trip.grid.squares(result);
    const std::int64_t side = averages_ ? 1 : trip.grid.merge;
    squares.copy_(gradient.view({squares.size(0), squares.size(1), side, side, -1}));
    if (averages_) result.div_(trip.grid.merge * trip.grid.merge);
    return result;
  }

 private:
  bool averages_;
};

}  // namespace

StepPointer step_for(const Positions& table, Builder& builder) {
  return std::make_unique<PositionsStep>(table, builder);
}

StepPointer step_for(const Merge& merge, Builder& /*builder*/) {
  return std::make_unique<MergeStep>(merge);
}

}  // namespace ftune::vision
