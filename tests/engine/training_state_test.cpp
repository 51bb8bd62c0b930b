// Training state in fewer bytes than fp32, and in host memory.
#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <vector>

#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>
#include <catch2/catch_template_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include "engine/engine.hpp"
#include "kernels/rounding.hpp"
#include "model/families/families.hpp"
#include "model/io/loading.hpp"
#include "optim/optimizer.hpp"
#include "tests/devices.hpp"
#include "tests/scratch.hpp"

namespace ftune {
namespace {

constexpr CompactState kCompact{.moments = true, .gradients = true};
constexpr Chunking kInPieces{.most_tokens = 24, .most_examples = 1, .tile = 12, .loss_chunk = 8};

constexpr const char* kTied = R"({
    "model_type": "llama", "vocab_size": 97, "hidden_size": 64, "intermediate_size": 72,
    "num_hidden_layers": 1, "num_attention_heads": 1, "tie_word_embeddings": true})";
constexpr const char* kExperts = R"({
    "model_type": "qwen3_moe", "vocab_size": 97, "hidden_size": 64, "intermediate_size": 48,
    "num_hidden_layers": 1, "num_attention_heads": 4, "head_dim": 16, "num_experts": 3,
    "num_experts_per_tok": 2, "moe_intermediate_size": 24})";

Model small_model(at::TensorOptions options, const char* family, CompactState compact,
                  const StateOffload& offload = {}) {
  const Scratch scratch;
  Model model(describe_model(Config(scratch.write("config.json", family))),
              {.training = true, .compact = compact}, options, {}, {.state_offload = offload});
  if (!options.device().is_meta()) randomize_base(model, RandomKey(1));
  return model;
}

// Of few different tokens, so that each comes several times.
Batch batch_for(std::uint64_t seed, at::Device device) {
  Example example{.is_target = std::vector<std::uint8_t>(kInPieces.most_tokens, 1)};
  for (std::int64_t i = 0; i < kInPieces.most_tokens; ++i)
    example.ids.push_back(static_cast<std::int32_t>(RandomKey(seed).bits(i) % 7));
  return pack({&example, 1}, device);
}

Tensor ones(const Tensor& chunk, std::int64_t /*first*/) { return chunk.new_ones(chunk.sizes()); }

// How much of `expected` is in `actual`: 1, unless something was lost.
double share_of(const Tensor& actual, const Tensor& expected) {
  const Tensor wide = expected.to(at::kDouble);
  return ((actual.to(at::kDouble) * wide).sum() / wide.square().sum()).item<double>();
}

Parameter new_matrix(at::TensorOptions options, CompactState compact, std::int64_t rows) {
  Builder builder({.training = true, .compact = compact}, options);
  builder.add_matrix({.name = "weight", .tuned = true, .value = builder.empty({rows, 256})});
  builder.parameters().front().value.fill_(1);
  return builder.parameters().front();
}

Tensor state_named(const Optimizer& optimizer, const std::string& name) {
  const std::vector<NamedTensor> state = optimizer.state();
  return std::ranges::find(state, name, &NamedTensor::name)->tensor;
}

}  // namespace

TEMPLATE_TEST_CASE("a split master is the nearest bf16, and exact but for one step at a tie", "",
                   Cpu, Gpu) {
  const at::TensorOptions options = TestType::open(Precision::bf16);
  const double start = GENERATE(1.0, -0.02, 1e-39, 3e38);
  const Tensor bits = at::full({}, start, options.dtype(at::kFloat)).view(at::kInt) +
                      at::arange(1 << 17, options.dtype(at::kInt));
  const Tensor master = bits.view(at::kFloat).view({-1, 256});
  const Parameter weight = new_matrix(options, kCompact, master.size(0));
  weight.assign(master);
  CHECK(weight.value.equal(master.to(at::kBFloat16)));
  CHECK(weight.value.equal(weight.exact().to(at::kBFloat16)));
  CHECK((weight.exact().view(at::kInt).view(-1) - bits).abs().sum().item<std::int64_t>() == 1);
}

TEST_CASE("stochastic rounding keeps the mean, and whether a number is finite") {
  const auto rounded = [](float number, std::uint64_t noise) {
    return kernels::widen(kernels::round_stochastically(number, noise));
  };
  for (const float number : {1.0F, 1.000001F, -0.3F, 1.9999F, 1e-40F}) {
    double sum = 0;
    for (std::uint64_t noise = 0; noise < 1U << 16U; ++noise) sum += rounded(number, noise);
    CHECK(sum / (1 << 16) == double{number});
  }
  CHECK(std::isfinite(rounded(std::numeric_limits<float>::max(), 0xffff)));
  CHECK(std::isinf(rounded(-INFINITY, 0xffff)));
  CHECK(std::isnan(rounded(std::bit_cast<float>(0x7fffffffU), 0xffff)));
  CHECK(std::isnan(rounded(std::bit_cast<float>(0x7f800001U), 0)));
}

// With rounding to nearest, the sums of one repeated batch would stop growing on the way.
TEMPLATE_TEST_CASE("bf16 gradients lose nothing over 256 micro-batches", "", Cpu, Gpu) {
  const at::TensorOptions options = TestType::open(Precision::bf16);
  const auto [family, different] =
      GENERATE(table<const char*, std::uint64_t>({{kTied, 1}, {kExperts, 256}}));
  const Model compact = small_model(options, family, kCompact);
  const Model exact = small_model(options, family, {});
  for (std::uint64_t i = 0; i < 256; ++i) {
    const Batch batch = batch_for(i % different, options.device());
    for (const Model* model : {&compact, &exact})
      passes::accumulate(*model, batch, {.plan = {kInPieces}, .gradients = ones});
  }
  for (std::size_t i = 0; i < exact.parameters.size(); ++i) {
    const Parameter& parameter = compact.parameters[i];
    INFO(parameter.name);
    const bool is_large = parameter.value.dim() == 2 && !parameter.name.ends_with("gate.weight");
    CHECK((parameter.gradient.scalar_type() == at::kBFloat16) == is_large);
    CHECK(std::abs(share_of(parameter.gradient, exact.parameters[i].gradient) - 1) < 0.01);
    // Each of about 1,000 roundings adds noise of 0.2%.
    CHECK(relative_error(parameter.gradient, exact.parameters[i].gradient) < 0.06);
  }
}

// At a decay of 0.999, each step changes the second moment by less than half a step of bf16.
TEMPLATE_TEST_CASE("bf16 moments follow those in fp32", "", Cpu, Gpu) {
  const at::TensorOptions options = TestType::open(Precision::bf16);
  const auto train = [&](CompactState compact) {
    const Parameter weight = new_matrix(options, compact, 8);
    const Optimizer optimizer({&weight, 1}, {.max_grad_norm = std::nullopt});
    for (int step = 0; step < 800; ++step) {
      weight.gradient.fill_(step < 100 ? 1 : 0x1p-5);
      optimizer.update(1e-5, weight.value.new_ones({}, at::kDouble));
    }
    return std::pair(state_named(optimizer, "square/weight"), 1 - weight.exact());
  };
  const auto [square, moved] = train(kCompact);
  const auto [exact_square, exact_moved] = train({});
  CHECK(square.scalar_type() == at::kBFloat16);
  CHECK(std::abs(share_of(square, exact_square) - 1) < 0.005);
  CHECK(std::abs(share_of(moved, exact_moved) - 1) < 0.005);
  CHECK(relative_error(moved, exact_moved) < 0.02);
}

TEMPLATE_TEST_CASE("a shard's moments are rounded as they are in the whole", "", Cpu, Gpu) {
  const at::TensorOptions options = TestType::open(Precision::bf16);
  const auto mean_of = [&](std::int64_t rows, std::optional<Shard> shard) {
    Parameter weight = new_matrix(options, {.moments = true}, rows);
    weight.shard = shard;
    const Optimizer optimizer({&weight, 1}, {.max_grad_norm = std::nullopt});
    weight.gradient.fill_(0.3);
    optimizer.update(1e-3, weight.value.new_ones({}, at::kDouble));
    return state_named(optimizer, "mean/weight");
  };
  const Tensor whole = mean_of(5, std::nullopt);
  CHECK(mean_of(2, Shard{3, 5}).equal(whole.narrow(0, 3, 2)));
  CHECK_FALSE(whole[0].equal(whole[3]));
}

TEMPLATE_TEST_CASE("state in host memory changes no bit, and a refused step leaves it alone", "",
                   Cpu, Gpu) {
  const at::TensorOptions options = TestType::open(GENERATE(Precision::bf16, Precision::fp16));
  const OptimizerRecipe recipe{.name = GENERATE(OptimizerName::adamw, OptimizerName::adamw_8bit)};
  const char* family = GENERATE(kTied, kExperts);
  const auto train = [&](const StateOffload& offload, bool with_fault) {
    const Model model = small_model(options, family, kCompact, offload);
    const Engine engine(model, small_model(options.device(at::kMeta), family, kCompact),
                        {kInPieces});
    const Optimizer optimizer(model.parameters, recipe);
    const auto applies = [&](std::uint64_t step, double loss) {
      for (const std::uint64_t part : {2 * step, 2 * step + 1})
        engine.accumulate(batch_for(part, options.device()), ones);
      return optimizer.update(1e-3, at::full({}, loss, options.dtype(at::kDouble)))
          .applied.template item<bool>();
    };
    for (std::uint64_t step = 0; step < 3; ++step) {
      if (with_fault) CHECK_FALSE(applies(9, NAN));
      CHECK(applies(step, 1));
    }
    std::vector<Tensor> found;
    found.reserve(model.parameters.size());
    for (const Parameter& parameter : model.parameters) found.push_back(parameter.exact().cpu());
    for (const NamedTensor& part : optimizer.state()) found.push_back(part.tensor.cpu());
    return found;
  };
  const std::vector<bool> all(3, true);
  const std::vector<Tensor> on_device = train({}, false);
  CHECK(std::ranges::equal(train({all, all}, true), on_device, &Tensor::equal));
  CHECK(std::ranges::equal(train({{true}, {false, true}}, false), on_device, &Tensor::equal));
}

}  // namespace ftune
