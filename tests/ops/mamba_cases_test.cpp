#include <cmath>

#include <ATen/ops/empty.h>
#include <catch2/catch_template_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <fmt/format.h>

#include "ops/mamba.hpp"
#include "tensor/arena.hpp"
#include "tensor/graph.hpp"
#include "tests/devices.hpp"
#include "tests/ops/recurrent_cases.hpp"

namespace ftune {
namespace {

using std::int64_t;

constexpr ops::MambaShape shape_of(int64_t heads, int64_t head_size, int64_t groups,
                                   int64_t state_size, int64_t taps = 4) {
  return {heads, head_size, groups, state_size, taps, 0, INFINITY, 1e-2};
}

constexpr ops::MambaShape clamped(ops::MambaShape shape) {
  shape.dt_min = 0.07;
  shape.dt_max = 0.3;
  return shape;
}

// The norm's gradient cancels along y. Where one token or a few elements make up a whole result,
// what is left can be so small that the rounding of y to 16 bits stands out, unless ε is large.
constexpr ops::MambaShape damped(ops::MambaShape shape) {
  shape.epsilon = 4;
  return shape;
}

constexpr ops::MambaShape kNano9B = shape_of(128, 80, 8, 128);
constexpr ops::MambaShape kNano30B = shape_of(64, 64, 8, 128);
constexpr ops::MambaShape kSuper = shape_of(128, 64, 8, 128);
constexpr ops::MambaShape kSmall = shape_of(16, 24, 2, 32);  // It has kernels in fp32 too.
constexpr ops::MambaShape kOdd = damped(shape_of(18, 5, 2, 7, 3));
constexpr ops::MambaShape kLongFilter = shape_of(16, 24, 2, 32, 5);  // It has no kernels.

struct Setting {
  ops::MambaShape shape;
  Lengths lengths;
  bool shared = false;  // Whether the first segment is the parent of all the others.
  bool trained = true;
  bool keeps = true;  // Whether the backward pass is given y.
  bool biased = true;
};

std::string describe(const ops::MambaShape& shape) {
  return fmt::format("{}x{} in {} groups, state={} taps={} steps to {}", shape.heads,
                     shape.head_size, shape.groups, shape.state_size, shape.taps, shape.dt_max);
}

// Some heads forget within a few tokens, and others remember for many chunks.
ops::Mamba draw_mixer(Inputs& in, const Setting& setting) {
  const ops::MambaShape& shape = setting.shape;
  const ops::MambaWeights weights{
      .filter = in.vector(shape.channels() * shape.taps).view({-1, 1, shape.taps}),
      .filter_bias = setting.biased ? in.vector(shape.channels()) : Tensor(),
      .dt_bias = around(in, shape.heads, -2, 1),
      .a_log = around(in, shape.heads, -1.5, 3),
      .skip = in.vector(shape.heads),
      .norm = in.vector(shape.outputs())};
  const auto sum = [&](const Tensor& weight) {
    return setting.trained && weight.defined() ? in.accumulator(weight.sizes()) : Tensor();
  };
  return {shape,
          weights,
          {sum(weights.filter), sum(weights.filter_bias), sum(weights.dt_bias), sum(weights.a_log),
           sum(weights.skip), sum(weights.norm)}};
}

// What a trip there and back reads and writes.
struct Trip {
  Trip(Inputs& in, const Setting& setting)
      : keeps(setting.keeps),
        batch(batch_of(setting.lengths, setting.shared, in.options().device())),
        mixer(draw_mixer(in, setting)),
        input(in.matrix(batch.tokens(), mixer.shape.inputs(), 2)),
        output(in.output(batch.tokens(), mixer.shape.outputs())),
        again(setting.trained ? in.output(batch.tokens(), mixer.shape.outputs()) : Tensor()),
        gradients{in.matrix(batch.tokens(), mixer.shape.outputs()),
                  in.output(batch.tokens(), mixer.shape.inputs())} {}

  Results operator()() const {
    const Tensor scanned = ops::mamba(input, mixer, batch, output);
    ops::mamba_backward(input, mixer, batch, keeps ? scanned : Tensor(), gradients, again);
    const ops::MambaShape& shape = mixer.shape;
    const int64_t shared = shape.groups * shape.state_size;
    const auto parts = gradients.of_input.split_with_sizes(
        {shape.outputs(), shape.outputs(), shared, shared, shape.heads}, 1);
    const ops::MambaWeights& d = mixer.gradients;
    return {{"y", output},
            {"y again", again},
            {"dz", parts[0]},
            {"dx", parts[1]},
            {"dB", parts[2]},
            {"dC", parts[3]},
            {"dstep", parts[4]},
            {"dfilter", d.filter},
            {"dfilter_bias", d.filter_bias},
            {"dstep_bias", d.dt_bias},
            {"dlog_rate", d.a_log},
            {"dskip", d.skip},
            {"dnorm", d.norm}};
  }

  bool keeps;
  Batch batch;
  ops::Mamba mixer;
  Tensor input;
  Tensor output;
  Tensor again;
  ops::MixerGradients gradients;
};

Case mamba(const Setting& setting) {
  int64_t tokens = 0;
  for (const std::int32_t length : setting.lengths) tokens += length;
  return {fmt::format("mamba {} in {} segments, {} shared={} trained={} keeps={}", tokens,
                      setting.lengths.size(), describe(setting.shape), setting.shared,
                      setting.trained, setting.keeps),
          [=](Inputs& in) -> Run { return Trip(in, setting); }};
}

// Prompts of these lengths, if any, and then `steps` more tokens for each of `sequences`.
Case decoding(const ops::MambaShape& shape, const Lengths& prompts, int64_t sequences,
              int64_t steps) {
  return {fmt::format("mamba decoding {}x{} after {} prompts, {}", sequences, steps, prompts.size(),
                      describe(shape)),
          [=](Inputs& in) -> Run {
            const Trip prompt(in, {shape, prompts.empty() ? Lengths{1} : prompts});
            return [=, states = draw_states(in, shape.state_elements(), sequences),
                    input = in.matrix(steps * sequences, shape.inputs(), 2),
                    output = in.output(steps * sequences, shape.outputs())] {
              if (!prompts.empty())
                ops::mamba(prompt.input, prompt.mixer, prompt.batch, prompt.output, states);
              for (int64_t step = 0; step < steps; ++step) {
                const Tile rows{step * sequences, sequences};
                ops::mamba_step(rows.of(input), prompt.mixer, states, rows.of(output));
              }
              const int64_t past = (shape.taps - 1) * shape.channels();
              return Results{{"y", output},
                             {"inputs", states.all.slice(1, 0, past)},
                             {"states", states.all.slice(1, past)}};
            };
          }};
}

const Cases cases(
    {.awkward =
         {
             {{{"mamba", takes::kernel_in_16_bits}},
              {
                  mamba({shape_of(16, 80, 1, 128), {257, 33}}),
                  mamba(
                      {.shape = shape_of(16, 64, 2, 128), .lengths = {130, 1, 65}, .shared = true}),
                  decoding(shape_of(8, 80, 2, 128), {70, 3, 128}, 3, 2),
              }},
             {{{"mamba", takes::kernel}},
              {
                  mamba({damped(kSmall), {1}}),
                  mamba({kSmall, {31, 33, 257, 1, 64, 65, 128}}),
                  mamba({.shape = kSmall, .lengths = staircase(20), .keeps = false}),
                  mamba({.shape = kSmall, .lengths = {150, 1, 70, 33}, .shared = true}),
                  mamba({.shape = kSmall, .lengths = {2, 200}, .shared = true, .trained = false}),
                  mamba({clamped(kSmall), {200, 63}}),
                  mamba({kOdd, {3, 257, 31}}),
                  mamba({.shape = kOdd, .lengths = {64, 70, 2}, .shared = true, .keeps = false}),
                  mamba({.shape = damped(shape_of(32, 8, 2, 16, 2)),
                         .lengths = {4200},
                         .biased = false}),
                  decoding(kSmall, {1, 2, 64, 150}, 4, 3),
                  decoding(clamped(kOdd), {129, 1}, 2, 5),
              }},
             {{{"mamba", takes::reference}},
              {
                  mamba({kLongFilter, {257, 1, 33}}),
                  mamba({kLongFilter, staircase(12)}),
                  decoding(kLongFilter, {70, 3}, 2, 2),
              }},
         },
     .large = {
         mamba({.shape = kNano9B, .lengths = Lengths(4, 2048), .trained = false}),
         mamba({kNano9B, Lengths(4, 2048)}),
         mamba({.shape = kNano9B, .lengths = {8192}, .trained = false}),
         mamba({.shape = kNano9B, .lengths = staircase(127), .trained = false}),
         mamba({.shape = kNano30B, .lengths = Lengths(4, 2048), .trained = false}),
         mamba({.shape = kSuper, .lengths = Lengths(4, 2048), .trained = false}),
         decoding(kNano9B, {}, 64, 1),
     }});

}  // namespace

TEMPLATE_TEST_CASE("no bit of a sequence's Mamba depends on its neighbours", "", Cpu, Gpu) {
  Inputs in(TestType::open(Precision::automatic));
  const ops::MambaShape shape = GENERATE(kSmall, kOdd);
  INFO(describe(shape));
  check_neighbours_change_no_bit(
      [&](const Lengths& lengths) { return Trip(in, {shape, lengths}); });
}

TEST_CASE("Mamba's backward pass gives the same bits whether or not y was kept") {
  const at::TensorOptions options = Gpu::open(Precision::automatic);
  const auto results = [&](bool keeps) {
    Inputs in(options);
    return Trip(in, {.shape = kSmall, .lengths = {200, 70}, .keeps = keeps})();
  };
  const Results kept = results(true);
  const Results recomputed = results(false);
  for (std::size_t i = 0; i < kept.size(); ++i) {
    INFO(kept[i].name);
    CHECK(kept[i].tensor.equal(recomputed[i].tensor));
  }
}

TEMPLATE_TEST_CASE("Mamba's memory for one long segment does for any others", "", Cpu, Gpu) {
  const at::TensorOptions options = TestType::open(Precision::automatic);
  Inputs in(options);
  const Trip longest(in, {kSmall, {260}});
  Trip planned = longest;
  planned.batch = batch_of({260}, false, at::kMeta);
  planned.input = planned.input.to(at::kMeta);
  const Layout layout = lay_out(record_scratch([&] { planned(); }));
  const Tensor memory = at::empty({layout.size(0)}, options.dtype(at::kByte));
  const Arena arena({memory});
  for (const Lengths& lengths : {Lengths(260, 1), Lengths(4, 65), Lengths{63, 66, 1, 129}}) {
    const Trip trip(in, {kSmall, lengths});
    trip();
    const Tensor expected = trip.gradients.of_input.clone();
    memory.fill_(0xff);
    arena.run(layout, [&] { trip(); });
    CHECK(trip.gradients.of_input.equal(expected));
  }
}

TEST_CASE("a decoding step of Mamba can be captured") {
  Inputs in(Gpu::open(Precision::automatic));
  const Trip trip(in, {kSmall, {3}});
  const ops::RecurrentStates states = draw_states(in, kSmall.state_elements(), 3);
  const Tensor start = states.all.clone();
  const auto step = [&] { ops::mamba_step(trip.input, trip.mixer, states, trip.output); };
  const auto after_two = [&](const auto& take) {
    states.all.copy_(start);
    take();
    take();
    return std::pair(trip.output.clone(), states.all.clone());
  };
  const auto plain = after_two(step);
  const Graph graph(in.options().device(), step);
  const auto captured = after_two([&] { graph.run(); });
  CHECK(captured.first.equal(plain.first));
  CHECK(captured.second.equal(plain.second));
}

}  // namespace ftune
