#include "plan/plan.hpp"

#include <algorithm>
#include <limits>

#include "support/error.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

struct Sizes {
  std::int64_t tokens;  // Beyond this, a larger micro-batch takes more memory and is no faster.
  std::int64_t loss_chunk;
  std::int64_t reserve;  // For the CUDA context, libraries' workspaces and the allocator's slack.
};

constexpr Sizes kGpu{.tokens = 8192, .loss_chunk = 2048, .reserve = std::int64_t{3} << 29};
constexpr Sizes kCpu{.tokens = 1024, .loss_chunk = 256, .reserve = std::int64_t{1} << 30};

}  // namespace

Plan make_plan(const PlanRequest& request) {
  const Sizes sizes = request.on_gpu ? kGpu : kCpu;
  const Footprint& footprint = request.footprint;
  const std::int64_t fixed =
      sizes.reserve + footprint.state + footprint.logits_per_target * sizes.loss_chunk;
  const std::int64_t per_token = footprint.saved_per_token + footprint.working_per_token;
  const std::int64_t fitting = (request.memory - fixed) / per_token;

  if (fitting < request.longest_example) {
    throw InputError(
        "training needs {}: {} for the model and its optimizer, and the rest for an example of {} "
        "tokens. The {} has {}. {}",
        human_bytes(fixed + per_token * request.longest_example), human_bytes(footprint.state),
        human_count(request.longest_example), request.on_gpu ? "GPU" : "host",
        human_bytes(request.memory),
        fitting > 1 ? fmt::format("With model.max_seq_length: {} it would fit", fitting)
                    : "Choose a smaller model, or LoRA if this trains all weights");
  }
  return {.most_tokens = std::clamp(sizes.tokens, request.longest_example, fitting),
          .most_examples = request.most_examples.value_or(std::numeric_limits<std::int32_t>::max()),
          .loss_chunk = sizes.loss_chunk};
}

std::vector<MicroBatch> cut(std::span<const std::int64_t> lengths, const Plan& plan) {
  std::vector<MicroBatch> batches;
  std::int64_t tokens = 0;
  for (std::int64_t i = 0; i < std::ssize(lengths); ++i) {
    if (batches.empty() || batches.back().count == plan.most_examples ||
        tokens + lengths[i] > plan.most_tokens) {
      batches.push_back({.first = i});
      tokens = 0;
    }
    ++batches.back().count;
    tokens += lengths[i];
  }
  return batches;
}

}  // namespace ftune
