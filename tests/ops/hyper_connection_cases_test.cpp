#include <fmt/format.h>

#include "ops/hyper_connection.hpp"
#include "ops/rows.hpp"
#include "tests/ops/cases.hpp"

namespace ftune {
namespace {

using std::int64_t;

struct Streams {
  int64_t rows;
  int64_t count;
  int64_t width;
  bool wide = false;  // Whether they are in fp32 beside weights in fp16.

  Tensor widened(const Tensor& tensor) const {
    return wide && tensor.scalar_type() == at::kHalf ? tensor.to(at::kFloat) : tensor;
  }
  std::string name(std::string_view op) const {
    return fmt::format("{} {}x{}x{} wide={}", op, rows, count, width, wide);
  }
};

Case mix(const Streams& streams) {
  return {streams.name("mix_streams"), [=](Inputs& in) -> Run {
            const auto [rows, count, width, wide] = streams;
            return
                [normed = in.matrix(rows, count * width), gates = in.matrix(rows, count * width, 4),
                 mixed = streams.widened(in.output(rows, width)), copy = in.output(rows, width),
                 d = ops::MixGradients{in.matrix(rows, width), in.output(rows, count * width),
                                       in.output(rows, count * width)}] {
                  ops::mix_streams(normed, gates, mixed);
                  ops::mix_streams_backward(normed, gates, d);
                  if (copy.size(1) % 8 == 0) ops::copy_rows(copy, mixed);
                  return Results{{"mixed", mixed},
                                 {"copy", copy.size(1) % 8 == 0 ? copy : Tensor()},
                                 {"dnormed", d.of_normed},
                                 {"dgates", d.of_gates}};
                };
          }};
}

Case inject(const Streams& streams) {
  return {streams.name("inject"), [=](Inputs& in) -> Run {
            const auto [rows, count, width, wide] = streams;
            return [x = streams.widened(in.matrix(rows, count * width)),
                    branch = streams.widened(in.matrix(rows, width)),
                    logits = in.matrix(rows, count, 4).to(at::kFloat).contiguous(),
                    d = ops::InjectGradients{in.matrix(rows, count * width), in.output(rows, width),
                                             in.output(rows, count)}] {
              ops::inject_backward(branch, logits, d);
              return Results{{"y", ops::inject(x, branch, logits)},
                             {"dbranch", d.of_branch},
                             {"dlogits", d.of_logits}};
            };
          }};
}

const Cases cases(
    {.awkward = {{{{"mix_streams", takes::kernel}},
                  {mix({1, 2, 8}), mix({33, 4, 2560}), mix({31, 3, 72, /*wide=*/true})}},
                 {{{"inject", takes::kernel}},
                  {inject({1, 2, 8}), inject({33, 4, 2560}), inject({31, 3, 72, /*wide=*/true})}},
                 {{{"mix_streams", takes::reference}}, {mix({257, 4, 333})}},
                 {{{"inject", takes::reference}}, {inject({257, 4, 333})}}},
     .large = {mix({8192, 4, 2048}), inject({8192, 4, 2048})}});

}  // namespace
}  // namespace ftune
