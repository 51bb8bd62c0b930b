#include "model/untrained.hpp"

#include <algorithm>

namespace ftune {

std::vector<std::int32_t> untrained_tokens(const Model& model, std::span<const std::int32_t> ids) {
  constexpr double kAsGoodAsZero = 1e-6;
  const std::int64_t vocabulary = model.description.vocabulary;
  const auto is_blank = [&](std::int64_t id) {
    return model.embedding.value[id].cpu().abs().max().item<double>() < kAsGoodAsZero;
  };
  const auto has_twin = [&](std::int64_t id) {
    const auto same_as = [&](std::int64_t other) {
      return other >= 0 && other < vocabulary &&
             model.head.weight[id].cpu().equal(model.head.weight[other].cpu());
    };
    return same_as(id - 1) || same_as(id + 1);
  };

  std::vector<std::int32_t> untrained;
  std::ranges::copy_if(ids, std::back_inserter(untrained), [&](std::int32_t id) {
    return (!model.embedding.tuned && is_blank(id)) ||
           (!model.head.weight_gradient.defined() && has_twin(id));
  });
  return untrained;
}

}  // namespace ftune
