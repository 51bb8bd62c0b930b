#include <numeric>

#include <catch2/catch_template_test_macros.hpp>
#include <fmt/format.h>

#include "ops/short_convolution.hpp"
#include "tests/devices.hpp"
#include "tests/ops/recurrent_cases.hpp"

namespace ftune {
namespace {

using std::int64_t;

struct ConvolutionSetting {
  int64_t width;
  int64_t taps;
  Lengths lengths;
  bool bias = false;
  bool shared = false;
};

struct ConvolutionTrip {
  ConvolutionTrip(Inputs& in, const ConvolutionSetting& setting)
      : batch(batch_of(setting.lengths, setting.shared, in.options().device())),
        mixer{in.vector(setting.width * setting.taps).view({-1, 1, setting.taps}),
              setting.bias ? in.vector(setting.width) : Tensor(),
              in.accumulator({setting.width, 1, setting.taps}),
              setting.bias ? in.accumulator({setting.width}) : Tensor()},
        input(in.matrix(batch.tokens(), 3 * setting.width, 2)),
        output(in.output(batch.tokens(), setting.width)),
        again(in.output(batch.tokens(), setting.width)),
        gradients{in.matrix(batch.tokens(), setting.width),
                  in.output(batch.tokens(), 3 * setting.width)} {}

  Results operator()() const {
    ops::short_convolution(input, mixer, batch, output);
    ops::short_convolution_backward(input, mixer, batch, gradients, again);
    return {{"y", output},
            {"y again", again},
            {"dx", gradients.of_input},
            {"dfilter", mixer.filter_gradient},
            {"dbias", mixer.bias_gradient}};
  }

  Batch batch;
  ops::ShortConvolution mixer;
  Tensor input;
  Tensor output;
  Tensor again;
  ops::MixerGradients gradients;
};

Case convolution(const ConvolutionSetting& setting) {
  return {fmt::format("short convolution {}x{} in {} segments, taps={} bias={} shared={}",
                      std::reduce(setting.lengths.begin(), setting.lengths.end()), setting.width,
                      setting.lengths.size(), setting.taps, setting.bias, setting.shared),
          [=](Inputs& in) -> Run { return ConvolutionTrip(in, setting); }};
}

// The setting's prompts, and then `steps` more tokens for each.
Case decoding(const ConvolutionSetting& setting, int64_t steps) {
  const int64_t sequences = std::ssize(setting.lengths);
  return {fmt::format("short convolution decoding {}x{}x{}, taps={}", sequences, steps,
                      setting.width, setting.taps),
          [=](Inputs& in) -> Run {
            return [=, prompt = ConvolutionTrip(in, setting),
                    states = draw_states(in, (setting.taps - 1) * setting.width, sequences),
                    input = in.matrix(steps * sequences, 3 * setting.width, 2),
                    output = in.output(steps * sequences, setting.width)] {
              ops::short_convolution(prompt.input, prompt.mixer, prompt.batch, prompt.output,
                                     states);
              for_each_tile(steps * sequences, sequences, [&](Tile rows) {
                ops::short_convolution_step(rows.of(input), prompt.mixer, states, rows.of(output));
              });
              return Results{{"y", output}, {"states", states.all}};
            };
          }};
}

const Cases cases(
    {.awkward = {{{{"short_convolution", takes::kernel}},
                  {
                      convolution({8, 2, {1}}),
                      convolution({520, 3, {31, 33, 257, 1, 64, 65}}),
                      convolution({64, 4, staircase(9), /*bias=*/true}),
                      convolution({64, 3, {150, 1, 70, 33}, /*bias=*/true, /*shared=*/true}),
                      decoding({136, 3, {1, 2, 64, 150}, /*bias=*/true}, 3),
                  }},
                 {{{"short_convolution", takes::reference}},
                  {
                      convolution({512, 7, {257, 1, 33}}),
                      decoding({333, 3, {70, 3}}, 2),
                  }}},
     .large = {convolution({2048, 3, Lengths(4, 2048)})}});

}  // namespace

TEMPLATE_TEST_CASE("no bit of a sequence's short convolution depends on its neighbours", "", Cpu,
                   Gpu) {
  Inputs in(TestType::open(Precision::automatic));
  check_neighbours_change_no_bit(
      [&](const Lengths& lengths) { return ConvolutionTrip(in, {64, 3, lengths}); });
}

}  // namespace ftune
