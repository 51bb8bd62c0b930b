// One table of cases for every op. A case runs on any device, in either type, on the same numbers.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "ops/trace.hpp"
#include "support/random.hpp"
#include "tensor/tensor.hpp"

namespace ftune {

// Draws a case's inputs. Every number is exact in bf16 and in fp16, so all runs of a case start
// alike.
class Inputs {
 public:
  // Gives a contiguous matrix of this shape, uninitialised.
  using Allocator = std::function<Tensor(at::IntArrayRef, const at::TensorOptions&)>;

  explicit Inputs(at::TensorOptions options, Allocator allocate = scratch)
      : options_(options), allocate_(std::move(allocate)) {}

  const at::TensorOptions& options() const { return options_; }

  // In ±`bound`. Rows are further apart than they are wide, with NaN between them.
  Tensor matrix(std::int64_t rows, std::int64_t columns, double bound = 1);
  Tensor vector(std::int64_t size) { return matrix(1, size).squeeze(0).contiguous(); }
  // Laid out like `matrix`, and all NaN, so that an element that isn't written shows.
  Tensor output(std::int64_t rows, std::int64_t columns) const;
  // Contiguous fp32, and not zero, so that overwriting instead of adding shows.
  Tensor accumulator(at::IntArrayRef shape);
  // int64, in [0, bound), with both ends among them.
  Tensor integers(std::int64_t count, std::int64_t bound);

 private:
  at::TensorOptions options_;
  Allocator allocate_;
  RandomKey key_{1};
};

// Runs an op forward and backward, and returns all that it computed.
using Results = std::vector<NamedTensor>;
using Run = std::function<Results()>;

struct Case {
  std::string name;
  std::function<Run(Inputs&)> prepare;
};

// What the choice of a path depends on, besides a case's shapes.
struct Card {
  at::ScalarType type;
  int capability;
};
using Expectation = ops::CodePath (*)(Card);

// The usual expectations. In fp32, the last two are the reference.
namespace takes {
ops::CodePath kernel(Card card);
ops::CodePath reference(Card card);
ops::CodePath kernel_in_16_bits(Card card);
ops::CodePath hopper_in_16_bits(Card card);  // On other cards, the kernel for every card.
}  // namespace takes

// Each of the cases must run each of these ops, on that path and no other. Any op that isn't named
// must run its kernel.
struct CasesOnPaths {
  std::map<std::string_view, Expectation> paths;
  std::vector<Case> cases;
};

struct Table {
  std::vector<CasesOnPaths> awkward;  // Small, for agreement.
  std::vector<Case> large;            // The sizes of an 8B model on 8,192 tokens, for timing.
};

// A file adds its rows to the table by defining one of these.
struct Cases {
  explicit Cases(const Table& rows);
  static Table& all();
};

}  // namespace ftune
