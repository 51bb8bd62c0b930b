#include "rollout/rollout.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include <catch2/catch_template_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "engine/passes.hpp"
#include "model/families/families.hpp"
#include "model/io/loading.hpp"
#include "ops/noise.hpp"
#include "tests/devices.hpp"
#include "tests/scratch.hpp"

namespace ftune {
namespace {

using Catch::Matchers::ContainsSubstring;
using std::int64_t;

constexpr std::string_view kSmall = R"({
  "model_type": "qwen3", "vocab_size": 97, "hidden_size": 64, "intermediate_size": 128,
  "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16,
  "attention_bias": true, "use_sliding_window": true, "sliding_window": 20,
  "max_window_layers": 1})";

constexpr std::string_view kRecurrent = R"({
  "model_type": "nemotron_h", "vocab_size": 97, "hidden_size": 64, "intermediate_size": 128,
  "hybrid_override_pattern": "M-M", "mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 2,
  "ssm_state_size": 16})";

constexpr std::string_view kHybrid = R"({
  "model_type": "lfm2", "vocab_size": 97, "hidden_size": 64, "intermediate_size": 128,
  "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "full_attn_idxs": [1]})";

constexpr std::string_view kExperts = R"({
  "model_type": "qwen3_moe", "vocab_size": 97, "hidden_size": 64, "intermediate_size": 128,
  "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16,
  "num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 64})";

constexpr std::string_view kRecurrentExperts = R"({
  "model_type": "qwen3_5_moe_text", "vocab_size": 97, "hidden_size": 512, "num_hidden_layers": 2,
  "layer_types": ["linear_attention", "full_attention"], "num_attention_heads": 4,
  "num_key_value_heads": 2, "head_dim": 64, "linear_num_key_heads": 1, "linear_num_value_heads": 2,
  "num_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 64,
  "shared_expert_intermediate_size": 64})";

constexpr RolloutShape kShape{.most_sequences = 5, .longest_prompt = 40, .longest_completion = 35};

// A model with an adapter, and its meta model.
struct Policy {
  explicit Policy(at::TensorOptions options, Quantization held = Quantization::none,
                  std::string_view text = kSmall)
      : model(build(text, options, held, random_quantizer(RandomKey(1), options))),
        meta_model(build(text, options.device(at::kMeta), held, meta_nf4)) {
    randomize_base(model, RandomKey(1));
    draw_adapter(2);
  }

  void draw_adapter(std::uint64_t seed) const {
    for (const Parameter& parameter : model.parameters) {
      if (!parameter.is_lora()) continue;
      const double bound = 1 / std::sqrt(model.description.width);
      ops::fill_uniform(parameter.master, RandomKey(seed).with(parameter.name), bound);
      parameter.value.copy_(parameter.master);
    }
  }

  // Bytes that are NaN in every type.
  Tensor memory(int64_t bytes) const { return model.head.weight.new_full({bytes}, 255, at::kByte); }
  Tensor ample(const RolloutShape& shape = kShape) const {
    const Footprint footprint(meta_model, shape);
    return memory(footprint.bytes(footprint.ample_pages));
  }
  Rollout rollout(const Tensor& bytes, const RolloutShape& shape = kShape) const {
    return {model, meta_model, shape, bytes, nullptr};
  }

  static Model build(std::string_view text, at::TensorOptions options, Quantization held,
                     const Quantizer& quantizer) {
    const Scratch scratch;
    const Config config(scratch.write("config.json", std::string(text)));
    return {describe_model(config),
            {.lora = LoraRecipe{.rank = 16}, .fp8 = held == Quantization::fp8},
            options,
            held == Quantization::nf4 ? quantizer : Quantizer()};
  }
  static ops::FourBit meta_nf4(const std::string& /*name*/, int64_t rows, int64_t columns) {
    return ops::empty_nf4(rows, columns, at::kMeta);
  }

  Model model;
  Model meta_model;
};

Request request(int64_t length, int64_t count, std::uint64_t seed) {
  Request made{.count = count, .key = RandomKey(seed)};
  for (int64_t i = 0; i < length; ++i) {
    made.prompt.push_back(static_cast<std::int32_t>(made.key.with("prompt").bits(i) % 97));
  }
  return made;
}

// More sequences than run at once, with prompts on either side of a page's end.
std::vector<Request> mixed_requests() {
  return {request(40, 3, 1), request(1, 2, 2), request(17, 7, 3), request(18, 1, 4)};
}

Sampling until_a_stop(double temperature = 1) {
  return {.max_new_tokens = 35, .temperature = temperature, .stop_ids = {3, 50, 71}};
}

Completions complete(Rollout& rollout, std::span<const Request> requests,
                     const Sampling& sampling) {
  return rollout.generate(requests, sampling).value_or(Completions());
}

template <typename Field>
std::vector<Field> all_of(const Completions& completions, Field Completion::* field) {
  std::vector<Field> found;
  for (const auto& group : completions) {
    for (const Completion& completion : group) found.push_back(completion.*field);
  }
  return found;
}

constexpr RolloutShape kAnswered{
    .most_sequences = 9, .longest_prompt = 40, .longest_completion = 150, .has_partner = true};

// Of `mixed_requests`. Answers are short, or long, or fill the room, or are withheld after all.
Completions converse(const Policy& policy, const Tensor& memory, int64_t overlap) {
  Sampling sampling{.max_new_tokens = 150, .stop_ids = std::vector<std::int32_t>(10)};
  std::iota(sampling.stop_ids.begin(), sampling.stop_ids.end(), 0);
  std::map<std::pair<int64_t, int64_t>, int64_t> lengths;
  const auto hear = [&](int64_t index, int64_t member, const Completion& so_far) {
    lengths[{index, member}] = std::ssize(so_far.ids);
    return so_far.ids.back() != 0;
  };
  const auto answer = [&](int64_t index, int64_t member) {
    const int64_t length = lengths.at({index, member});
    const int64_t wanted = length % 3 == 0 ? 70 : length % 19;
    return request(std::min(wanted, 150 - length), 1, length).prompt;
  };
  return policy.rollout(memory, kAnswered)
      .generate(mixed_requests(), sampling, {}, {}, {hear, answer, overlap})
      .value_or(Completions());
}

// Between the sampler's log-probabilities, and those of a whole pass over the same ids.
double mean_gap(const Model& model, std::span<const Request> requests,
                const Completions& completions, double temperature) {
  double sum = 0;
  double count = 0;
  for (std::size_t i = 0; i < requests.size(); ++i) {
    for (const Completion& completion : completions.at(i)) {
      Example whole{requests[i].prompt, std::vector<std::uint8_t>(requests[i].prompt.size())};
      whole.ids.insert(whole.ids.end(), completion.ids.begin(), completion.ids.end());
      whole.is_target.insert(whole.is_target.end(), completion.is_sampled.begin(),
                             completion.is_sampled.end());
      whole.is_target.resize(whole.ids.size(), 1);
      const Batch batch = pack({&whole, 1}, model.device());
      const Chunking chunking{.tile = 1024, .loss_chunk = 1024};
      const Tensor expected = temperature == 1
                                  ? passes::score(model, batch, chunking)
                                  : (passes::logits(model, batch, chunking) / temperature)
                                        .log_softmax(1)
                                        .gather(1, batch.target_ids.unsqueeze(1))
                                        .squeeze(1);
      const Tensor sampled = upload(completion.log_probabilities, model.device());
      sum += (sampled - expected).abs().sum().item<double>();
      count += static_cast<double>(completion.log_probabilities.size());
    }
  }
  return sum / count;
}

}  // namespace

TEMPLATE_TEST_CASE("the sampler's log-probabilities are the trainer's, as the adapter changes", "",
                   Cpu, Gpu) {
  const auto [precision, tolerance] = GENERATE(table<Precision, double>(
      {{Precision::fp32, 1e-5}, {Precision::bf16, 4e-3}, {Precision::fp16, 5e-4}}));
  const auto [held, temperature] =
      GENERATE(table<Quantization, double>({{Quantization::none, 1}, {Quantization::nf4, 0.6}}));
  const Policy policy(TestType::open(precision), held);
  const std::vector<Request> requests = mixed_requests();
  Rollout rollout = policy.rollout(policy.ample());
  Sampling sampling = until_a_stop(temperature);
  sampling.top_k = 30;

  const Completions before = complete(rollout, requests, sampling);
  CHECK(mean_gap(policy.model, requests, before, temperature) < tolerance);
  policy.draw_adapter(3);
  CHECK(mean_gap(policy.model, requests, before, temperature) > 0.05);
  CHECK(mean_gap(policy.model, requests, complete(rollout, requests, sampling), temperature) <
        tolerance);
}

// The first call captures the steps, on a GPU, and the second doesn't.
TEMPLATE_TEST_CASE("a recurrent model remembers each token once", "", Cpu, Gpu) {
  const Policy policy(TestType::open(Precision::fp32), Quantization::none, kRecurrent);
  CHECK(policy.model.can_be_captured());
  const std::vector<Request> requests = mixed_requests();
  Rollout rollout = policy.rollout(policy.ample());
  const Completions first = complete(rollout, requests, until_a_stop());
  CHECK(mean_gap(policy.model, requests, first, 1) < 1e-5);
  CHECK(all_of(complete(rollout, requests, until_a_stop()), &Completion::log_probabilities) ==
        all_of(first, &Completion::log_probabilities));
}

// Where the two round a sum differently, a code can flip, which is a step of up to an eighth.
TEMPLATE_TEST_CASE("in FP8 the sampler is nearer to its trainer than to the unrounded model",
                   "[fp8]", Cpu, Gpu) {
  const at::TensorOptions options = TestType::open(GENERATE(Precision::fp32, Precision::bf16));
  const Policy policy(options, Quantization::fp8);
  const std::vector<Request> requests = mixed_requests();
  Rollout rollout = policy.rollout(policy.ample());
  const Completions drawn = complete(rollout, requests, until_a_stop());
  CHECK(mean_gap(policy.model, requests, drawn, 1) <
        0.5 * mean_gap(Policy(options).model, requests, drawn, 1));
}

TEMPLATE_TEST_CASE("results don't depend on earlier calls, or on what the memory held", "", Cpu,
                   Gpu) {
  const auto [held, config] =
      GENERATE(table<Quantization, std::string_view>({{Quantization::none, kSmall},
                                                      {Quantization::nf4, kSmall},
                                                      {Quantization::fp8, kSmall},
                                                      {Quantization::none, kRecurrentExperts}}));
  const Policy policy(TestType::open(Precision::automatic), held, config);
  const std::vector<Request> requests = mixed_requests();
  const Tensor memory = policy.ample();
  Rollout fresh = policy.rollout(memory);
  const Completions expected = complete(fresh, requests, until_a_stop());

  const Tensor larger = policy.memory(3 * memory.numel()).zero_();
  Rollout used = policy.rollout(larger);
  complete(used, std::vector{request(9, 4, 8)}, {.max_new_tokens = 3, .temperature = 0});
  int asked = 0;
  CHECK_FALSE(used.generate(requests, until_a_stop(), [&] { return ++asked > 6; }));
  const Completions again = complete(used, requests, until_a_stop());
  CHECK(all_of(again, &Completion::ids) == all_of(expected, &Completion::ids));
  CHECK(all_of(again, &Completion::log_probabilities) ==
        all_of(expected, &Completion::log_probabilities));
  CHECK(expected[2][0].ids != expected[2][1].ids);
}

TEMPLATE_TEST_CASE("in the least memory, sequences take turns and draw the same", "", Cpu, Gpu) {
  const Policy policy(TestType::open(Precision::fp32));
  const Footprint footprint(policy.meta_model, kShape);
  const int64_t least = footprint.bytes(footprint.least_pages);
  Rollout tight = policy.rollout(policy.memory(least));
  Rollout roomy = policy.rollout(policy.ample());
  CHECK(all_of(complete(tight, mixed_requests(), until_a_stop()), &Completion::ids) ==
        all_of(complete(roomy, mixed_requests(), until_a_stop()), &Completion::ids));
  CHECK_THROWS_WITH(policy.rollout(policy.memory(least - 1)), ContainsSubstring("rollouts need"));
}

// With 70 pages, all start at once and most are preempted; with fewer, prompts are given up too.
TEMPLATE_TEST_CASE("preempted sequences go on where they were", "", Cpu, Gpu) {
  const Policy policy(TestType::open(Precision::fp32), Quantization::none,
                      GENERATE(kSmall, kHybrid));
  constexpr RolloutShape kLong{
      .most_sequences = 13, .longest_prompt = 40, .longest_completion = 150};
  Sampling sampling{.max_new_tokens = 150};
  if (GENERATE(false, true)) sampling.stop_ids = {3};
  const std::vector<Request> requests = mixed_requests();
  Rollout roomy = policy.rollout(policy.ample(kLong), kLong);
  const auto expected = all_of(complete(roomy, requests, sampling), &Completion::ids);
  for (const int64_t pages : {14, 21, 45, 70}) {
    Rollout tight =
        policy.rollout(policy.memory(Footprint(policy.meta_model, kLong).bytes(pages)), kLong);
    const Completions drawn = complete(tight, requests, sampling);
    CHECK(all_of(drawn, &Completion::ids) == expected);
    CHECK(mean_gap(policy.model, requests, drawn, 1) < 1e-5);
  }
}

TEMPLATE_TEST_CASE("answered sequences go on from their answers, however they are scheduled", "",
                   Cpu, Gpu) {
  const Policy policy(TestType::open(Precision::fp32), Quantization::none,
                      GENERATE(kSmall, kHybrid));
  const Completions expected = converse(policy, policy.ample(kAnswered), 1000);
  CHECK(std::ranges::count(all_of(expected, &Completion::is_sampled), std::vector<std::uint8_t>()) <
        5);
  CHECK(mean_gap(policy.model, mixed_requests(), expected, 1) < 1e-5);
  for (const auto& [pages, overlap] : {std::pair(14, 0), {21, 1000}, {45, 5}, {200, 0}}) {
    const Completions drawn = converse(
        policy, policy.memory(Footprint(policy.meta_model, kAnswered).bytes(pages)), overlap);
    CHECK(all_of(drawn, &Completion::ids) == all_of(expected, &Completion::ids));
    CHECK(mean_gap(policy.model, mixed_requests(), drawn, 1) < 1e-5);
  }
}

// Only in 16 bits does attention have a kernel.
TEMPLATE_TEST_CASE("after answers, log-probabilities are the trainer's, and repeat to the bit", "",
                   Cpu, Gpu) {
  const auto [precision, held, config, tolerance] =
      GENERATE(table<Precision, Quantization, std::string_view, double>(
          {{Precision::bf16, Quantization::none, kSmall, 4e-3},
           {Precision::fp16, Quantization::nf4, kSmall, 5e-4},
           {Precision::fp16, Quantization::none, kExperts, 1e-3}}));
  const Policy policy(TestType::open(precision), held, config);
  const int64_t overlap = GENERATE(0, 1000);
  const Completions first = converse(policy, policy.ample(kAnswered), overlap);
  CHECK(mean_gap(policy.model, mixed_requests(), first, 1) < tolerance);
  CHECK(all_of(converse(policy, policy.ample(kAnswered).zero_(), overlap),
               &Completion::log_probabilities) == all_of(first, &Completion::log_probabilities));
}

TEST_CASE("others go on while a sequence waits for its answer, and it keeps its pages") {
  const Policy policy(Cpu::open(Precision::fp32));
  Rollout rollout = policy.rollout(policy.ample(kAnswered), kAnswered);
  const std::vector requests{request(17, 1, 1), request(9, 1, 2)};
  const Completions plain = complete(rollout, requests, {.max_new_tokens = 20});
  const std::int32_t stop = plain[0][0].ids[0];
  REQUIRE(std::ranges::count(plain[1][0].ids, stop) == 0);
  int rounds = 0;
  int asked_in = 0;
  const auto hear = [&](int64_t, int64_t, const Completion&) { return asked_in == 0; };
  const auto answer = [&](int64_t, int64_t) {
    asked_in = rounds;
    return std::vector<std::int32_t>(18);
  };
  const auto count_round = [&] { return ++rounds < 0; };
  rollout.generate(requests, {.max_new_tokens = 20, .stop_ids = {stop}}, count_round, {},
                   {hear, answer, /*overlap=*/6});
  CHECK(asked_in == 1 + 1 + 6 + 1);  // After the prefill, its own step, and six of the other's.
  CHECK(rounds == 1 + 20 + 1);       // With no second prefill.
}

TEST_CASE("a sequence holds only the pages that it is about to fill") {
  const Policy policy(Cpu::open(Precision::fp32));
  const RolloutShape shape{.most_sequences = 8, .longest_prompt = 17, .longest_completion = 512};
  const Footprint footprint(policy.meta_model, shape);
  Rollout rollout = policy.rollout(policy.memory(footprint.bytes(footprint.least_pages)), shape);
  std::vector<std::int32_t> every_id(97);
  std::iota(every_id.begin(), every_id.end(), 0);
  int rounds = 0;
  rollout.generate(std::vector{request(17, 8, 1)}, {.max_new_tokens = 512, .stop_ids = every_id},
                   [&] { return ++rounds < 0; });
  CHECK(rounds == 2);  // All eight ran together, in the room of one that is long.
}

TEMPLATE_TEST_CASE("many rows and experts in 16 bits are sampled as they are trained", "", Cpu,
                   Gpu) {
  const Policy policy(TestType::open(Precision::fp16),
                      GENERATE(Quantization::none, Quantization::nf4), GENERATE(kSmall, kExperts));
  constexpr RolloutShape kWide{
      .most_sequences = 70, .longest_prompt = 40, .longest_completion = 35};
  const std::vector requests{request(40, 30, 1), request(17, 41, 2), request(33, 9, 3)};
  Rollout rollout = policy.rollout(policy.ample(kWide), kWide);
  CHECK(mean_gap(policy.model, requests, complete(rollout, requests, until_a_stop()), 1) < 5e-4);
}

TEST_CASE("a group's prompt is stored once") {
  const Policy policy(Cpu::open(Precision::fp32));
  RolloutShape shape{.most_sequences = 8, .longest_prompt = 161, .longest_completion = 16};
  const Footprint footprint(policy.meta_model, shape);
  Rollout rollout = policy.rollout(policy.memory(footprint.bytes(kSparePages + 10 + 8)), shape);
  int rounds = 0;
  rollout.generate(std::vector{request(161, 8, 1)}, {.max_new_tokens = 16},
                   [&] { return ++rounds < 0; });
  CHECK(rounds == 1 + 16);  // One prefill, and each step: so all eight ran together.
}

TEMPLATE_TEST_CASE("a completion ends at whichever stop id comes first", "", Cpu, Gpu) {
  const Policy policy(TestType::open(Precision::fp32));
  Rollout rollout = policy.rollout(policy.ample());
  auto expected =
      all_of(complete(rollout, mixed_requests(), {.max_new_tokens = 35}), &Completion::ids);
  const Sampling sampling{.max_new_tokens = 35,
                          .stop_ids = {expected[0][0], expected[4][1], expected[9][2]}};
  std::vector<bool> finished;
  for (std::vector<std::int32_t>& ids : expected) {
    const auto stop = std::ranges::find_first_of(ids, sampling.stop_ids);
    finished.push_back(stop != ids.end());
    if (finished.back()) ids.erase(stop + 1, ids.end());
  }
  const Completions stopped = complete(rollout, mixed_requests(), sampling);
  CHECK(all_of(stopped, &Completion::ids) == expected);
  CHECK(all_of(stopped, &Completion::finished) == finished);
  CHECK(std::ranges::count(finished, false) > 0);
  for (const std::int32_t id : sampling.stop_ids) {
    CHECK(std::ranges::any_of(expected, [&](const auto& ids) { return ids.back() == id; }));
  }
}

TEMPLATE_TEST_CASE("a NaN in the model, or a request that can't be met, is an error", "", Cpu,
                   Gpu) {
  const Policy policy(TestType::open(Precision::automatic));
  Rollout rollout = policy.rollout(policy.ample());
  const auto run = [&](const Request& one) { complete(rollout, {&one, 1}, until_a_stop()); };
  CHECK_THROWS_WITH(run(request(41, 1, 1)), ContainsSubstring("1 to 40 tokens"));
  CHECK_THROWS_WITH(run({.prompt = {97}}), ContainsSubstring("vocabulary"));
  CHECK_THROWS_WITH(complete(rollout, mixed_requests(), until_a_stop(NAN)),
                    ContainsSubstring("temperature is nan"));
  policy.model.head.weight[5][5].fill_(NAN);
  CHECK_THROWS_WITH(run(request(4, 2, 1)), ContainsSubstring("aren't finite"));
  policy.model.head.weight[5][5].fill_(0);
  CHECK_NOTHROW(run(request(4, 2, 1)));
}

}  // namespace ftune
