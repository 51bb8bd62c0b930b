#include "engine/engine.hpp"

#include <algorithm>
#include <cmath>
#include <vector>

#include <ATen/ops/ones.h>
#include <catch2/catch_template_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include "engine/faults.hpp"
#include "model/families/families.hpp"
#include "model/io/loading.hpp"
#include "ops/noise.hpp"
#include "optim/optimizer.hpp"
#include "optim/spikes.hpp"
#include "tests/devices.hpp"
#include "tests/scratch.hpp"

namespace ftune {
namespace {

constexpr Chunking kWhole{.most_tokens = 64, .most_examples = 8, .tile = 64, .loss_chunk = 8};

constexpr const char* kQwen3 = R"({
    "model_type": "qwen3", "vocab_size": 97, "hidden_size": 32, "intermediate_size": 48,
    "num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16,
    "use_sliding_window": true, "sliding_window": 5, "max_window_layers": 1})";
constexpr const char* kGemma3 = R"({
    "model_type": "gemma3_text", "vocab_size": 97, "hidden_size": 32, "intermediate_size": 48,
    "num_hidden_layers": 3, "num_attention_heads": 4, "head_dim": 16, "sliding_window": 5})";
constexpr const char* kExperts = R"({
    "model_type": "qwen3_moe", "vocab_size": 97, "hidden_size": 32, "intermediate_size": 48,
    "num_hidden_layers": 3, "num_attention_heads": 4, "head_dim": 16, "num_experts": 20,
    "num_experts_per_tok": 3, "moe_intermediate_size": 24})";
constexpr const char* kMamba = R"({
    "model_type": "nemotron_h", "vocab_size": 97, "hidden_size": 32, "intermediate_size": 48,
    "hybrid_override_pattern": "M-M", "mamba_num_heads": 8, "mamba_head_dim": 4,
    "ssm_state_size": 4})";
constexpr const char* kHybrid = R"({
    "model_type": "nemotron_h", "vocab_size": 97, "hidden_size": 32, "num_attention_heads": 8,
    "head_dim": 8, "hybrid_override_pattern": "*EM", "mamba_num_heads": 8, "mamba_head_dim": 4,
    "ssm_state_size": 4, "moe_intermediate_size": 16, "moe_shared_expert_intermediate_size": 16,
    "moe_latent_size": 24})";
constexpr const char* kGemma4 = R"({
    "model_type": "gemma4_text", "vocab_size": 97, "hidden_size": 32, "intermediate_size": 48,
    "num_hidden_layers": 3, "num_attention_heads": 4, "head_dim": 16, "global_head_dim": 32,
    "layer_types": ["sliding_attention", "full_attention", "full_attention"], "sliding_window": 5,
    "num_kv_shared_layers": 1, "vocab_size_per_layer_input": 97, "hidden_size_per_layer_input": 8})";
constexpr const char* kGemma4Experts = R"({
    "model_type": "gemma4_text", "vocab_size": 97, "hidden_size": 32, "intermediate_size": 48,
    "num_hidden_layers": 3, "num_attention_heads": 4, "head_dim": 16, "global_head_dim": 512,
    "attention_k_eq_v": true, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0,
    "enable_moe_block": true, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 24})";
constexpr const char* kGptOss = R"({
    "model_type": "gpt_oss", "vocab_size": 97, "hidden_size": 32, "intermediate_size": 32,
    "num_hidden_layers": 3, "num_attention_heads": 8, "num_local_experts": 20, "sliding_window": 5})";
constexpr const char* kDeltaNet = R"({
    "model_type": "qwen3_5_text", "vocab_size": 97, "hidden_size": 32, "intermediate_size": 48,
    "num_hidden_layers": 3, "num_attention_heads": 4, "head_dim": 64, "full_attention_interval": 2,
    "linear_num_key_heads": 2, "linear_num_value_heads": 4})";
constexpr const char* kStreams = R"({
    "model_type": "qwen4_text", "vocab_size": 97, "hidden_size": 32, "intermediate_size": 48,
    "num_hidden_layers": 3, "num_attention_heads": 4, "head_dim": 64, "full_attention_interval": 2,
    "linear_num_key_heads": 2, "linear_num_value_heads": 4, "hc_lowrank": 16})";
constexpr const char* kConvolution = R"({
    "model_type": "lfm2", "vocab_size": 97, "hidden_size": 128, "intermediate_size": 48,
    "num_hidden_layers": 3, "num_attention_heads": 8, "full_attn_idxs": [1]})";
// Wide enough that every op has its kernel.
constexpr const char* kWideHybrid = R"({
    "model_type": "nemotron_h", "vocab_size": 97, "hidden_size": 128, "intermediate_size": 128,
    "num_attention_heads": 8, "head_dim": 64, "hybrid_override_pattern": "*EM-", "n_groups": 2,
    "mamba_num_heads": 16, "mamba_head_dim": 16, "ssm_state_size": 16,
    "moe_intermediate_size": 64, "moe_shared_expert_intermediate_size": 64})";

Model small_model(at::TensorOptions options, const std::optional<LoraRecipe>& lora = {},
                  Quantization held = Quantization::none, const char* family = kQwen3,
                  const std::vector<Partition>& partitions = {}, const Placement& placement = {}) {
  const Scratch scratch;
  const Config config(scratch.write("config.json", family));
  const Quantizer quantizer =
      options.device().is_meta()
          ? [](const std::string&, std::int64_t rows,
               std::int64_t columns) { return ops::empty_nf4(rows, columns, at::kMeta); }
          : random_quantizer(RandomKey(1),
                             options.dtype(at::kFloat));  // The same codes in all types.
  Model model(describe_model(config), {lora, /*training=*/true, held == Quantization::fp8}, options,
              held == Quantization::nf4 ? quantizer : Quantizer(),
              {.partitions = partitions, .placement = placement});
  if (options.device().is_meta()) return model;
  randomize_base(model, RandomKey(1));
  for (const Parameter& parameter : model.parameters) {
    if (!parameter.is_lora()) continue;
    ops::fill_uniform(parameter.master, RandomKey(2).with(parameter.name), 0.05);
    parameter.value.copy_(parameter.master);
  }
  return model;
}

Example example(std::int64_t length, std::uint64_t seed) {
  Example made{.is_target = std::vector<std::uint8_t>(length, 1)};
  made.is_target[0] = 0;
  for (std::int64_t i = 0; i < length; ++i) {
    made.ids.push_back(static_cast<std::int32_t>(RandomKey(seed).bits(i) % 97));
  }
  return made;
}

Tensor ones(const Tensor& chunk, std::int64_t /*first*/) { return chunk.new_ones(chunk.sizes()); }

double accumulate_sum(const Model& model, const Batch& batch, const Chunking& chunking = kWhole) {
  const passes::Training training{.plan = {chunking}, .gradients = ones};
  return passes::accumulate(model, batch, training)
      .log_probabilities.sum(at::kDouble)
      .item<double>();
}

}  // namespace

TEMPLATE_TEST_CASE("packed examples don't see each other, and their positions restart", "", Cpu,
                   Gpu) {
  const char* family = GENERATE(kQwen3, kGemma3, kMamba, kExperts, kHybrid, kGemma4, kGemma4Experts,
                                kGptOss, kDeltaNet, kStreams, kConvolution);
  const Quantization held = GENERATE(Quantization::none, Quantization::fp8);
  const auto lora = held == Quantization::fp8 ? std::optional(LoraRecipe()) : std::nullopt;
  const Model model = small_model(TestType::open(Precision::automatic), lora, held, family);
  const Example second = example(9, 2);
  const auto logits_after = [&](const Example& first) {
    return passes::logits(model, pack(std::vector{first, second}, model.device()), kWhole)
        .slice(0, -8);
  };
  const Tensor one = logits_after(example(7, 1));
  const Tensor other = logits_after(example(7, 3));
  // The CPU's BLAS rounds by how many rows it is given, and an expert's count depends on all
  // tokens.
  const bool exact = model.device().is_cuda() || model.description.expert_projections().empty();
  CHECK((exact ? one.equal(other) : relative_error(one, other) < 1e-6));

  const Batch batch = pack(std::vector{example(3, 1), example(2, 2)}, at::kCPU);
  CHECK(batch.positions.equal(upload(std::vector<std::int64_t>{0, 1, 2, 0, 1}, at::kCPU)));
  CHECK(batch.target_rows.equal(upload(std::vector<std::int64_t>{0, 1, 3}, at::kCPU)));
}

TEMPLATE_TEST_CASE("with dropout, gradients are the slopes of the loss, however the step is cut",
                   "", Cpu, Gpu) {
  const LoraRecipe lora{
      .rank = 3, .dropout = 0.3, .targets = {"q_proj", "v_proj", "o_proj", "up_proj"}};
  const at::TensorOptions options = TestType::open(Precision::fp32);
  const Model model = small_model(options, lora);
  const Model in_two = small_model(options, lora);
  const std::vector examples{example(7, 1), example(11, 2)};
  const Batch batch = pack(examples, model.device(), RandomKey(5));

  const double with_dropout = accumulate_sum(model, batch);
  CHECK(with_dropout != passes::score(model, batch, kWhole).sum(at::kDouble).item<double>());
  for (const std::int64_t i : {0, 1})
    accumulate_sum(in_two, pack({&examples[i], 1}, model.device(), RandomKey(5), {&i, 1}),
                   {.tile = 3, .loss_chunk = 2});

  for (std::size_t i = 0; i < model.parameters.size(); ++i) {
    const Parameter& parameter = model.parameters[i];
    if (!parameter.is_lora()) continue;
    INFO(parameter.name);
    CHECK(relative_error(in_two.parameters[i].gradient, parameter.gradient) < 1e-5);
  }

  // Central differences along the gradient. Two of them cancel the curvature of the heads' norms.
  const Model nudged = small_model(options, lora);
  for (std::size_t i = 0; i < model.parameters.size(); ++i) {
    const Parameter& parameter = model.parameters[i];
    if (!parameter.is_lora()) continue;
    const auto slope = parameter.gradient.norm().item<double>();
    const auto loss_at = [&](double distance) {
      nudged.parameters[i].assign(parameter.master + parameter.gradient * (distance / slope));
      return accumulate_sum(nudged, batch);
    };
    INFO(parameter.name);
    const auto over = [&](double step) { return (loss_at(step) - loss_at(-step)) / (2 * step); };
    CHECK(std::abs((4 * over(0.01) - over(0.02)) / 3 / slope - 1) < 0.02);
    loss_at(0);
  }
}

TEMPLATE_TEST_CASE("a row that is no target counts as one whose loss has no weight", "", Cpu, Gpu) {
  const char* family = GENERATE(kQwen3, kGemma3, kWideHybrid, kExperts, kDeltaNet);
  const ActivationPolicy policy = GENERATE(ActivationPolicy(), ActivationPolicy{4, 2, 4});
  const LoraRecipe lora{.dropout = family == kExperts || family == kWideHybrid ? 0 : 0.3};
  const at::TensorOptions options = TestType::open(Precision::fp32);
  const Model skipping = small_model(options, lora, Quantization::none, family);
  const Model weighing = small_model(options, lora, Quantization::none, family);
  CHECK(skipping.ends_on_targets == (family != kExperts));

  const Example whole = example(40, 1);
  Example some = whole;
  std::fill_n(some.is_target.begin(), 17, 0);
  std::fill_n(some.is_target.begin() + 25, 6, 0);
  const Tensor weights = upload(some.is_target, options.device()).slice(0, 1).to(at::kFloat);
  const auto weighted = [&](const Tensor& chunk, std::int64_t first) {
    return weights.narrow(0, first, chunk.size(0));
  };
  const Tensor all = passes::accumulate(weighing, pack({&whole, 1}, options.device(), RandomKey(5)),
                                        {.plan = {kWhole}, .gradients = weighted})
                         .log_probabilities;

  const Model meta_model = small_model(options.device(at::kMeta), lora, Quantization::none, family);
  const Engine engine(skipping, meta_model, {kWhole, policy});
  const Tensor few = engine.accumulate(pack({&some, 1}, options.device(), RandomKey(5)), ones);
  CHECK(relative_error(few, all.masked_select(weights.gt(0))) < 1e-6);
  for (std::size_t i = 0; i < skipping.parameters.size(); ++i) {
    const Parameter& parameter = skipping.parameters[i];
    INFO(parameter.name);
    if (parameter.tuned)
      CHECK(relative_error(parameter.gradient, weighing.parameters[i].gradient) < 1e-4);
  }
}

TEMPLATE_TEST_CASE("no bit of a gradient depends on whether the embedding is trained", "", Cpu,
                   Gpu) {
  const char* family = GENERATE(kQwen3, kGemma3, kDeltaNet, kGemma4Experts);
  LoraRecipe lora{.targets = {"mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"}};
  if (GENERATE(false, true))
    lora.also_train = {family == kQwen3 || family == kDeltaNet ? "post_attention_layernorm"
                                                               : "pre_feedforward_layernorm"};
  const at::TensorOptions options = TestType::open(Precision::automatic);
  const Model stopping = small_model(options, lora, Quantization::none, family);
  lora.also_train.emplace_back("embed_tokens");
  const Model going_on = small_model(options, lora, Quantization::none, family);
  CHECK(stopping.frozen_blocks == 1);
  CHECK(going_on.frozen_blocks == 0);
  for (const Model* model : {&stopping, &going_on})
    accumulate_sum(*model, pack(std::vector{example(23, 1), example(9, 2)}, model->device()));
  for (std::size_t i = 0; i < stopping.parameters.size(); ++i) {
    const Parameter& parameter = stopping.parameters[i];
    INFO(parameter.name);
    if (parameter.tuned) CHECK(parameter.gradient.equal(going_on.parameters[i].gradient));
  }
}

// One wrong mask would make a gradient differ by a half.
TEMPLATE_TEST_CASE("with dropout, adapters of any rank get fp32's gradients in bf16", "", Cpu,
                   Gpu) {
  const LoraRecipe lora{.rank = GENERATE(3, 16, 32, 64), .alpha = 8, .dropout = 0.3};
  const Quantization held = GENERATE(Quantization::none, Quantization::nf4, Quantization::fp8);
  const Model exact = small_model(Cpu::open(Precision::fp32), lora, held);
  const Model rounded = small_model(TestType::open(Precision::bf16), lora, held);
  const std::vector examples{example(23, 1), example(37, 2)};
  for (const Model* model : {&exact, &rounded})
    accumulate_sum(*model, pack(examples, model->device(), RandomKey(5)));
  for (std::size_t i = 0; i < exact.parameters.size(); ++i) {
    if (!exact.parameters[i].is_lora()) continue;
    INFO(exact.parameters[i].name << " of rank " << lora.rank);
    CHECK(relative_error(rounded.parameters[i].gradient, exact.parameters[i].gradient) <
          (held == Quantization::fp8 ? 0.2 : 0.05));
  }
}

TEMPLATE_TEST_CASE("recomputing, offloading and splitting change no bit, and take less memory", "",
                   Cpu, Gpu) {
  using enum Quantization;
  const auto [lora, held, family] =
      GENERATE(table<std::optional<LoraRecipe>, Quantization, const char*>(
          {{std::nullopt, none, kQwen3},
           {LoraRecipe{.dropout = 0.1}, none, kQwen3},
           {LoraRecipe(), nf4, kQwen3},
           {LoraRecipe(), fp8, kQwen3},
           {LoraRecipe(), fp8, kHybrid},
           {std::nullopt, none, kMamba},
           {std::nullopt, none, kGemma3},
           {std::nullopt, none, kExperts},
           {LoraRecipe{.rank = 3}, nf4, kExperts},
           {LoraRecipe(), nf4, kHybrid},
           {std::nullopt, none, kGemma4},
           {LoraRecipe(), nf4, kGemma4},
           {std::nullopt, none, kGemma4Experts},
           {std::nullopt, none, kGptOss},
           {LoraRecipe(), none, kDeltaNet},
           {LoraRecipe(), none, kStreams},
           {std::nullopt, none, kConvolution}}));
  // In fp16, their blocks scale their gradients.
  const bool in_fp16 = (family == kGemma4 || family == kGptOss) && GENERATE(false, true);
  const at::TensorOptions options =
      TestType::open(in_fp16 ? Precision::fp16 : Precision::automatic);
  const Model meta_model = small_model(options.device(at::kMeta), lora, held, family);
  const Chunking chunking{.most_tokens = 700, .most_examples = 8, .tile = 128, .loss_chunk = 64};
  // Smaller than the batch that the memory is laid out for.
  const Batch batch = pack(std::vector{example(150, 1), example(111, 2)}, options.device());
  const auto gradients = [&, &lora = lora, held = held, family = family](
                             const ActivationPolicy& policy,
                             const std::vector<Partition>& partitions = {}) {
    const Model model = small_model(options, lora, held, family, partitions);
    const Engine engine(model, meta_model, {chunking, policy});
    engine.try_worst_case();
    std::vector<Tensor> found{engine.accumulate(batch, ones), engine.score(batch)};
    engine.accumulate(batch, ones);
    for (const Parameter& parameter : model.parameters) {
      if (parameter.tuned) found.push_back(parameter.gradient);
    }
    return found;
  };
  const auto memory = [&](const ActivationPolicy& policy) {
    return peak_live_bytes(measure_training(meta_model, {chunking, policy}).scratch);
  };

  const std::vector<Tensor> kept = gradients({});
  for (const ActivationPolicy policy :
       {ActivationPolicy{2, 0, 0}, {3, 0, 0}, {3, 2, 0}, {3, 0, 3}, {3, 3, 3}, {3, 1, 2}}) {
    CHECK(std::ranges::equal(gradients(policy), kept, &Tensor::equal));
    if (family != kHybrid) CHECK(memory(policy) < memory({}));  // Its blocks keep little anyway.
    for (const std::int64_t first : {0, 2}) {
      const std::vector<Partition> partitions{{options.device(), first},
                                              {options.device(), 3 - first}};
      CHECK(std::ranges::equal(gradients(policy, partitions), kept, &Tensor::equal));
    }
  }
}

TEST_CASE("filler lengthens small batches to a few sizes, and changes only rounding") {
  const char* family =
      GENERATE(kQwen3, kGemma3, kMamba, kExperts, kWideHybrid, kGemma4, kDeltaNet, kStreams);
  const LoraRecipe adapters{.dropout = family == kQwen3 ? 0.1 : 0};
  const auto lora = GENERATE(false, true) ? std::optional(adapters) : std::nullopt;
  const Model plain = small_model(at::kFloat, lora, Quantization::none, family);
  const Model filled = small_model(at::kFloat, lora, Quantization::none, family);
  std::vector examples{example(20, 1), example(9, 2)};
  const double loss = accumulate_sum(plain, pack(examples, at::kCPU));
  fill_up(examples, kWhole);
  const Batch batch = pack(examples, at::kCPU);
  CHECK(batch.tokens() == 64);
  CHECK(std::abs(accumulate_sum(filled, batch) / loss - 1) < 1e-6);
  for (std::size_t i = 0; i < plain.parameters.size(); ++i) {
    const Parameter& parameter = plain.parameters[i];
    INFO(parameter.name);
    if (parameter.tuned)
      CHECK(relative_error(filled.parameters[i].gradient, parameter.gradient) < 1e-4);
  }
}

TEST_CASE("filler stays within the plan, and leaves large batches alone") {
  const auto [tokens, most, filled] = GENERATE(table<std::int64_t, std::int64_t, std::size_t>(
      {{2, 500, 64}, {64, 500, 64}, {65, 500, 128}, {449, 500, 500}, {2049, 8192, 2049}}));
  std::vector examples{example(tokens, 1)};
  fill_up(examples, {.most_tokens = most});
  CHECK(examples[0].ids.size() == filled);
  CHECK(examples[0].target_count() == tokens - 1);
}

TEMPLATE_TEST_CASE("frozen weights on the host change no bit", "", Cpu, Gpu) {
  const at::TensorOptions options = TestType::open(Precision::automatic);
  using enum Quantization;
  const auto row = GENERATE(table<LoraRecipe, Quantization, const char*>(
      {{LoraRecipe{.dropout = 0.1}, none, kQwen3},
       {LoraRecipe{.rank = 3, .targets = {"k_proj"}, .also_train = {"up_proj"}}, none, kGemma3},
       {LoraRecipe{.also_train = {"q_proj"}}, nf4, kQwen3},
       {LoraRecipe(), fp8, kHybrid},
       {LoraRecipe(), nf4, kWideHybrid},
       {LoraRecipe{.rank = 3}, nf4, kExperts},
       {LoraRecipe(), none, kGptOss},
       {LoraRecipe(), nf4, kGemma4},
       {LoraRecipe(), none, kDeltaNet},
       {LoraRecipe(), none, kStreams},
       {LoraRecipe(), none, kConvolution}}));
  const auto make = [&](const at::TensorOptions& on, const Placement& placement) {
    return small_model(on, std::get<0>(row), std::get<1>(row), std::get<2>(row), {}, placement);
  };
  const Model meta_model = make(options.device(at::kMeta), {});
  const Batch batch = pack(std::vector{example(30, 1), example(11, 2)}, options.device());
  const auto results = [&](const Placement& placement, const ActivationPolicy& policy) {
    const Model model = make(options, placement);
    CHECK((placement.layers == 0 || !model.can_be_captured()));
    const Engine engine(model, meta_model, {kWhole, policy});
    std::vector<Tensor> found{engine.accumulate(batch, ones)};
    // The adapters that the next passes find must be these.
    for (const Parameter& parameter : model.parameters) {
      if (parameter.is_lora()) parameter.value.mul_(2);
    }
    found.insert(found.end(), {engine.score(batch), engine.accumulate(batch, ones)});
    for (const Parameter& parameter : model.parameters)
      found.push_back(
          (parameter.tuned ? parameter.gradient : parameter.value).to(at::kFloat).cpu());
    return found;
  };
  const std::vector<Tensor> expected = results({}, {});
  for (const auto& [placement, policy] :
       {std::pair(Placement{.embedding = true, .layers = 1}, ActivationPolicy{}),
        std::pair(Placement{.head = true, .layers = 2}, ActivationPolicy{3, 0, 3}),
        std::pair(meta_model.movable(), ActivationPolicy{3, 3, 3})}) {
    const std::vector<Tensor> found = results(placement, policy);
    for (std::size_t i = 0; i < found.size(); ++i) {
      INFO(std::get<2>(row) << "\nwith " << placement.layers << " layers, result " << i);
      REQUIRE(found[i].equal(expected[i]));
    }
  }
}

TEST_CASE("replaying a batch's graphs changes no bit") {
  using enum Quantization;
  const auto [lora, held, family, policy, precision] = GENERATE(
      table<std::optional<LoraRecipe>, Quantization, const char*, ActivationPolicy, Precision>(
          {{std::nullopt, none, kQwen3, {}, Precision::automatic},
           {LoraRecipe(), none, kQwen3, {}, Precision::fp16},
           {LoraRecipe{.dropout = 0.1}, none, kGemma3, {3, 2, 0}, Precision::automatic},
           {LoraRecipe(), nf4, kQwen3, {2, 0, 0}, Precision::automatic},
           {LoraRecipe(), nf4, kWideHybrid, {}, Precision::automatic},
           {LoraRecipe(), fp8, kWideHybrid, {}, Precision::automatic},
           {std::nullopt, none, kWideHybrid, {}, Precision::automatic},
           {LoraRecipe(), none, kGemma4, {3, 2, 0}, Precision::automatic},
           {std::nullopt, none, kGemma4Experts, {}, Precision::automatic},
           {std::nullopt, none, kGptOss, {}, Precision::automatic},
           {LoraRecipe(), nf4, kGemma4, {3, 2, 0}, Precision::fp16},
           {LoraRecipe(), none, kDeltaNet, {}, Precision::automatic},
           {LoraRecipe(), none, kStreams, {}, Precision::automatic},
           {LoraRecipe(), none, kConvolution, {}, Precision::automatic},
           {LoraRecipe(), none, kQwen3, {3, 0, 3}, Precision::automatic},
           {LoraRecipe(), none, kQwen3, {}, Precision::fp32}}));
  const at::TensorOptions options = Gpu::open(precision);
  const Model meta_model = small_model(options.device(at::kMeta), lora, held, family);
  const Model direct = small_model(options, lora, held, family);
  const Model replayed = small_model(options, lora, held, family);
  const Plan plan{{.most_tokens = 300, .most_examples = 2, .tile = 128, .loss_chunk = 64}, policy};
  const Engine one(direct, meta_model, plan);
  const Engine other(replayed, meta_model, plan);
  const Observer prevents_replay = [](const Place& /*place*/, const Tensor& /*result*/) {};

  // Two lengths in turn, each with other tokens, boundaries and targets every time.
  for (std::int64_t step = 0; step < 8; ++step) {
    std::vector examples{example(40 - 3 * step, step), example(step % 2 == 0 ? 20 : 130, 9 + step)};
    fill_up(examples, plan.chunking);
    const Batch batch = pack(examples, options.device(), RandomKey(step));
    CHECK(other.accumulate(batch, ones).equal(one.accumulate(batch, ones, prevents_replay)));
    other.score(batch);  // It overwrites the arena.
  }
  for (std::size_t i = 0; i < direct.parameters.size(); ++i) {
    const Parameter& parameter = direct.parameters[i];
    INFO(parameter.name);
    if (parameter.tuned) CHECK(replayed.parameters[i].gradient.equal(parameter.gradient));
  }
  // Attention has no kernel in fp32.
  const bool can_replay = policy.offloaded == 0 && precision != Precision::fp32;
  CHECK(other.replayed_shapes() == (can_replay ? 2 : 0));
  CHECK(one.replayed_shapes() == 0);
}

TEST_CASE("each site of a split model saves memory by its share of a placement") {
  const Model meta_model = small_model(at::dtype(at::kFloat).device(at::kMeta))
                               .split_like({{.layers = 1}, {.layers = 2}});
  const auto memory = [&](const ActivationPolicy& policy, std::int64_t partition) {
    return peak_live_bytes(measure_training(meta_model, {kWhole, policy}).scratch, partition);
  };
  CHECK(memory({1, 0, 0}, 0) < memory({}, 0));
  CHECK(memory({1, 0, 0}, 1) < memory({}, 1));
}

TEMPLATE_TEST_CASE("one site's overflow holds back the update of all, and lowers their scale", "",
                   Cpu, Gpu) {
  const at::TensorOptions options = TestType::open(Precision::fp16);
  const std::int64_t guilty = GENERATE(0, 1);
  const Parallelism parallelism{.partitions = {{options.device(), 1}, {at::kCPU, 1}}};
  std::vector<Parameter> weights;
  for (const Partition& partition : parallelism.partitions) {
    const Tensor master = at::ones({4, 8}, at::device(partition.device));
    weights.push_back({.name = std::to_string(weights.size()),
                       .value = master.to(at::kHalf),
                       .master = master,
                       .gradient = master.clone(),
                       .unit = Units::of_layer(std::ssize(weights))});
  }
  const Optimizer optimizer(weights, {}, parallelism);
  const Tensor loss = at::ones({}, options.dtype(at::kDouble));
  const auto first_scale = optimizer.loss_scale().template item<double>();

  weights[guilty].gradient[1][2].fill_(INFINITY);
  const optim::Verdict refused = optimizer.update(0.125, loss);
  CHECK_FALSE(refused.applied.item<bool>());
  CHECK(refused.lowered_scale.item<bool>());
  for (const Parameter& weight : weights) {
    CHECK(weight.master.eq(1).all().item<bool>());
    weight.gradient.add_(first_scale / 2);
  }
  const optim::Verdict taken = optimizer.update(0.125, loss);
  CHECK(taken.gradient_norm.item<double>() == 8);  // Of 64 ones.
  CHECK(weights[0].value.cpu().equal(weights[1].value));
  CHECK(weights[1].value.lt(1).all().item<bool>());
}

TEMPLATE_TEST_CASE("a planted NaN or infinity is located, in either direction", "", Cpu, Gpu) {
  const at::TensorOptions options = TestType::open(Precision::automatic);
  const double poison = GENERATE(NAN, INFINITY, -INFINITY);
  const bool backward = GENERATE(false, true);
  const Model model = small_model(options, LoraRecipe());
  const Engine engine(model, small_model(options.device(at::kMeta), LoraRecipe()), {kWhole});
  const Optimizer optimizer(model.parameters, {});
  const Batch batch = pack(std::vector{example(9, 1)}, model.device());
  const Observer plant = [&](const Place& place, const Tensor& result) {
    if (place.module == "model.layers.1.mlp" && place.operation == "activation" &&
        place.backward == backward) {
      result[4][5].fill_(poison);
    }
  };
  const auto applies = [&](const Observer& observer) {
    return optimizer.update(1e-3, engine.accumulate(batch, ones, observer).sum(at::kDouble))
        .applied.template item<bool>();
  };

  CHECK_FALSE(applies(plant));
  CHECK(find_fault(engine, batch, ones, plant) ==
        std::string("model.layers.1.mlp, activation ") + (backward ? "(backward)" : "(forward)"));
  CHECK(find_fault(engine, batch, ones) == std::nullopt);
  CHECK(applies({}));
}

TEST_CASE("a spike is measured against the recent median") {
  SpikeDetector detector(3);
  CHECK_FALSE(detector.add(100));
  for (int i = 0; i < 8; ++i) CHECK_FALSE(detector.add(2));
  CHECK_FALSE(detector.add(5.9));
  CHECK(detector.add(6.1) == 2);
}

TEMPLATE_TEST_CASE("updates too small for bf16 add up as they do in fp32", "", Cpu, Gpu) {
  const at::TensorOptions options = TestType::open(Precision::bf16);
  Builder builder({.training = true}, options);
  builder.add({.name = "weight", .tuned = true, .value = builder.empty({1, 8})});
  const Parameter weight = builder.parameters().front();
  weight.assign(at::ones({1, 8}));
  const Optimizer optimizer({&weight, 1}, {});
  for (int step = 0; step < 1000; ++step) {
    weight.gradient.fill_(0.1);
    optimizer.update(6e-6, weight.gradient.new_ones({}, at::kDouble));
  }
  CHECK(std::abs(weight.exact().mean().item<double>() - 0.994) < 3e-5);
  CHECK(weight.value.equal(weight.exact().to(at::kBFloat16)));
}

TEMPLATE_TEST_CASE("a step that isn't finite changes nothing", "", Cpu, Gpu) {
  const at::TensorOptions options = TestType::open(Precision::automatic);
  const auto [gradient, loss, rate] = GENERATE(table<double, double, double>(
      {{NAN, 1, 1e-3}, {INFINITY, 1, 1e-3}, {1, NAN, 1e-3}, {1, INFINITY, 1e-3}, {1, 1, 1e39}}));
  Builder builder({.training = true}, options);
  builder.add({.name = "weight", .tuned = true, .value = builder.empty({2, 8})});
  const Parameter weight = builder.parameters().front();
  weight.assign(at::ones({2, 8}));
  const Optimizer optimizer({&weight, 1}, {});
  const auto update = [&](double by, double at_loss, double at_rate) {
    weight.gradient[1][3].add_(by);
    return optimizer.update(at_rate, weight.gradient.new_full({}, at_loss, at::kDouble))
        .applied.item<bool>();
  };

  CHECK_FALSE(update(gradient, loss, rate));
  CHECK(weight.exact().eq(1).all().item<bool>());
  // AdamW's first update moves a weight by the rate, so the skipped one left no trace.
  CHECK(update(1, 1, 0.25));
  CHECK(std::abs(weight.exact()[1][3].item<double>() - 0.75) < 1e-6);
}

}  // namespace ftune
