#include <algorithm>
#include <bit>
#include <cmath>
#include <vector>

#include <catch2/catch_template_test_macros.hpp>

#include "kernels/code_lookup.hpp"
#include "optim/guarded_adamw.hpp"
#include "tests/devices.hpp"
#include "tests/ops/cases.hpp"

namespace ftune {
namespace {

optim::TrainedTensor draw_tensor(at::TensorOptions options) {
  const Tensor value = Inputs(options).matrix(17, 257);
  const Tensor master = value.to(at::kFloat).contiguous();
  return {"w", value, master, master.new_zeros(master.sizes()), true, true};
}

// One tensor with 8-bit moments.
struct Training {
  explicit Training(at::TensorOptions options) : tensor(draw_tensor(options)), adamw({tensor}) {}

  // The gradient is the weight times `slope`.
  optim::Verdict step(double slope = 1, double loss = 1, double rate = 1e-3) const {
    tensor.gradient.copy_(tensor.master * slope * adamw.loss_scale());
    return adamw.update({rate, 0.9, 0.999, 1e-8, 0}, 1,
                        tensor.master.new_full({}, loss, at::kDouble));
  }

  float scale() const { return adamw.loss_scale().item<float>(); }

  std::vector<Tensor> everything() const {
    std::vector<Tensor> parts{tensor.value, tensor.master};
    for (const NamedTensor& part : adamw.state()) parts.push_back(part.tensor);
    return parts;
  }

  void copy_from(const Training& other) const {
    for (std::size_t i = 0; const Tensor& part : everything()) part.copy_(other.everything()[i++]);
  }

  bool equals(const Training& other) const {
    return std::ranges::equal(everything(), other.everything(),
                              [](const Tensor& a, const Tensor& b) { return a.equal(b); });
  }

  optim::TrainedTensor tensor;
  optim::GuardedAdamW adamw;
};

bool is_set(const Tensor& flag) { return flag.item<double>() == 1; }

// The op's own fp16, which needs no support from the processor.
template <typename Device>
at::TensorOptions fp16_on() {
  return Device::open(Precision::fp32).dtype(at::kHalf);
}

}  // namespace

TEMPLATE_TEST_CASE("AdamW resumes exactly from its state, which faults don't touch", "", Cpu, Gpu) {
  const Training whole(fp16_on<TestType>());
  const Training resumed(fp16_on<TestType>());
  for (const double slope : {1.0, double{INFINITY}, -3.0}) whole.step(slope);
  resumed.copy_from(whole);

  // A loss that isn't finite, and a step beyond 65,504.
  for (const optim::Verdict& fault : {resumed.step(NAN, NAN), resumed.step(1, 1, 1e7)}) {
    CHECK_FALSE(is_set(fault.applied));
    CHECK_FALSE(is_set(fault.lowered_scale));
  }
  CHECK(resumed.equals(whole));
  CHECK(is_set(whole.step().applied));
  CHECK_FALSE(resumed.equals(whole));
  resumed.step();
  CHECK(resumed.equals(whole));
}

TEMPLATE_TEST_CASE("the loss scale halves on overflow and doubles after 200 steps", "", Cpu, Gpu) {
  const Training training(fp16_on<TestType>());
  const auto good_steps = [&](int count) {
    for (int i = 0; i < count; ++i) training.step();
  };
  good_steps(150);
  CHECK(training.scale() == 0x1p14F);
  CHECK(is_set(training.step(INFINITY).lowered_scale));
  good_steps(199);
  CHECK(training.scale() == 0x1p13F);
  good_steps(1);
  CHECK(training.scale() == 0x1p14F);
  good_steps(600);
  CHECK(training.scale() == 0x1p16F);

  for (int overflow = 0; overflow < 18; ++overflow) {
    const optim::Verdict verdict = training.step(NAN);
    CHECK_FALSE(is_set(verdict.applied));
    CHECK(is_set(verdict.lowered_scale) == (overflow < 16));
  }
  CHECK(training.scale() == 1);
}

TEMPLATE_TEST_CASE("bf16 has no loss scale", "", Cpu, Gpu) {
  const Training training(TestType::open(Precision::bf16));
  CHECK_FALSE(is_set(training.step(INFINITY).lowered_scale));
  CHECK(training.scale() == 1);
}

TEST_CASE("AdamW's kernel looks up the codes that a search finds") {
  const auto differences = [](const auto& lookup, const kernels::DynamicBook& book, float sign) {
    std::vector<float> edges(book.splits.begin(), book.splits.end());
    for (std::uint32_t bits = 0; bits <= 0x40000000; bits += 1U << 15U)
      edges.push_back(std::bit_cast<float>(bits));
    int count = 0;
    for (const float edge : edges) {
      const float size = std::abs(edge);
      for (const float near : {std::nextafter(size, 0.0F), size, std::nextafter(size, 3.0F)})
        count += lookup.code_of(sign * near) == book.nearest_of_same_sign(sign * near) ? 0 : 1;
    }
    return count;
  };
  using kernels::CodeLookup, kernels::kSignedBook, kernels::kUnsignedBook;
  CHECK(differences(CodeLookup<false>::of(kUnsignedBook), kUnsignedBook, 1) == 0);
  CHECK(differences(CodeLookup<true>::of(kSignedBook), kSignedBook, 1) == 0);
  CHECK(differences(CodeLookup<true>::of(kSignedBook), kSignedBook, -1) == 0);
}

TEST_CASE("AdamW knows the size of its moments beforehand") {
  for (const std::int64_t elements : {4095, 4096, 4097}) {
    for (const bool eight_bit : {false, true}) {
      const Tensor value = Inputs(at::kFloat).vector(elements);
      std::int64_t bytes = 0;
      for (const auto& [name, part, shard] :
           optim::GuardedAdamW({{"w", value, value, value.clone(), false, eight_bit}}).state()) {
        if (name.ends_with("/w")) bytes += part.numel() * part.element_size();
      }
      CHECK(bytes == optim::AdamW::state_bytes({.value = value, .eight_bit = eight_bit}));
      CHECK((bytes < 3 * elements) == (eight_bit && elements >= 4096));
    }
  }
}

}  // namespace ftune
