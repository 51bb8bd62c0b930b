#include <numeric>

#include <catch2/catch_template_test_macros.hpp>
#include <fmt/format.h>

#include "ops/delta_net.hpp"
#include "tests/devices.hpp"
#include "tests/ops/recurrent_cases.hpp"

namespace ftune {
namespace {

using std::int64_t;

constexpr ops::DeltaShape heads_of(int64_t key_heads, int64_t value_heads, int64_t taps = 4) {
  return {key_heads, 128, value_heads, 128, taps, 1e-4};
}

constexpr ops::DeltaShape kQwen4B = heads_of(16, 32);
constexpr ops::DeltaShape kSmall = heads_of(2, 4);
constexpr ops::DeltaShape kNarrow{2, 24, 6, 16, 4, 1e-4};  // It has no kernels.

struct DeltaSetting {
  ops::DeltaShape shape;
  Lengths lengths;
  bool shared = false;
  bool trained = true;
  bool repeats = false;  // Whether all tokens are nearly the same, and so are their keys.
};

// Some heads forget within a token or two, and others remember for many chunks.
ops::DeltaNet draw_mixer(Inputs& in, const DeltaSetting& setting) {
  const ops::DeltaShape& shape = setting.shape;
  const ops::DeltaWeights weights{
      .filter = in.vector(shape.channels() * shape.taps).view({-1, 1, shape.taps}),
      .dt_bias = around(in, shape.value_heads, -1, 1),
      .a_log = around(in, shape.value_heads, -1.5, 4),
      .norm = in.vector(shape.value_size)};
  if (!setting.trained) return {shape, weights};
  return {shape,
          weights,
          {in.accumulator(weights.filter.sizes()), in.accumulator({shape.value_heads}),
           in.accumulator({shape.value_heads}), in.accumulator({shape.value_size})}};
}

struct DeltaTrip {
  DeltaTrip(Inputs& in, const DeltaSetting& setting)
      : batch(batch_of(setting.lengths, setting.shared, in.options().device())),
        mixer(draw_mixer(in, setting)),
        input(in.matrix(batch.tokens(), mixer.shape.inputs(), 2)),
        output(in.output(batch.tokens(), mixer.shape.outputs())),
        again(in.output(batch.tokens(), mixer.shape.outputs())),
        gradients{in.matrix(batch.tokens(), mixer.shape.outputs()),
                  in.output(batch.tokens(), mixer.shape.inputs())} {
    if (!setting.repeats) return;
    const Tensor keys = input.narrow(1, mixer.shape.outputs(), 2 * mixer.shape.key_heads * 128);
    keys.copy_((keys.to(at::kFloat) / 4 + keys[0]).to(at::kBFloat16));
  }

  Results operator()() const {
    const bool keeps = batch.tokens() % 2 == 0;
    const Tensor kept = ops::delta_net(input, mixer, batch, output, {}, keeps);
    ops::delta_net_backward(input, mixer, batch, gradients, again, kept);
    const ops::DeltaShape& shape = mixer.shape;
    const int64_t keys = shape.key_heads * shape.key_size;
    const auto parts = gradients.of_input.split_with_sizes(
        {shape.outputs(), keys, keys, shape.outputs(), shape.value_heads, shape.value_heads}, 1);
    const ops::DeltaWeights& d = mixer.gradients;
    return {{"y", output},     {"y again", again},    {"dz", parts[0]},        {"dq", parts[1]},
            {"dk", parts[2]},  {"dv", parts[3]},      {"db", parts[4]},        {"da", parts[5]},
            {"dnorm", d.norm}, {"dfilter", d.filter}, {"ddt_bias", d.dt_bias}, {"da_log", d.a_log}};
  }

  Batch batch;
  ops::DeltaNet mixer;
  Tensor input;
  Tensor output;
  Tensor again;
  ops::MixerGradients gradients;
};

std::string describe(const ops::DeltaShape& shape) {
  return fmt::format("{}x{} on {}x{} taps={}", shape.value_heads, shape.value_size, shape.key_heads,
                     shape.key_size, shape.taps);
}

Case delta_net(const DeltaSetting& setting) {
  const Lengths& lengths = setting.lengths;
  return {fmt::format("delta_net {} in {} segments, {} shared={} trained={} repeats={}",
                      std::reduce(lengths.begin(), lengths.end()), lengths.size(),
                      describe(setting.shape), setting.shared, setting.trained, setting.repeats),
          [=](Inputs& in) -> Run { return DeltaTrip(in, setting); }};
}

// Prompts of these lengths, and then `steps` more tokens for each.
Case decoding(const ops::DeltaShape& shape, const Lengths& prompts, int64_t steps) {
  const int64_t sequences = std::ssize(prompts);
  return {fmt::format("delta_net decoding {}x{}, {}", sequences, steps, describe(shape)),
          [=](Inputs& in) -> Run {
            return [=, prompt = DeltaTrip(in, {shape, prompts}),
                    states = draw_states(in, shape.state_elements(), sequences),
                    input = in.matrix(steps * sequences, shape.inputs(), 2),
                    output = in.output(steps * sequences, shape.outputs())] {
              ops::delta_net(prompt.input, prompt.mixer, prompt.batch, prompt.output, states);
              for_each_tile(steps * sequences, sequences, [&](Tile rows) {
                ops::delta_net_step(rows.of(input), prompt.mixer, states, rows.of(output));
              });
              const int64_t past = (shape.taps - 1) * shape.channels();
              return Results{{"y", output},
                             {"inputs", states.all.slice(1, 0, past)},
                             {"states", states.all.slice(0, 1).slice(1, past)}};
            };
          }};
}

const Cases cases(
    {.awkward =
         {{{{"delta_net", takes::hopper_in_16_bits}},
           {
               delta_net({kSmall, {31, 33, 257, 1, 64, 65, 128}}),
               delta_net({heads_of(4, 12, 3), {130, 2}}),
               delta_net({{2, 128, 4, 128, 4, 1e-4, /*sigmoid_gate=*/true}, {70, 3}}),
               delta_net({.shape = heads_of(4, 4), .lengths = staircase(9), .trained = false}),
               delta_net({.shape = kSmall, .lengths = {150, 1, 70, 33}, .shared = true}),
               delta_net({.shape = kSmall, .lengths = {200}, .repeats = true}),
               delta_net({.shape = heads_of(2, 12), .lengths = {66, 190}, .trained = false}),
               // More chunks of key heads than a GPU has multiprocessors.
               delta_net({heads_of(4, 4), Lengths(40, 3)}),
           }},
          {{{"delta_net", takes::hopper_in_16_bits}, {"delta_net_step", takes::kernel_in_16_bits}},
           {decoding(kSmall, {1, 2, 64, 150}, 3)}},
          {{{"delta_net", takes::reference}},
           {
               delta_net({kNarrow, {257, 1, 33}}),
               delta_net({kNarrow, staircase(12)}),
           }},
          {{{"delta_net", takes::reference}, {"delta_net_step", takes::reference}},
           {decoding(kNarrow, {70, 3}, 2)}}},
     .large = {
         delta_net({.shape = kQwen4B, .lengths = Lengths(4, 2048), .trained = false}),
         delta_net({kQwen4B, Lengths(4, 2048)}),
         delta_net({.shape = kQwen4B, .lengths = Lengths(8, 1040), .trained = false}),
         delta_net({.shape = kQwen4B, .lengths = {8192}, .trained = false}),
     }});

}  // namespace

TEMPLATE_TEST_CASE("no bit of a sequence's Gated DeltaNet depends on its neighbours", "", Cpu,
                   Gpu) {
  Inputs in(TestType::open(Precision::automatic));
  check_neighbours_change_no_bit(
      [&](const Lengths& lengths) { return DeltaTrip(in, {kSmall, lengths}); });
}

}  // namespace ftune
