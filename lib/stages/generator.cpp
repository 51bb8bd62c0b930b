#include "stages/generator.hpp"

#include <algorithm>
#include <utility>

#include <ATen/ops/empty.h>

#include "support/error.hpp"
#include "support/strings.hpp"
#include "tensor/device.hpp"

namespace ftune {

Generator::Generator(Model model, const ModelSource& source, const Tokenizer& tokenizer,
                     Sampling sampling, std::int64_t seed)
    : model_(std::move(model)),
      meta_model_(make_meta_model(source, model_.head.weight.scalar_type(), Purpose::inference)
                      .split_like(model_.partitions())),
      tokenizer_(&tokenizer),
      sampling_(std::move(sampling)),
      key_(RandomKey(seed).with("sampling")) {
  sampling_.stop_ids = source.stop_ids;
  if (const auto eos = tokenizer.eos()) sampling_.stop_ids.push_back(*eos);
}

Request Generator::ask(std::vector<TokenId> prompt) {
  if (const TokenId id = std::ranges::max(prompt); id >= model_.description.vocabulary) {
    throw InputError(
        "the prompt has the token {}, which the model's vocabulary of {} lacks. Check "
        "that the tokenizer is this model's",
        tokenizer_->piece(id), model_.description.vocabulary);
  }
  return {.prompt = std::move(prompt), .key = key_.with(asked_++)};
}

std::vector<Played> Generator::reply(std::span<const PromptRow> rows, const Listener& listener) {
  std::vector<Request> requests;
  for (const PromptRow& row : rows) requests.emplace_back(ask(row.ids)).pictures = row.pictures;
  const RolloutShape shape = shape_of(requests);
  Rollout rollout(model_, meta_model_, shape, memory_for(shape), tokenizer_);
  return play(rollout, requests, sampling_, {}, listener);
}

std::vector<Played> Generator::reply(const Agent& agent, std::vector<tools::Opening> openings,
                                     const Episodes::Witness& witness) {
  const std::size_t count = openings.size();
  for (std::size_t i = 0; i < count; ++i) openings[i].group = key_.with(asked_ + i);
  Episodes episodes(agent, std::move(openings),
                    {.max_tokens = sampling_.max_new_tokens, .witness = witness});
  std::vector<Request> requests;
  while (requests.size() < count)
    requests.push_back(ask(episodes[std::ssize(requests)].prompt_ids));
  RolloutShape shape = shape_of(requests);
  shape.has_partner = true;
  Rollout rollout(model_, meta_model_, shape, memory_for(shape), tokenizer_);
  return play(rollout, episodes, requests, sampling_, {});
}

RolloutShape Generator::shape_of(std::span<const Request> requests) const {
  const std::int64_t most_together = model_.device().is_cuda() ? 64 : 16;
  RolloutShape shape{.most_sequences = std::min(std::ssize(requests), most_together),
                     .longest_completion = sampling_.max_new_tokens};
  for (const Request& request : requests)
    shape.longest_prompt = std::max(shape.longest_prompt, std::ssize(request.prompt));
  return shape;
}

// Half of what there is leaves room for the libraries, and on the host for the weights.
std::vector<Tensor> Generator::memory_for(const RolloutShape& shape) const {
  const std::vector<Partition>& partitions = model_.partitions();
  const Footprint footprint(meta_model_, shape);
  std::vector<std::int64_t> rooms;
  for (const std::int64_t least : footprint.shares(footprint.least_pages)) {
    const at::Device device = partitions[rooms.size()].device;
    const std::int64_t available = (device.is_cuda() ? free_memory(device) : total_memory(device)) /
                                   std::ranges::count(partitions, device, &Partition::device);
    if (least > available) {
      throw InputError(
          "a prompt of {} tokens and a reply of {} need {} of memory, but there is {}. Lower "
          "--max_new_tokens, or shorten the prompt",
          human_count(shape.longest_prompt), human_count(shape.longest_completion),
          human_bytes(least), human_bytes(available));
    }
    rooms.push_back(available / 2);
  }
  std::vector<Tensor> memory;
  for (const std::int64_t bytes : footprint.shares(footprint.pages_within(rooms)))
    memory.push_back(
        at::empty({bytes}, at::dtype(at::kByte).device(partitions[memory.size()].device)));
  return memory;
}

}  // namespace ftune
