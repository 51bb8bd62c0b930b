// Each family's processor. The defaults are those of its class in transformers.
#include <algorithm>
#include <map>
#include <string_view>

#include "pictures/processor.hpp"
#include "support/config_json.hpp"
#include "support/error.hpp"

namespace ftune {
namespace {

using Colour = std::array<float, 3>;
constexpr Colour kHalves{0.5F, 0.5F, 0.5F};

// Keys may be paths, as in "size/height". Null stands for the default.
class ProcessorSettings {
 public:
  ProcessorSettings(const Path& folder, const Json& model_config, const Json& overrides) {
    if (const Path file = folder / "processor_config.json"; exists(file))
      values_ = read_config_json(file);
    const Json own = values_.contains("image_processor")
                         ? Json(values_["image_processor"])
                         : read_config_json(folder / "preprocessor_config.json");
    values_.update(own);
    for (const auto& item : overrides.items()) {
      if (std::ranges::find(kOverridable, item.key()) == kOverridable.end() ||
          !(values_.contains(item.key()) || item.key().ends_with("_pixels"))) {
        throw InputError("processor_args has \"{}\", which doesn't size this model's pictures",
                         item.key());
      }
    }
    values_.update(overrides, /*merge_objects=*/true);
    values_["vision_config"] = model_config.at("vision_config");
  }

  template <typename Value>
  Value get(const std::string& key, Value otherwise) const {
    const Json::json_pointer place("/" + key);
    return values_.contains(place) && !values_.at(place).is_null() ? values_.at(place).get<Value>()
                                                                   : otherwise;
  }

  std::int32_t count(const std::string& key, std::int32_t otherwise,
                     std::int32_t most = 16'384) const {
    const auto value = get<std::int64_t>(key, otherwise);
    if (value < 1 || value > most)
      throw InputError("the processor's {} is {}; expected 1 to {}", key, value, most);
    return static_cast<std::int32_t>(value);
  }

  void require(const std::string& key, bool value) const {
    if (get(key, value) != value)
      throw InputError("the processor's {} is {}, and ftune knows only {}", key, !value, value);
  }

 private:
  static constexpr std::array<std::string_view, 5> kOverridable{
      "size", "min_pixels", "max_pixels", "max_soft_tokens", "do_image_splitting"};

  Json values_ = Json::object();
};

PictureProcessor qwen_processor(const ProcessorSettings& settings) {
  const auto area = [&](const char* key, const char* newer_key, std::int32_t otherwise) {
    constexpr std::int32_t most = 1 << 26;
    return settings.count(key, settings.count(newer_key, otherwise, most), most);
  };
  return {.sizing = NativeResolution{area("min_pixels", "size/shortest_edge", 56 * 56),
                                     area("max_pixels", "size/longest_edge", 28 * 28 * 1280)},
          .patch = settings.count("patch_size", 14, 256),
          .merge = settings.count("merge_size", 2, 16),
          .frames = settings.count("temporal_patch_size", 2, 16),
          .order = PatchOrder::merged,
          .mean = {0.48145466F, 0.4578275F, 0.40821073F},
          .deviation = {0.26862954F, 0.26130258F, 0.27577711F},
          .mark = "<|image_pad|>",
          .placeholder = "<|image_pad|>",
          .opening = "<|vision_start|>",
          .closing = "<|vision_end|>"};
}

PictureProcessor gemma3_processor(const ProcessorSettings& settings) {
  settings.require("do_pan_and_scan", false);
  const PictureSize size{settings.count("size/height", 224), settings.count("size/width", 224)};
  const std::int32_t side = settings.count("vision_config/image_size", 224);
  if (size != PictureSize{side, side})
    throw InputError("the processor's size must be the vision tower's, {0} × {0}", side);
  return {.sizing = FixedResolution{size, settings.count("image_seq_length", 256)},
          .filter = Filter::bilinear,
          .patch = settings.count("vision_config/patch_size", 16, side),
          .mean = kHalves,
          .deviation = kHalves,
          .mark = "<start_of_image>",
          .placeholder = "<image_soft_token>",
          .opening = "<start_of_image>",
          .closing = "<end_of_image>"};
}

PictureProcessor gemma4_processor(const ProcessorSettings& settings) {
  const std::int32_t tokens = settings.count("max_soft_tokens", 280);
  constexpr std::array budgets{70, 140, 280, 560, 1120};
  if (std::ranges::count(budgets, tokens) == 0)
    throw InputError("max_soft_tokens is {}; expected 70, 140, 280, 560 or 1120", tokens);
  return {.sizing = TokenBudget{tokens},
          .patch = settings.count("patch_size", 16, 256),
          .merge = settings.count("pooling_kernel_size", 3, 16),
          .order = PatchOrder::channels_last,
          .mark = "<|image|>",
          .placeholder = "<|image|>",
          .opening = "<|image>",
          .closing = "<image|>"};
}

PictureProcessor smolvlm_processor(const ProcessorSettings& settings) {
  const std::int32_t tile = settings.count("max_image_size/longest_edge", 364);
  return {.sizing = Tiling{.longest_edge = settings.count("size/longest_edge", 4 * 364),
                           .tile = tile,
                           .tokens = settings.count("image_seq_len", 169),
                           .splits = settings.get("do_image_splitting", true)},
          .filter = Filter::lanczos,
          .patch = settings.count("vision_config/patch_size", 32, tile),
          .mean = kHalves,
          .deviation = kHalves,
          .mark = "<image>",
          .placeholder = "<image>",
          .opening = "<fake_token_around_image>",
          .closing = "<fake_token_around_image>"};
}

void read_levels(const ProcessorSettings& settings, PictureProcessor& processor) {
  settings.require("do_resize", true);
  processor.filter =
      static_cast<Filter>(settings.count("resample", static_cast<int>(processor.filter), 3));
  processor.rescale =
      settings.get("do_rescale", true) ? settings.get("rescale_factor", processor.rescale) : 1.0;
  const bool normalizes = settings.get("do_normalize", processor.mean != Colour{0, 0, 0});
  processor.mean = normalizes ? settings.get("image_mean", processor.mean) : Colour{0, 0, 0};
  processor.deviation =
      normalizes ? settings.get("image_std", processor.deviation) : Colour{1, 1, 1};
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
  try {
    const auto family = families.find(config.value("model_type", ""));
    if (family == families.end() || config.value("vision_config", Json()).is_null())
      return std::nullopt;
    const ProcessorSettings settings(model_folder, config, Json::parse(processor_args));
    PictureProcessor processor = family->second(settings);
    read_levels(settings, processor);
    return processor;
  } catch (const Json::exception& error) {
    throw InputError("{}: the processor's settings can't be read: {}", model_folder.string(),
                     describe(error));
  }
}

}  // namespace ftune
