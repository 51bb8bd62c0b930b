#include "text/tokenizer/post_processor.hpp"

#include <string>

namespace ftune::tokenization {
namespace {

void append_ids(const Setting& ids, std::size_t vocabulary_size, std::vector<TokenId>& side) {
  if (!ids) ids.broken("is missing");
  for (const Setting& id : ids.items()) {
    if (id.count() >= vocabulary_size) id.broken("is outside the vocabulary");
    side.push_back(static_cast<TokenId>(id.count()));
  }
}

}  // namespace

PostProcessor::PostProcessor(const Setting& setting, std::size_t vocabulary_size) {
  int texts = 0;
  for (const Setting& step : setting.steps("processors")) {
    const std::string& type = step["type"].string();
    if (type == "ByteLevel") continue;  // It only trims offsets.
    if (type != "TemplateProcessing") {
      step["type"].unsupported("TemplateProcessing, ByteLevel or Sequence");
    }
    for (const Setting& item : step["single"].items()) {
      if (item["Sequence"]) {
        ++texts;
      } else {
        const std::string& name = item["SpecialToken"]["id"].string();
        append_ids(step["special_tokens"][name]["ids"], vocabulary_size,
                   texts == 0 ? before : after);
      }
    }
    if (texts != 1) step["single"].unsupported("one template, which holds the text once");
  }
}

}  // namespace ftune::tokenization
