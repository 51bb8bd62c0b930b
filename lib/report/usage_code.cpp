#include "report/usage_code.hpp"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include <fmt/ranges.h>

#include "support/json.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

// Python reads JSON's strings.
std::string literal(std::string_view text) {
  return Json(text).dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

bool takes_pictures(const ResultSettings& settings) { return !settings.vision_modules.empty(); }

// ftune doesn't quantize a vision tower. A list of such modules replaces the one with the head.
std::string unquantized_modules(const ResultSettings& settings) {
  if (!takes_pictures(settings)) return "";
  std::string names;
  for (const std::string& module : settings.vision_modules) names += literal(module) + ", ";
  return fmt::format("        llm_int8_skip_modules=[{}\"lm_head\"],\n", names);
}

std::string imports(const ResultSettings& settings, bool adapter, std::string_view loader) {
  return fmt::format(
      "import torch\n{}from transformers import {}, {}{}{}\n",
      adapter ? "from peft import PeftConfig, PeftModel\n" : "", loader,
      takes_pictures(settings) ? "AutoProcessor" : "AutoTokenizer",
      adapter && settings.quantization == Quantization::nf4 ? ", BitsAndBytesConfig" : "",
      adapter && settings.has_mxfp4 ? ", Mxfp4Config" : "");
}

std::string loading(const ResultSettings& settings, bool adapter, std::string_view loader) {
  constexpr std::array kTypes{"float32", "bfloat16", "float16", "float32"};
  const bool would_overflow = settings.outgrows_fp16 && settings.precision == Precision::fp16;
  const char* type =
      kTypes.at(static_cast<std::size_t>(would_overflow ? Precision::bf16 : settings.precision));
  std::string code = "folder = \".\"  # This folder, or its id on the Hub.\n";
  if (adapter) code += "adapter = PeftConfig.from_pretrained(folder)\n";
  code += fmt::format(
      "model = {}.from_pretrained(\n    {},\n    dtype=torch.{},\n    device_map=\"auto\",\n",
      loader,
      adapter ? "adapter.base_model_name_or_path,\n    revision=adapter.revision" : "folder", type);
  if (adapter && settings.quantization == Quantization::nf4) {
    code += fmt::format(R"(    quantization_config=BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.{},
{}    ),
)",
                        type, unquantized_modules(settings));
  }
  // PEFT has no adapters for experts that stay packed.
  if (adapter && settings.has_mxfp4)
    code += "    quantization_config=Mxfp4Config(dequantize=True),\n";
  code += ")\n";
  if (settings.has_mamba) {
    code +=
        R"(for module in model.modules():  # The config's limits, without transformers' own floor.
    if hasattr(module, "time_step_limit"):
        module.time_step_limit = tuple(model.config.time_step_limit)
)";
  }
  if (adapter && settings.resized_to > 0)
    code += fmt::format("model.resize_token_embeddings({})\n", settings.resized_to);
  if (adapter) code += "model = PeftModel.from_pretrained(model, folder)\n";
  if (!takes_pictures(settings))
    return code + "tokenizer = AutoTokenizer.from_pretrained(folder)\n";
  return code +
         "processor = AutoProcessor.from_pretrained(folder)\ntokenizer = processor.tokenizer\n";
}

struct PatternPiece {
  std::string text;
  bool is_column = false;
};

std::vector<PatternPiece> pieces_of(std::string_view pattern) {
  std::vector<PatternPiece> pieces;
  while (!pattern.empty()) {
    const bool doubled = pattern.starts_with("{{") || pattern.starts_with("}}");
    const std::size_t end = pattern.find('}');
    if (pattern.front() == '{' && !doubled && end != std::string_view::npos) {
      pieces.push_back({std::string(trim(pattern.substr(1, end - 1))), true});
      pattern.remove_prefix(end + 1);
      continue;
    }
    if (pieces.empty() || pieces.back().is_column) pieces.emplace_back();
    pieces.back().text += pattern.front();
    pattern.remove_prefix(doubled ? 2 : 1);
  }
  return pieces;
}

// `reply` takes the text of a pattern's only column, or else a row; and then any pictures.
struct Asking {
  std::vector<std::string> parameters;
  std::vector<std::string> examples;
  std::vector<std::string> lead;    // The terms of the text before the pictures,
  std::vector<std::string> prompt;  // and of the rest.
};

Asking asking(const std::string& pattern, bool with_pictures) {
  const std::vector<PatternPiece> pieces = pieces_of(pattern.empty() ? "{text}" : pattern);
  const auto is_picture = [&](const PatternPiece& piece) {
    const std::string name = lower_case(piece.text);
    return with_pictures && piece.is_column && (name == "image" || name == "images");
  };
  std::vector<std::string> cells;
  for (const PatternPiece& piece : pieces) {
    const std::string cell = literal(piece.text) + ": \"Hello!\"";
    if (piece.is_column && !is_picture(piece) && std::ranges::count(cells, cell) == 0)
      cells.push_back(cell);
  }
  const bool takes_row = cells.size() > 1;
  Asking found;
  if (!cells.empty()) {
    found.parameters.emplace_back(takes_row ? "row" : "text");
    found.examples.push_back(takes_row ? fmt::format("{{{}}}", fmt::join(cells, ", "))
                                       : "\"Hello!\"");
  }
  if (with_pictures) {
    found.parameters.emplace_back("pictures");
    found.examples.emplace_back("pictures=[]");
  }
  for (const PatternPiece& piece : pieces) {
    const std::string column = takes_row ? fmt::format("row[{}]", literal(piece.text)) : "text";
    if (!is_picture(piece)) {
      found.prompt.push_back(piece.is_column ? column : literal(piece.text));
    } else if (found.lead.empty()) {
      std::swap(found.lead, found.prompt);
    }
  }
  if (found.prompt.empty()) found.prompt.push_back(literal(""));
  return found;
}

std::string encoding_with_pictures(const Asking& asked) {
  const std::string lead =
      fmt::format(R"({{"type": "text", "text": {}}}, )", fmt::join(asked.lead, " + "));
  return fmt::format(R"(content = [{{"type": "image", "image": picture}} for picture in pictures]
    messages = [{{"role": "user", "content": [{}*content, {{"type": "text", "text": prompt}}]}}]
    inputs = processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    ))",
                     asked.lead.empty() ? "" : lead);
}

std::string replying(const ResultSettings& settings, bool has_template) {
  constexpr std::string_view kChat = R"(messages = [{"role": "user", "content": prompt}]
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    ))";
  constexpr std::string_view kPlain = R"(inputs = tokenizer(prompt, return_tensors="pt"))";
  constexpr std::string_view kIds = R"(input_ids=inputs["input_ids"].to(model.device),
        attention_mask=inputs["attention_mask"].to(model.device))";
  const bool is_chat = has_template && !settings.plain_text;
  const bool with_pictures = is_chat && takes_pictures(settings);
  const Asking asked = asking(settings.prompt_pattern, with_pictures);
  const std::string encoding =
      with_pictures ? encoding_with_pictures(asked) : std::string(is_chat ? kChat : kPlain);
  const std::string_view inputs =
      with_pictures ? "**inputs.to(model.device, dtype=model.dtype)" : kIds;
  return fmt::format(R"(stop_ids = [{}]


def reply({}):
    prompt = {}
    {}
    ids = model.generate(
        {},
        max_new_tokens=256,
        do_sample=False,
        repetition_penalty=1.0,
        eos_token_id=stop_ids,
    )[0, inputs["input_ids"].shape[1] :].tolist()
    if ids[-1] in stop_ids:
        ids.pop()
    return tokenizer.decode(ids, clean_up_tokenization_spaces=False)


print(reply({}))
)",
                     settings.stop_ids.empty() ? "tokenizer.eos_token_id"
                                               : fmt::to_string(fmt::join(settings.stop_ids, ", ")),
                     fmt::join(asked.parameters, ", "), fmt::join(asked.prompt, " + "), encoding,
                     inputs, fmt::join(asked.examples, ", "));
}

}  // namespace

std::string usage_code(const ResultSettings& settings, bool adapter, bool has_template) {
  const std::string_view loader =
      settings.sees_images ? "AutoModelForImageTextToText" : "AutoModelForCausalLM";
  return fmt::format("{}\n{}{}", imports(settings, adapter, loader),
                     loading(settings, adapter, loader), replying(settings, has_template));
}

}  // namespace ftune
