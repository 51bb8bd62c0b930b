// Each family's processor. The defaults are those of its class in transformers.
#include <algorithm>
#include <limits>
#include <map>
#include <string_view>

#include "pictures/decode.hpp"
#include "pictures/processor.hpp"
#include "pictures/settings.hpp"
#include "support/config_json.hpp"

namespace ftune {
namespace {

using Colour = ProcessorSettings::Colour;
constexpr Colour kHalves{0.5F, 0.5F, 0.5F};
constexpr std::int32_t kLargestPatch = 256;
constexpr std::int32_t kLargestMerge = 16;

PictureProcessor qwen_processor(const ProcessorSettings& settings) {
  // Where both are given, the older key counts.
  std::vector<std::string> keys;
  const auto area = [&](const char* older, const char* newer, std::int32_t otherwise) {
    keys.emplace_back(older);
    if (!settings.has(older)) keys.emplace_back(newer);
    return settings.count(keys.back(), otherwise, std::numeric_limits<std::int32_t>::max());
  };
  const NativeResolution range{area("min_pixels", "size.shortest_edge", 56 * 56),
                               area("max_pixels", "size.longest_edge", 28 * 28 * 1280)};
  if (range.min_pixels > kMostPicturePixels)
    settings.refuse(settings.has(keys[0]) ? keys[0] : keys[1], "a size that a picture may have");
  settings.let_recipes_set(keys);
  return {.sizing = range,
          .patch = settings.count("patch_size", 14, kLargestPatch),
          .merge = settings.count("merge_size", 2, kLargestMerge),
          .frames = settings.count("temporal_patch_size", 2, kLargestMerge),
          .order = PatchOrder::merged,
          .mean = {0.48145466F, 0.4578275F, 0.40821073F},
          .deviation = {0.26862954F, 0.26130258F, 0.27577711F},
          .mark = "<|image_pad|>",
          .placeholder = "<|image_pad|>",
          .opening = "<|vision_start|>",
          .closing = "<|vision_end|>"};
}

PictureProcessor gemma3_processor(const ProcessorSettings& settings) {
  settings.let_recipes_set({});
  if (settings.flag("do_pan_and_scan", false))
    settings.refuse("do_pan_and_scan", "false, since ftune doesn't pan and scan");
  const PictureSize size{settings.count("size.height", 224), settings.count("size.width", 224)};
  const std::int32_t tokens = settings.count("processor.image_seq_length",
                                             settings.count("config.mm_tokens_per_image", 256));
  return {.sizing = FixedResolution{size, tokens},
          .filter = Filter::bilinear,
          .patch = settings.count("config.vision_config.patch_size", 16, size.height),
          .mean = kHalves,
          .deviation = kHalves,
          .mark = "<start_of_image>",
          .placeholder = "<image_soft_token>",
          .opening = "<start_of_image>",
          .closing = "<end_of_image>"};
}

PictureProcessor gemma4_processor(const ProcessorSettings& settings) {
  settings.let_recipes_set({"max_soft_tokens"});
  const std::int32_t tokens = settings.count("max_soft_tokens", 280);
  constexpr std::array budgets{70, 140, 280, 560, 1120};
  if (std::ranges::count(budgets, tokens) == 0)
    settings.refuse("max_soft_tokens", "70, 140, 280, 560 or 1120");
  return {.sizing = TokenBudget{tokens},
          .patch = settings.count("patch_size", 16, kLargestPatch),
          .merge = settings.count("pooling_kernel_size", 3, kLargestMerge),
          .order = PatchOrder::channels_last,
          .mark = "<|image|>",
          .placeholder = "<|image|>",
          .opening = "<|image>",
          .closing = "<image|>"};
}

PictureProcessor smolvlm_processor(const ProcessorSettings& settings) {
  settings.let_recipes_set({"size.longest_edge", "do_image_splitting"});
  const std::int32_t tile = settings.count("max_image_size.longest_edge", 364);
  const std::int32_t patch = settings.count("config.vision_config.patch_size", 32, tile);
  const std::int32_t side = tile / patch / settings.count("config.scale_factor", 2, tile / patch);
  return {.sizing = Tiling{.longest_edge = settings.count("size.longest_edge", 4 * 364),
                           .tile = tile,
                           .tokens = settings.count("processor.image_seq_len", side * side),
                           .splits = settings.flag("do_image_splitting", true)},
          .filter = Filter::lanczos,
          .patch = patch,
          .mean = kHalves,
          .deviation = kHalves,
          .mark = "<image>",
          .placeholder = "<image>",
          .opening = "<fake_token_around_image>",
          .closing = "<fake_token_around_image>"};
}

void read_levels(const ProcessorSettings& settings, PictureProcessor& processor) {
  if (!settings.flag("do_resize", true))
    settings.refuse("do_resize", "true, since ftune always resizes pictures");
  processor.filter =
      static_cast<Filter>(settings.count("resample", static_cast<int>(processor.filter), 3));
  processor.rescale = settings.flag("do_rescale", true)
                          ? settings.positive("rescale_factor", processor.rescale)
                          : 1.0;
  const bool normalizes = settings.flag("do_normalize", processor.mean != Colour{0, 0, 0});
  processor.mean = normalizes ? settings.colour("image_mean", processor.mean) : Colour{0, 0, 0};
  processor.deviation =
      normalizes ? settings.colour("image_std", processor.deviation) : Colour{1, 1, 1};
  if (std::ranges::min(processor.deviation) <= 0) settings.refuse("image_std", "positive numbers");
}

}  // namespace

std::optional<PictureProcessor> read_picture_processor(const Path& model_folder,
                                                       std::string_view processor_args) {
  static const std::map<std::string, PictureProcessor (*)(const ProcessorSettings&)> families{
      {"qwen3_5", qwen_processor},     {"qwen3_5_moe", qwen_processor},
      {"qwen3_vl", qwen_processor},    {"qwen3_vl_moe", qwen_processor},
      {"gemma3", gemma3_processor},    {"gemma4", gemma4_processor},
      {"idefics3", smolvlm_processor}, {"smolvlm", smolvlm_processor}};
  const Json config = read_config_json(model_folder / "config.json");
  if (!config.is_object() || config.value("vision_config", Json()).is_null()) return std::nullopt;
  const Json type = config.value("model_type", Json());
  const auto family = families.find(type.is_string() ? type.get<std::string>() : "");
  if (family == families.end()) return std::nullopt;
  const ProcessorSettings settings(model_folder, config, Json::parse(processor_args));
  PictureProcessor processor = family->second(settings);
  read_levels(settings, processor);
  return processor;
}

}  // namespace ftune
