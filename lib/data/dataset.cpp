#include "data/dataset.hpp"

#include <algorithm>
#include <string_view>

#include "support/hash.hpp"

namespace ftune {
namespace {

template <typename Value>
std::string_view bytes_of(const std::vector<Value>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(Value)};
}

template <typename Values>
Values slice(const Values& values, const std::vector<std::int64_t>& starts, std::int64_t index) {
  return Values(values.begin() + starts.at(index), values.begin() + starts.at(index + 1));
}

}  // namespace

void Dataset::add(const Example& example) {
  ids_.insert(ids_.end(), example.ids.begin(), example.ids.end());
  is_target_.insert(is_target_.end(), example.is_target.begin(), example.is_target.end());
  token_starts_.push_back(std::ssize(ids_));
  sources_ += example.source;
  source_starts_.push_back(std::ssize(sources_));
  longest_ = std::max<std::int64_t>(longest_, std::ssize(example.ids));
  target_count_ += example.target_count();
}

Example Dataset::operator[](std::int64_t index) const {
  return {.ids = slice(ids_, token_starts_, index),
          .is_target = slice(is_target_, token_starts_, index),
          .source = slice(sources_, source_starts_, index)};
}

std::string Dataset::fingerprint() const {
  return Hash().add(bytes_of(token_starts_)).add(bytes_of(ids_)).add(bytes_of(is_target_)).hex();
}

}  // namespace ftune
