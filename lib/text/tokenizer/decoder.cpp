#include "text/tokenizer/decoder.hpp"

#include <string_view>
#include <utility>

#include "text/tokenizer/byte_spelling.hpp"
#include "text/tokenizer/pattern.hpp"
#include "text/tokenizer/pre_tokenizer.hpp"
#include "text/utf8.hpp"

namespace ftune::tokenization {
namespace {

using Pieces = std::vector<std::string>;
using Step = std::function<void(Pieces&)>;

std::string joined(const Pieces& pieces) {
  std::string text;
  for (const std::string& piece : pieces) text += piece;
  return text;
}

void fuse(Pieces& pieces) { pieces = {joined(pieces)}; }

void separate_with_spaces(Pieces& pieces) {
  for (std::size_t index = 1; index < pieces.size(); ++index) pieces[index - 1] += ' ';
}

void byte_level(Pieces& pieces) {
  std::string bytes;
  for (const std::string& piece : pieces) bytes += byte_level_bytes(piece).value_or(piece);
  pieces = {utf8::repair(bytes)};
}

// A run of byte tokens is valid as a whole, or else every one of them becomes U+FFFD.
void byte_fallback(Pieces& pieces) {
  Pieces result;
  std::string run;
  const auto end_run = [&] {
    if (utf8::first_invalid(run)) {
      result.insert(result.end(), run.size(), std::string(utf8::replacement));
    } else if (!run.empty()) {
      result.push_back(run);
    }
    run.clear();
  };
  for (std::string& piece : pieces) {
    if (const auto byte = fallback_byte(piece)) {
      run += *byte;
    } else {
      end_run();
      result.push_back(std::move(piece));
    }
  }
  end_run();
  pieces = std::move(result);
}

Step replace(const Setting& setting) {
  return [pattern = Pattern::read(setting["pattern"]),
          content = setting["content"].string()](Pieces& pieces) {
    for (std::string& piece : pieces) {
      std::string result;
      std::size_t done = 0;
      for (const Span match : pattern.find_all(piece)) {
        result.append(piece, done, match.begin - done).append(content);
        done = match.end;
      }
      piece = result.append(piece, done);
    }
  };
}

Step strip(const Setting& setting) {
  return [content = setting["content"].character(), start = setting["start"].count(),
          stop = setting["stop"].count()](Pieces& pieces) {
    for (std::string& piece : pieces) {
      std::string_view kept = piece;
      for (auto left = start; left > 0 && kept.starts_with(content); --left) {
        kept.remove_prefix(content.size());
      }
      for (auto left = stop; left > 0 && kept.ends_with(content); --left) {
        kept.remove_suffix(content.size());
      }
      piece = std::string(kept);
    }
  };
}

Step metaspace(const Setting& setting) {
  return [options = Metaspace(setting)](Pieces& pieces) {
    // Hugging Face drops every mark in the first piece, not only the one that was prepended.
    std::string_view space = options.prepend == Metaspace::Prepend::never ? " " : "";
    for (std::string& piece : pieces) {
      for (std::size_t at = piece.find(options.mark); at != std::string::npos;
           at = piece.find(options.mark, at + space.size())) {
        piece.replace(at, options.mark.size(), space);
      }
      space = " ";
    }
  };
}

Step read_step(const Setting& setting) {
  const std::string& type = setting["type"].string();
  if (type == "ByteLevel") return byte_level;
  if (type == "ByteFallback") return byte_fallback;
  if (type == "Fuse") return fuse;
  if (type == "Metaspace") return metaspace(setting);
  if (type == "Replace") return replace(setting);
  if (type == "Strip") return strip(setting);
  setting["type"].unsupported(
      "ByteLevel, ByteFallback, Fuse, Metaspace, Replace, Strip or Sequence");
}

}  // namespace

Decoder::Decoder(const Setting& setting) {
  if (!setting) steps_.emplace_back(separate_with_spaces);
  for (const Setting& step : setting.steps("decoders")) steps_.push_back(read_step(step));
}

std::string Decoder::apply(Pieces pieces) const {
  for (const Step& step : steps_) step(pieces);
  return joined(pieces);
}

}  // namespace ftune::tokenization
