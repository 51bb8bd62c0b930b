// The JSON files that describe a tokenizer.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <nlohmann/json_fwd.hpp>

#include "support/files.hpp"

namespace ftune::tokenization {

// model.vocab and model.merges: nearly all of tokenizer.json, and too large to hold as a tree.
struct Tables {
  std::deque<std::pair<std::string, std::uint64_t>> vocabulary;
  std::deque<std::pair<std::string, std::string>> merges;
};

// A value that knows its file and its place there. Asking for a type that it doesn't have throws
// an InputError that names both.
class Setting {
 public:
  // A value that is absent.
  Setting() = default;

  // With `tables`, the vocabulary and the merges go there and are empty in the result.
  static Setting parse(std::string_view text, const Path& file, Tables* tables = nullptr);
  // Absent if the file is.
  static Setting read_optional(const Path& file);
  // The config.json in `folder`, as the model reads it. Absent if there is none.
  static Setting read_model_config(const Path& folder);

  bool is_absent() const { return value_ == nullptr; }
  // Neither absent nor null.
  explicit operator bool() const;
  bool is_string() const;
  bool is_object() const;

  // The members and items of a value that is absent or null are absent.
  Setting operator[](std::string_view key) const;
  std::vector<std::pair<std::string, Setting>> members() const;
  std::vector<Setting> items() const;
  // The steps of one stage of the pipeline: itself, or those that a "Sequence" lists under `key`.
  std::vector<Setting> steps(std::string_view key) const;

  const std::string& string() const;
  const std::string& character() const;
  std::string string_or(std::string_view fallback) const;
  bool flag_or(bool fallback) const;
  std::uint64_t count() const;
  double number() const;

  // Throws "FILE: PLACE PROBLEM. MEND".
  [[noreturn]] void broken(std::string_view problem) const;
  [[noreturn]] void unsupported(std::string_view supported) const;

 private:
  Setting child(const nlohmann::json* value, std::string place) const;
  [[noreturn]] void expected(std::string_view kind) const;
  std::string shown() const;

  struct Document;
  std::shared_ptr<const Document> document_;
  const nlohmann::json* value_ = nullptr;
  std::string place_;
};

}  // namespace ftune::tokenization
