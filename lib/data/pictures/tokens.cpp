#include "data/pictures/tokens.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <future>
#include <optional>
#include <utility>

#include "data/pictures/marks.hpp"
#include "data/pictures/seams.hpp"
#include "support/error.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

TokenId id_of(const std::string& token, const Tokenizer& tokenizer) {
  const std::optional<TokenId> id = tokenizer.find(token);
  if (!id) throw InputError("the tokenizer lacks {}, which pictures need; use the model's", token);
  return *id;
}

[[noreturn]] void refuse_stray(const std::string& token) {
  throw InputError("the chat template writes {} where there is no picture; use the model's own",
                   token);
}

}  // namespace

struct PictureTokens::Lazy {
  std::shared_future<std::optional<PictureProcessor>> processor;
  std::atomic<bool> was_read = false;

  // Each thread waits through its own copy. The value lasts as long as `processor`.
  const PictureProcessor* get() {
    was_read = true;
    const auto own = processor;
    const std::optional<PictureProcessor>& found = own.get();
    return found ? &*found : nullptr;
  }
};

PictureTokens::PictureTokens(const Path& model_folder, const std::string& processor_args)
    : lazy_(std::make_shared<Lazy>()) {
  lazy_->processor = std::async(std::launch::deferred, [model_folder, processor_args] {
    return read_picture_processor(model_folder, processor_args);
  });
}

const PictureProcessor& PictureTokens::processor() const {
  if (const PictureProcessor* found = lazy_ ? lazy_->get() : nullptr) return *found;
  throw InputError(
      "the row has a picture, and this model takes none from ftune. Qwen3.5, Qwen3-VL, Gemma 3, "
      "Gemma 4 and SmolVLM do, if they have their vision towers; gemma4_unified doesn't. To train "
      "on the text alone, list "
      "the pictures' column as unused, as in `columns: {{unused: images}}`");
}

bool PictureTokens::was_needed() const {
  return lazy_ && lazy_->was_read && lazy_->get() != nullptr;
}

void PictureTokens::keep_spelled_tokens_as_text(Conversation& conversation) const {
  if (marked_pictures(conversation.messages).empty()) return;
  const PictureProcessor& own = processor();
  add_seams(conversation, std::array{own.mark, own.placeholder, own.opening, own.closing});
}

std::string PictureTokens::expand(std::string text, const Json& messages) const {
  const std::vector<Picture> pictures = marked_pictures(messages);
  if (pictures.empty()) return text;
  const PictureProcessor& own = processor();
  std::size_t at = 0;
  for (const Picture& picture : pictures) {
    at = text.find(own.mark, at);
    if (at == std::string::npos) {
      throw InputError(
          "the chat template doesn't write {} for each of {}. Put pictures in the user's turns, "
          "and use the model's own template",
          own.mark, count_of(std::ssize(pictures), "picture"));
    }
    const std::string tokens = own.text(own.layout(picture.size));
    text.replace(at, own.mark.size(), tokens);
    at += tokens.size();
  }
  if (text.find(own.mark, at) != std::string::npos) refuse_stray(own.mark);
  return text;
}

std::vector<Picture> PictureTokens::find(std::span<const TokenId> ids, const Json& messages,
                                         const Tokenizer& tokenizer) const {
  constexpr std::int32_t longest_opening = 16;  // A tile's name may be spelled in plain tokens.
  std::vector<Picture> pictures = marked_pictures(messages);
  if (pictures.empty()) return pictures;
  const PictureProcessor& own = processor();
  const TokenId placeholder = id_of(own.placeholder, tokenizer);
  const TokenId opening = id_of(own.opening, tokenizer);
  const TokenId closing = id_of(own.closing, tokenizer);
  const auto size = static_cast<std::int32_t>(ids.size());
  std::int32_t at = 0;
  const auto seek = [&] {
    while (at < size && ids[at] != placeholder) ++at;
    return at < size;
  };
  std::size_t count = 0;
  for (std::int32_t free = 0; seek(); free = at) {
    if (count == pictures.size()) refuse_stray(own.placeholder);
    Picture& picture = pictures[count++];
    picture.begin = at;
    for (std::int32_t i = std::max(free, at - longest_opening); i < at; ++i) {
      if (ids[i] == opening) picture.begin = i;
    }
    picture.views = own.layout(picture.size).views;
    for (PictureView& view : picture.views) {
      seek();
      view.first_token = at;
      for (std::int32_t i = 0; i < view.token_count; ++i, ++at) {
        if (at == size || ids[at] != placeholder) refuse_stray(own.placeholder);
      }
    }
    if (at < size && ids[at] == closing) ++at;
    picture.end = at;
  }
  pictures.resize(count);
  return pictures;
}

void keep_tokens(Example& example, std::int64_t begin, std::int64_t end) {
  for (const Picture& picture : example.pictures) {
    if (picture.begin < begin && begin < picture.end) begin = picture.end;
    if (picture.begin < end && end < picture.end) end = picture.begin;
  }
  begin = std::min(begin, end);
  std::erase_if(example.pictures,
                [&](const Picture& picture) { return picture.begin < begin || picture.end > end; });
  const auto shift = static_cast<std::int32_t>(begin);
  for (Picture& picture : example.pictures) {
    picture.begin -= shift;
    picture.end -= shift;
    for (PictureView& view : picture.views) view.first_token -= shift;
  }
  const auto cut = [&](auto& values) {
    values.resize(end);
    values.erase(values.begin(), values.begin() + begin);
  };
  cut(example.ids);
  cut(example.is_target);
  if (!example.is_target.empty()) example.is_target.front() = 0;
}

}  // namespace ftune
