// The steps that follow from where a patch lies in its view.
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
    return ops::blend_rows(input, flat(table_.value), blend(trip.views));
  }
  Tensor backward(const Tensor& /*input*/, const Tensor& gradient,
                  const Trip& trip) const override {
    if (table_.gradient.defined())
      ops::blend_rows_backward(gradient, blend(trip.views), flat(table_.gradient));
    return copy_of(gradient);
  }

 private:
  Tensor flat(const Tensor& table) const { return table.view({-1, described_.width}); }
  // Most trips have the shapes of the one before.
  const ops::RowBlend& blend(const std::vector<Grid>& views) const {
    if (last_views_ != views) last_blend_ = blend_for(described_, views, table_.value.device());
    last_views_ = views;
    return last_blend_;
  }

  Positions described_;
  Parameter table_;
  mutable std::vector<Grid> last_views_;
  mutable ops::RowBlend last_blend_;
};

class MergeStep final : public Step {
 public:
  explicit MergeStep(const Merge& merge) : averages_(merge.averages) {}

  Tensor forward(const Tensor& input, const Trip& trip) const override {
    const std::int64_t square = trip.views.front().merge * trip.views.front().merge;
    Tensor output = scratch({input.size(0) / square, input.size(1) * (averages_ ? 1 : square)},
                            input.options());
    for (std::size_t view = 0; view < trip.views.size() && !input.is_meta(); ++view) {
      const Tensor squares = trip.views[view].squares(trip.rows_of(view, input));
      Tensor tokens = like_squares(trip.rows_of(view, output), squares);
      averages_ ? at::mean_out(tokens, squares, at::IntArrayRef{2, 3}, /*keepdim=*/true)
                : tokens.copy_(squares);
    }
    return output;
  }
  Tensor backward(const Tensor& input, const Tensor& gradient, const Trip& trip) const override {
    Tensor result = scratch_like(input);
    for (std::size_t view = 0; view < trip.views.size(); ++view) {
      const Tensor squares = trip.views[view].squares(trip.rows_of(view, result));
      squares.copy_(like_squares(trip.rows_of(view, gradient), squares));
    }
    if (averages_) result.div_(input.size(0) / gradient.size(0));
    return result;
  }

 private:
  Tensor like_squares(const Tensor& tokens, const Tensor& squares) const {
    const std::int64_t side = averages_ ? 1 : squares.size(2);
    return tokens.view({squares.size(0), squares.size(1), side, side, -1});
  }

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
