#include "data/tally.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "support/strings.hpp"

namespace ftune {

void Tally::add(std::string_view source, std::string_view detail) {
  constexpr std::int64_t shown = 10;
  if (count_ > 0 && source == last_source_) return;
  last_source_ = source;
  if (++count_ > shown) return;
  first_.push_back(fmt::format("{}{}{}", source, detail.empty() ? "" : ": ", detail));
}

std::string Tally::list() const {
  std::string lines = fmt::format("{}", fmt::join(first_, "\n"));
  const std::int64_t more = count_ - std::ssize(first_);
  if (more > 0) lines += fmt::format("\nand {}", count_of(more, "more row"));
  return lines;
}

std::string Tally::summary(std::string_view trait) const {
  return fmt::format("{} {}{}({}{})", count_of(count_, "row"), trait, trait.empty() ? "" : " ",
                     count_ > 1 ? "the first is " : "", first_.at(0));
}

}  // namespace ftune
