#include "optim/guarded_adamw.hpp"

#include <span>
#include <utility>

namespace ftune::optim {

GuardedAdamW::GuardedAdamW(const std::vector<TrainedTensor>& tensors, AllReduce all_reduce)
    : GuardedAdamW(by_partition(tensors), std::move(all_reduce)) {}

GuardedAdamW::GuardedAdamW(const std::vector<TensorGroup>& groups, AllReduce all_reduce)
    : guard_(groups, std::move(all_reduce)), optimizers_(groups.begin(), groups.end()) {}

Verdict GuardedAdamW::update(const AdamWSettings& settings, double max_gradient_norm,
                             const Tensor& loss) const {
  for (const AdamW& other : std::span(optimizers_).subspan(1))
    other.updates().copy_(optimizers_.front().updates());

  Verdict verdict = guard_.judge(loss, max_gradient_norm);
  std::vector<Verdict> copies;
  copies.reserve(optimizers_.size());
  for (const AdamW& adamw : optimizers_)
    adamw.rehearse(settings, max_gradient_norm, copies.emplace_back(verdict.to(adamw.device())));
  guard_.agree(copies);
  for (std::size_t i = 0; i < copies.size(); ++i) optimizers_[i].apply(settings, copies[i]);
  guard_.rescale(loss, verdict);
  return verdict;
}

std::vector<NamedTensor> GuardedAdamW::state() const {
  std::vector<NamedTensor> state{{"updates", optimizers_.front().updates()}};
  const auto add = [&](const std::vector<NamedTensor>& more) {
    state.insert(state.end(), more.begin(), more.end());
  };
  add(guard_.state());
  for (const AdamW& adamw : optimizers_) add(adamw.state());
  return state;
}

}  // namespace ftune::optim
