#include "run/probe.hpp"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <utility>

#include "checkpoint/record.hpp"
#include "data/prompt.hpp"
#include "engine/passes.hpp"
#include "pictures/decode.hpp"
#include "pictures/test_card.hpp"
#include "setup/setup.hpp"
#include "support/error.hpp"
#include "support/hash.hpp"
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

Picture probe_picture(const std::string& file, std::vector<PictureView> views) {
  return {.digest = Hash().add(file).hex(),
          .name = "the probe's picture",
          .bytes = file,
          .size = check_picture(file),
          .begin = views.front().first_token - 1,
          .end = views.back().first_token + views.back().token_count + 1,
          .views = std::move(views)};
}

// A small one, unless the processor makes more of that than of a picture that the plan has room
// for.
PictureSize size_of_test_card(const Dataset& rows, const PictureProcessor& processor) {
  constexpr PictureSize kSmall{48, 64};
  std::int64_t row = 0;
  while (rows[row].pictures.empty()) ++row;
  const Picture known = rows[row].pictures.front();
  const Picture small{.views = processor.layout(kSmall).views};
  return small.token_count() <= known.token_count() ? kSmall : known.size;
}

// A test card's tokens, and the picture as it is once they follow an example's first id.
Example test_card_example(const Setup& setup, const Dataset& rows) {
  const PictureProcessor& processor = setup.data.pictures.value();
  const Tokenizer tokenizer = Tokenizer::load(setup.source.text_folder);
  const PictureSize size = size_of_test_card(rows, processor);
  std::vector<PictureView> views = processor.layout(size).views;
  Example card;
  for (PictureView& view : views) {
    card.ids.push_back(tokenizer.find(processor.opening).value());
    view.first_token = 1 + static_cast<std::int32_t>(card.ids.size());
    card.ids.insert(card.ids.end(), view.token_count,
                    tokenizer.find(processor.placeholder).value());
  }
  card.ids.push_back(tokenizer.find(processor.closing).value());
  card.pictures = {probe_picture(test_card(size), std::move(views))};
  return card;
}

// A picture is stored as its file, and a row of four numbers for each view.
std::vector<OutputTensor> picture_tensors(const Picture& picture) {
  const std::string& file = picture.bytes;
  std::vector<std::int64_t> views;
  for (const auto& [size, first_token, token_count] : picture.views)
    views.insert(views.end(), {size.height, size.width, first_token, token_count});
  return {{"picture", upload(std::vector<std::uint8_t>(file.begin(), file.end()), at::kCPU)},
          {"views", upload(views, at::kCPU).view({-1, 4})}};
}

Picture stored_picture(const TensorFiles& file) {
  std::vector<PictureView> views;
  for (const Tensor& row : file.view("views").unbind()) {
    const auto number = [&](std::int64_t i) { return row[i].item<std::int32_t>(); };
    views.push_back({{number(0), number(1)}, number(2), number(3)});
  }
  const Tensor bytes = file.view("picture");
  return probe_picture({static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes()},
                       std::move(views));
}

}  // namespace

Example probe_example(const Setup& setup) {
  const std::vector<std::int32_t> ids = made_up_ids(setup);
  const Datasets& data = setup.data;
  const bool only_validation_sees =
      data.train.picture_count() == 0 && data.validation && data.validation->picture_count() > 0;
  const Dataset& rows = only_validation_sees ? *data.validation : data.train;
  const Example card = rows.picture_count() > 0 ? test_card_example(setup, rows) : Example();
  // The plan has room for the longest example, and with rollouts for a completion after it.
  const std::int64_t room = std::max<std::int64_t>(2, rows.longest() - std::ssize(card.ids));
  const std::int64_t length = std::min({std::ssize(ids), room, kMostTokens});
  Example example{.ids = {ids.end() - length, ids.end()}, .pictures = card.pictures};
  example.ids.insert(example.ids.begin() + 1, card.ids.begin(), card.ids.end());
  example.is_target.resize(example.ids.size());
  std::fill_n(example.is_target.rbegin(), std::min(kMostTargets, length - 1), 1);
  return example;
}

ModelSource ready_for(const Example& example, ModelSource source, const ModelSource& trained) {
  for (const Picture& picture : example.pictures) {
    const ResultSettings settings = trained.inheritance.settings.value_or(ResultSettings());
    const PictureTokens tokens(trained.base_folder, settings.processor_args);
    source.see_pictures(tokens.processor(), picture.views.front().size.area());
  }
  return source;
}

Example without_pictures(Example example) {
  for (const Picture& picture : std::exchange(example.pictures, {})) {
    const auto cut = [&](auto& values) {
      values.erase(values.begin() + picture.begin, values.begin() + picture.end);
    };
    cut(example.ids);
    cut(example.is_target);
  }
  return example;
}

OutputFile probe_file(const Probe& probe) {
  OutputFile file{.name = std::string(kProbeFile),
                  .tensors = {{"ids", upload(probe.example.ids, at::kCPU).to(at::kLong)},
                              {"is_target", upload(probe.example.is_target, at::kCPU)},
                              {"logits", probe.logits}}};
  for (const Picture& picture : probe.example.pictures)
    std::ranges::copy(picture_tensors(picture), std::back_inserter(file.tensors));
  return file;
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
  if (file.contains("picture")) probe.example.pictures = {stored_picture(file)};
  return probe;
}

Tensor probe_logits(const Model& model, const Example& example, std::optional<std::int64_t> tile) {
  const Batch batch = pack({&example, 1}, model.device());
  return passes::logits(model, batch, {.tile = tile.value_or(batch.tokens())}).cpu();
}

double largest_kl(const Tensor& reference, const Tensor& other) {
  if (!(reference.isfinite() & other.isfinite()).all().item<bool>()) return NAN;
  const Tensor p = reference.to(at::kDouble).log_softmax(1);
  const Tensor q = other.to(at::kDouble).log_softmax(1);
  // For logits that all but agree, rounding can take the sum below zero.
  return (p.exp() * (p - q)).sum(1).abs().max().item<double>();
}

}  // namespace ftune
