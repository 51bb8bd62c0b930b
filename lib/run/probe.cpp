#include "run/probe.hpp"

#include <algorithm>
#include <cmath>
#include <iterator>

#include "checkpoint/record.hpp"
#include "data/prompt.hpp"
#include "engine/passes.hpp"
#include "setup/setup.hpp"
#include "support/error.hpp"
#include "tensor/device.hpp"
#include "weights/safetensors.hpp"

namespace ftune {
namespace {

// No more than the smallest tile and loss chunk, so that the logits don't depend on the plan.
constexpr std::int64_t kMostTokens = 240;
constexpr std::int64_t kMostTargets = 16;

constexpr std::string_view kQuestion = "Tell me about yourself, and what two and three make.";
constexpr std::string_view kReply = "I am a language model, and two and three make 5.";

// Not from either end of the vocabulary, where the tokens are that were never trained.
std::vector<std::int32_t> random_ids(std::int64_t vocabulary) {
  const RandomKey key = RandomKey().with("probe");
  std::vector<std::int32_t> ids(2 * kMostTargets);
  for (std::size_t i = 0; i < ids.size(); ++i)
    ids[i] = static_cast<std::int32_t>(vocabulary / 4 + key.bits(i) % (vocabulary / 4 + 1));
  return ids;
}

std::vector<std::int32_t> made_up_ids(const Setup& setup) {
  const Datasets& data = setup.data;
  const std::int64_t vocabulary = setup.source.description.vocabulary;
  if (!data.chat_template && data.special_ids.empty()) return random_ids(vocabulary);
  try {
    const DatasetRecipe wording{.chat_template = data.chat_template.value_or("none"),
                                .template_args = data.template_args};
    const Prompter prompter(setup.source.text_folder, wording, setup.started);
    std::vector<std::int32_t> ids = prompter.encode(kQuestion);
    std::ranges::copy(prompter.tokenizer().encode(kReply, Tokenizer::Specials::none).ids,
                      std::back_inserter(ids));
    std::erase_if(ids, [&](std::int32_t id) { return id >= vocabulary; });
    return ids;
  } catch (const InputError&) {
    return random_ids(vocabulary);  // A template may insist on what only the run's rows have.
  }
}

}  // namespace

Example probe_example(const Setup& setup) {
  const std::vector<std::int32_t> ids = made_up_ids(setup);
  // The plan has room for the longest example, and with rollouts for a completion after it.
  const std::int64_t room = std::max<std::int64_t>(2, setup.data.train.longest());
  const std::int64_t length = std::min({std::ssize(ids), room, kMostTokens});
  Example example{{ids.end() - length, ids.end()}, std::vector<std::uint8_t>(length)};
  std::fill_n(example.is_target.rbegin(), std::min(kMostTargets, length - 1), 1);
  return example;
}

OutputFile probe_file(const Probe& probe) {
  return {.name = std::string(kProbeFile),
          .tensors = {{"ids", upload(probe.example.ids, at::kCPU).to(at::kLong)},
                      {"is_target", upload(probe.example.is_target, at::kCPU)},
                      {"logits", probe.logits}}};
}

Probe read_probe(const Path& checkpoint) {
  const TensorFiles file(checkpoint / kProbeFile);
  const Tensor ids = file.view("ids");
  const Tensor is_target = file.view("is_target");
  Probe probe{.logits = file.view("logits").clone()};
  for (std::int64_t i = 0; i < ids.numel(); ++i) {
    probe.example.ids.push_back(ids[i].item<std::int32_t>());
    probe.example.is_target.push_back(is_target[i].item<std::uint8_t>());
  }
  return probe;
}

Tensor probe_logits(const Model& model, const Example& example) {
  const Batch batch = pack({&example, 1}, model.device());
  return passes::logits(model, batch, {.tile = batch.tokens()}).cpu();
}

double largest_kl(const Tensor& reference, const Tensor& other) {
  if (!(reference.isfinite() & other.isfinite()).all().item<bool>()) return NAN;
  const Tensor p = reference.to(at::kDouble).log_softmax(1);
  const Tensor q = other.to(at::kDouble).log_softmax(1);
  // For logits that all but agree, rounding can take the sum below zero.
  return (p.exp() * (p - q)).sum(1).abs().max().item<double>();
}

}  // namespace ftune
