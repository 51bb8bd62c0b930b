#include "engine/sampler.hpp"

#include <algorithm>

#include "engine/passes.hpp"

namespace ftune {
namespace {

std::int32_t choose(const Tensor& logits, double temperature, double draw) {
  if (temperature == 0) return logits.argmax().item<std::int32_t>();
  const Tensor cumulative = (logits.cpu().to(at::kDouble) / temperature).softmax(0).cumsum(0);
  return (cumulative.slice(0, 0, -1) <= draw).sum().item<std::int32_t>();
}

}  // namespace

bool sample_reply(const Model& model, std::span<const std::int32_t> prompt,
                  const Sampling& sampling, RandomKey key,
                  const std::function<void(std::int32_t)>& emit) {
  std::vector<Cache> caches;
  std::vector<std::int32_t> unseen(prompt.begin(), prompt.end());
  std::int64_t cached = 0;
  for (std::int64_t i = 0; i < sampling.max_new_tokens; ++i) {
    const Tensor logits =
        passes::next_logits(model, continuation(unseen, cached, model.device()), caches);
    const std::int32_t token = choose(logits, sampling.temperature, key.unit(i));
    if (std::ranges::count(sampling.stop_ids, token) > 0) return true;
    emit(token);
    cached += std::ssize(unseen);
    unseen = {token};
  }
  return false;
}

}  // namespace ftune
