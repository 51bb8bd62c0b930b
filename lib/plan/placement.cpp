#include "plan/placement.hpp"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <limits>
#include <sstream>
#include <string>
#include <string_view>

#include "support/error.hpp"

namespace ftune {
namespace {

// Whether `word` is "NAME" or "NAME=3". If so, it sets `count` to all or to that.
bool read_count(std::string_view word, std::string_view name, std::int64_t& count) {
  if (!word.starts_with(name)) return false;
  word.remove_prefix(name.size());
  std::uint32_t number = std::numeric_limits<std::uint32_t>::max();
  if (!word.empty()) {
    const auto [end, error] = std::from_chars(word.begin() + 1, word.end(), number);
    if (word.front() != '=' || error != std::errc() || end != word.end()) return false;
  }
  count = number;
  return true;
}

}  // namespace

Placement Placement::within(const Placement& limit) const {
  return {.embedding = embedding && limit.embedding,
          .head = head && limit.head,
          .layers = std::min(layers, limit.layers),
          .teacher_layers = std::min(teacher_layers, limit.teacher_layers),
          .optimizer = std::min(optimizer, limit.optimizer),
          .gradients = std::min(gradients, limit.gradients)};
}

std::optional<Placement> forced_placement() {
  const char* const list = std::getenv("FTUNE_ON_HOST");
  if (list == nullptr || *list == '\0') return std::nullopt;
  Placement placement;
  std::istringstream words(list);
  for (std::string word; std::getline(words >> std::ws, word, ',');) {
    if (word == "embedding") {
      placement.embedding = true;
    } else if (word == "head") {
      placement.head = true;
    } else if (word != "nothing" && !read_count(word, "layers", placement.layers) &&
               !read_count(word, "optimizer", placement.optimizer) &&
               !read_count(word, "gradients", placement.gradients)) {
      throw InputError(
          "FTUNE_ON_HOST has \"{}\"; expected nothing, or a list of embedding, head, layers, "
          "optimizer and gradients. The last three may have a count, as in layers=3",
          word);
    }
  }
  placement.teacher_layers = placement.layers;
  return placement;
}

}  // namespace ftune
