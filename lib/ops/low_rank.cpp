#include "ops/low_rank.hpp"

#include <algorithm>
#include <array>
#include <vector>

#include "kernels/low_rank.hpp"
#include "ops/dispatch.hpp"
#include "ops/rows.hpp"

namespace ftune::ops {
namespace {

using kernels::kHighestRank;
using kernels::kHighestRankForBoth;
using kernels::kPack;
using Adapters = std::span<const LowRank>;

bool has_product(const LowRank& one) { return one.across.factor.defined(); }
bool has_gradient(const LowRank& one) { return one.down.gradient.defined(); }

std::int64_t rank_of(const LowRank& one) {
  return (has_product(one) ? one.across.factor : one.down.gradient).size(1);
}

void expect_shapes(const LowRank& one) {
  const auto& [wide, across, down, dropout] = one;
  const std::int64_t tokens = wide.size(0);
  const std::int64_t rank = rank_of(one);
  if (has_product(one)) {
    expect_shape(across.factor, {wide.size(1), rank});
    expect_shape(across.product, {tokens, std::max(across.product.size(1), rank)});
    if (across.copy.defined())
      expect_shape(across.copy, {tokens, std::min(across.copy.size(1), across.product.size(1))});
  }
  if (has_gradient(one)) {
    expect_shape(down.partner, {tokens, rank});
    expect_shape(down.gradient, {wide.size(1), rank});
  }
  if (dropout.applies()) expect_shape(dropout.row_keys, {tokens});
}

// Separate products need a copy of what dropout leaves, which they make some rows at a time. The
// plan can't know the card, so the room for it is taken on all.
class Staging {
 public:
  Staging(const Tensor& wide, bool needed) : tokens_(wide.size(0)) {
    if (needed) room_ = scratch({std::min(tokens_, kMostRows), wide.size(1)}, wide.options());
  }

  template <typename Visit>
  void for_tiles(Visit visit) const {
    for (std::int64_t first = 0; first < tokens_; first += kMostRows) {
      const Tile tile{first, std::min(kMostRows, tokens_ - first)};
      visit(tile, room_.narrow(0, 0, tile.rows));
    }
  }

 private:
  static constexpr std::int64_t kMostRows = 2048;

  std::int64_t tokens_;
  Tensor room_;
};

// As separate products. At high ranks that is as fast as can be. It also stands in, more slowly,
// where the fused kernels don't apply: on Turing, in fp32, and with format 1's dropout.
void separately(const LowRank& one, const Staging& staging) {
  Trace::note({"low_rank", CodePath::separate_products});
  const LowRankProduct& across = one.across;
  const LowRankGradient& down = one.down;
  const std::int64_t rank = rank_of(one);
  const auto multiply = [&](Tile tile, const Tensor& wide) {
    if (has_product(one)) {
      matmul(tile.of(across.product).narrow(1, 0, rank), wide, across.factor,
             {across.scale * one.dropout.scale()});
    }
    if (!has_gradient(one)) return;
    const Blend adding{.scale = down.scale * one.dropout.scale(), .keep = 1};
    if (down.gradient.stride(1) == 1) {
      matmul(down.gradient, wide.t(), tile.of(down.partner), adding);
    } else {
      matmul(down.gradient.t(), tile.of(down.partner).t(), wide, adding);
    }
  };
  if (one.dropout.applies()) {
    staging.for_tiles([&](Tile tile, const Tensor& kept) {
      drop(kept, tile.of(one.wide), one.dropout.rows(tile));
      multiply(tile, kept);
    });
  } else {
    multiply({0, one.wide.size(0)}, one.wide);
  }
  if (!has_product(one)) return;
  if (across.product.size(1) > rank) across.product.slice(1, rank).zero_();
  if (!across.copy.defined()) return;
  const Tensor copied = across.product.narrow(1, 0, across.copy.size(1));
  if (packable({across.copy, copied})) {
    copy_rows(across.copy, copied);
  } else {
    across.copy.copy_(copied);
  }
}

bool has_kernels(const Tensor& tensor) { return compute_capability(tensor.device()) >= 80; }

// Whether the kernels take this wide matrix, and this mask of it.
bool suits(const Tensor& wide, const Dropout& dropout) {
  return wide.scalar_type() != at::kFloat && packable({wide}) &&
         !(dropout.applies() && dropout.format_1);
}

bool is_in_packs(const Tensor& matrix) { return matrix.stride(1) == 1 && packable({matrix}); }

bool is_fused(Activation activation, const Tensor& gate_up) {
  return (activation == Activation::silu || activation == Activation::gelu_tanh) &&
         packable({gate_up});
}

// The columns that kernels read for those of `narrow`; too many, if they can't read it.
std::int64_t window_of(const Tensor& narrow) {
  if (narrow.stride(0) % kPack != 0) return kHighestRank + 1;
  return narrow.storage_offset() % kPack + narrow.size(1);
}

kernels::Window window(const Tensor& narrow) {
  if (!narrow.defined()) return {};
  const auto first = static_cast<int>(narrow.storage_offset() % kPack);
  kernels::Matrix packs = matrix(narrow);
  packs.data = static_cast<std::uint16_t*>(packs.data) - first;
  packs.columns += first;
  return {packs, first};
}

kernels::Tall tall(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  return {tensor.data_ptr(), tensor.stride(0), tensor.stride(1)};
}

// The kernel's jobs, with their room for partial sums, which they take on any device.
class Jobs {
 public:
  enum class Way : std::uint8_t { by_rows, by_columns, by_columns_with_gate };

  Jobs(Adapters adapters, Way way) : adapters_(adapters), way_(way) {
    for (const LowRank& one : adapters) {
      if (way == Way::by_rows && !has_product(one)) continue;
      const std::int64_t own = way == Way::by_rows ? rank_of(one) : window_of(one.down.partner);
      rank_ = std::max(rank_, kernels::padded_rank(own));
    }
    const bool both = way != Way::by_rows && has_product(adapters.front());
    const auto suited = [](const LowRank& one) { return suits(one.wide, one.dropout); };
    if (rank_ > (both ? kHighestRankForBoth : kHighestRank) ||
        !std::ranges::all_of(adapters, suited))
      return;
    std::int64_t floats = 0;
    for (const LowRank& one : adapters) floats += for_product(one) + for_gradient(one);
    partials_ = scratch({floats}, adapters.front().wide.options().dtype(at::kFloat));
  }

  bool fit() const { return partials_.defined(); }

  // Calls `kernel(jobs, stream)`, if they suit it and the card. Says whether it did.
  template <typename Kernel>
  bool start(Kernel kernel, std::string_view op = "low_rank") const {
    if (!fit() || !has_kernels(partials_)) return false;
    dispatch(op, partials_, kAllInputs, [] {}, [&](auto stream) { kernel(jobs(), stream); });
    return true;
  }

 private:
  std::int64_t for_product(const LowRank& one) const {
    if (!has_product(one)) return 0;
    const std::int64_t tokens = one.wide.size(0);
    if (way_ == Way::by_rows) return kernels::by_rows::product_partials_size(tokens, rank_);
    return kernels::by_columns::product_partials_size(tokens, one.wide.size(1), rank_,
                                                      way_ == Way::by_columns_with_gate);
  }
  std::int64_t for_gradient(const LowRank& one) const {
    if (way_ == Way::by_rows) return 0;
    return kernels::by_columns::gradient_partials_size(one.wide.size(1), rank_,
                                                       has_product(adapters_.front()));
  }

  std::vector<kernels::LowRank> jobs() const {
    std::vector<kernels::LowRank> jobs;
    jobs.reserve(adapters_.size());
    auto* room = partials_.data_ptr<float>();
    for (const LowRank& one : adapters_) {
      const double kept_scale = one.dropout.scale();
      jobs.push_back({.wide = matrix(one.wide),
                      .mask = one.dropout.mask(),
                      .rank = static_cast<int>(rank_of(one)),
                      .factor = tall(one.across.factor),
                      .product_scale = static_cast<float>(one.across.scale * kept_scale),
                      .product = matrix(one.across.product),
                      .copy = matrix(one.across.copy),
                      .partner = window(one.down.partner),
                      .gradient_scale = static_cast<float>(one.down.scale * kept_scale),
                      .gradient = tall(one.down.gradient),
                      .product_partials = room,
                      .gradient_partials = room + for_product(one)});
      room += for_product(one) + for_gradient(one);
    }
    return jobs;
  }

  Adapters adapters_;
  Way way_;
  int rank_ = 0;  // Padded.
  Tensor partials_;
};
using enum Jobs::Way;

// Says whether a kernel took these, which are few enough for one call.
bool start_kernel(Adapters some) {
  const LowRank& first = some.front();
  if (!has_gradient(first)) {
    const auto takes = [&](const LowRank& one) {
      constexpr std::int64_t kHighestAheadOfCublas = 64;
      return is_in_packs(one.across.factor.t()) && one.wide.size(1) == first.wide.size(1) &&
             (one.dropout.applies() || rank_of(one) <= kHighestAheadOfCublas);
    };
    return std::ranges::all_of(some, takes) &&
           Jobs(some, by_rows).start([](const auto& jobs, auto stream) {
             kernels::by_rows::low_rank(jobs, stream);
           });
  }
  // For a gradient alone, cuBLAS makes the same one trip.
  return (has_product(first) || first.dropout.applies()) &&
         Jobs(some, by_columns).start([](const auto& jobs, auto stream) {
           kernels::by_columns::low_rank(jobs, stream);
         });
}

// The first of `terms` that one kernel takes, if any.
std::size_t count_for_kernel(const Tensor& wide, std::span<const DroppedTerm> terms) {
  std::size_t count = 0;
  std::int64_t columns = 0;
  for (const auto& [left, factor, dropout] : terms) {
    columns += round_up(window_of(left), kernels::kRankChunk);
    if (count == kernels::kMostLowRanks || window_of(left) > kHighestRank ||
        columns > std::int64_t{kernels::DroppedTerms::kMostChunks} * kernels::kRankChunk ||
        !suits(wide, dropout) || !is_in_packs(factor.t()) ||
        dropout.probability != terms.front().dropout.probability)
      break;
    ++count;
  }
  return count;
}

// At low ranks one kernel does it all. At higher ones, the gradients take trips of their own.
void backward_with_two(Activation activation, const Tensor& gate_up, const Tensor& gradient,
                       Adapters adapters, LowRank output) {
  const std::int64_t width = gradient.size(1) / 2;
  expect_shape(gate_up, {gradient.size(0), 2 * width});
  output.wide = gate_up.narrow(1, 0, width);
  const Tensor output_gradient = gradient.narrow(1, 0, width);
  const std::array all{adapters[0], adapters[1], output};
  for (const LowRank& one : all) {
    expect_shape(one.wide, output.wide.sizes());
    expect_shapes(one);
  }
  const auto job = [&](const auto& jobs) {
    return kernels::GateLowRankBackward{activation, matrix(gate_up), matrix(output_gradient),
                                        jobs[0],    jobs[1],         jobs[2]};
  };
  const auto apart = [&] {
    gate_backward(activation, gate_up, output_gradient, gradient, output.wide);
  };
  const bool fused = is_fused(activation, gate_up) && packable({output_gradient});

  if (fused) {
    if (const Jobs jobs(all, by_columns_with_gate); jobs.fit()) {
      const Staging staging(output.wide, output.dropout.applies());
      const auto kernel = [&](const auto& ready, auto stream) {
        kernels::by_columns::gate_low_rank_backward(job(ready), stream);
      };
      if (jobs.start(kernel)) return;
      apart();
      for (const LowRank& one : all) separately(one, staging);
      return;
    }
  }

  std::array rest = all;
  const auto takes = [](const LowRank& one) {
    return rank_of(one) > kHighestRankForBoth && is_in_packs(one.across.factor);
  };
  if (fused && std::ranges::all_of(adapters, takes)) {
    rest[2].dropout = {};
    bool started = false;
    const auto kernel = [&](const auto& ready, auto stream) {
      started = kernels::by_rows::gate_low_rank_backward(job(ready), stream);
    };
    Jobs(rest, by_rows).start(kernel, "gate");
    if (started) {
      rest[0].across = rest[1].across = {};
    } else {
      apart();
    }
  } else {
    apart();
  }
  low_rank(Adapters(rest).first(2));
  low_rank({&output, 1});
}

}  // namespace

void low_rank(Adapters adapters) {
  std::ranges::for_each(adapters, expect_shapes);
  while (!adapters.empty()) {
    const Adapters some =
        adapters.first(std::min<std::size_t>(adapters.size(), kernels::kMostLowRanks));
    adapters = adapters.subspan(some.size());
    const Staging staging(some.front().wide, some.front().dropout.applies());
    if (start_kernel(some)) continue;
    for (const LowRank& one : some) separately(one, staging);
  }
}

void add_dropped(const Tensor& wide_gradient, std::span<const DroppedTerm> terms, double scale) {
  for (const auto& [left, factor, dropout] : terms) {
    expect_shape(left, {wide_gradient.size(0), factor.size(1)});
    expect_shape(factor, {wide_gradient.size(1), left.size(1)});
    expect_shape(dropout.row_keys, {wide_gradient.size(0)});
  }
  const Staging staging(wide_gradient, /*needed=*/true);
  while (!terms.empty()) {
    const DroppedTerm& first = terms.front();
    const double kept_scale = scale * first.dropout.scale();
    const std::size_t count =
        has_kernels(wide_gradient) ? count_for_kernel(wide_gradient, terms) : 0;
    if (count == 0) {
      Trace::note({"low_rank", CodePath::separate_products});
      staging.for_tiles([&](Tile tile, const Tensor& whole) {
        matmul(whole, tile.of(first.product_gradient), first.factor.t(), {kept_scale});
        drop(tile.of(wide_gradient), whole, first.dropout.rows(tile), {.keep = 1});
      });
    } else {
      dispatch(
          "low_rank", wide_gradient, kAllInputs, [] {},
          [&](auto stream) {
            kernels::DroppedTerms job{matrix(wide_gradient), static_cast<float>(kept_scale)};
            for (const DroppedTerm& term : terms.first(count)) {
              job.terms.at(job.count++) = {window(term.product_gradient), matrix(term.factor.t()),
                                           term.dropout.mask()};
            }
            kernels::add_dropped(job, stream);
          });
    }
    terms = terms.subspan(std::max<std::size_t>(count, 1));
  }
}

void gate_low_rank(Activation activation, const Tensor& gate_up, const LowRank& output) {
  expect_shape(gate_up, {output.wide.size(0), inputs_for_each(activation) * output.wide.size(1)});
  expect_shapes(output);
  const Adapters adapter(&output, 1);
  if (!is_fused(activation, gate_up)) {
    gate(activation, gate_up, output.wide);
    low_rank(adapter);
    return;
  }
  const Staging staging(output.wide, output.dropout.applies());
  const auto kernel = [&](const auto& jobs, auto stream) {
    kernels::by_rows::gate_low_rank(activation, matrix(gate_up), jobs[0], stream);
  };
  if (is_in_packs(output.across.factor.t()) && Jobs(adapter, by_rows).start(kernel)) return;
  gate(activation, gate_up, output.wide);
  separately(output, staging);
}

void gate_low_rank_backward(Activation activation, const Tensor& gate_up, const Tensor& gradient,
                            Adapters adapters, LowRank output) {
  if (adapters.size() == 2) {
    backward_with_two(activation, gate_up, gradient, adapters, std::move(output));
    return;
  }
  // One adapter of both is two whose products add up.
  const LowRank& whole = adapters.front();
  std::array two{whole, whole};
  for (Tile half{0, gradient.size(1) / 2}; LowRank& one : two) {
    one.wide = half.columns_of(whole.wide);
    one.across.factor = half.of(whole.across.factor);
    one.down.gradient = half.of(whole.down.gradient);
    half.first += half.rows;
  }
  const Tensor product = whole.across.product.narrow(1, 0, rank_of(whole));
  two[1].across.product = scratch_like(product);
  backward_with_two(activation, gate_up, gradient, two, std::move(output));
  product.add_(two[1].across.product);
}

}  // namespace ftune::ops
