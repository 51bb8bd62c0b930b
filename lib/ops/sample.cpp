#include "ops/sample.hpp"

#include <algorithm>
#include <cmath>

#include "kernels/random.hpp"
#include "ops/dispatch.hpp"

namespace ftune::ops {
namespace {

using std::int64_t;

// `shares` are probabilities over the highest one. Those that the filters drop become 0.
void filter(const Tensor& shares, const kernels::Filters& filters) {
  const auto drop_below = [&](const auto& least) { shares.masked_fill_(shares < least, 0); };
  if (filters.top_k > 0 && filters.top_k < shares.numel()) {
    drop_below(std::get<0>(shares.topk(filters.top_k))[-1]);
  }
  if (filters.top_p < 1) {
    const Tensor sorted = std::get<0>(shares.masked_select(shares > 0).sort(0, true));
    const Tensor running = sorted.cumsum(0, at::kDouble);
    drop_below(sorted[(running < running[-1] * filters.top_p).sum().item<int64_t>()]);
  }
  if (filters.min_p > 0) drop_below(std::min(filters.min_p, 1.0F));
}

struct Choice {
  int64_t id = 0;
  float log_probability = NAN;
};

Choice reference(const Tensor& logits, const kernels::Filters& filters, std::uint64_t bits) {
  const auto highest = logits.max().item<float>();
  if (!std::isfinite(highest)) return {};
  const bool greedy = filters.temperature == 0;
  const Tensor log_shares = (logits - highest) / (greedy ? 1 : filters.temperature);
  const Tensor shares = log_shares.exp();
  const float log_whole = std::log(shares.sum().item<float>());
  int64_t id = 0;
  if (greedy) {
    id = logits.argmax().item<int64_t>();
  } else {
    filter(shares, filters);
    const Tensor running = shares.cumsum(0, at::kDouble);
    const std::span sums(running.const_data_ptr<double>(), running.numel());
    const double fraction = static_cast<double>(bits >> 11U) * 0x1p-53;
    id = std::ranges::upper_bound(sums, fraction * sums.back()) - sums.begin();
  }
  return {id, log_shares[id].item<float>() - log_whole};
}

}  // namespace

void sample(const Tensor& products, const OutputLayer& layer, const kernels::Filters& filters,
            const RandomStreams& streams, const Sampled& sampled) {
  for (const Tensor& by_row :
       {streams.keys, streams.counters, sampled.ids, sampled.log_probabilities}) {
    expect_shape(by_row, {products.size(0)});
  }
  const kernels::Sample job{.products = matrix(products),
                            .scale = static_cast<float>(layer.scale),
                            .cap = static_cast<float>(layer.cap),
                            .filters = filters,
                            .keys = streams.keys.const_data_ptr<int64_t>(),
                            .counters = streams.counters.const_data_ptr<int64_t>(),
                            .ids = sampled.ids.data_ptr<int64_t>(),
                            .log_probabilities = sampled.log_probabilities.data_ptr<float>()};
  dispatch(
      "sample", products, kAllInputs,
      [&] {
        for (int64_t row = 0; row < products.size(0); ++row) {
          Tensor logits = products[row].to(at::kFloat) * layer.scale;
          if (layer.cap > 0) logits = (logits / layer.cap).tanh() * layer.cap;
          const Choice choice =
              reference(logits, filters, kernels::random_bits(job.keys[row], job.counters[row]));
          job.ids[row] = choice.id;
          job.log_probabilities[row] = choice.log_probability;
        }
      },
      [&](kernels::Stream stream) { kernels::sample(job, stream); });
}

}  // namespace ftune::ops
