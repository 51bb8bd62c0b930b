#include "text/tokenizer/setting.hpp"

#include <algorithm>
#include <iterator>
#include <system_error>

#include "support/config_json.hpp"
#include "support/error.hpp"
#include "support/json.hpp"
#include "text/utf8.hpp"

namespace ftune::tokenization {
namespace {

// Not ftune::Json, whose objects take quadratic time to fill.
using Tree = nlohmann::json;

[[noreturn]] void fail(const Path& file, std::string_view place, std::string_view problem) {
  throw InputError("{}: {} {}. Mend the file, or fetch it again", file.string(),
                   place.empty() ? "the top level" : place, problem);
}

// Builds the tree, but diverts the two tables.
class Reader final : public nlohmann::json_sax<Tree> {
 public:
  Reader(std::string_view text, const Path& file, Tree& root, Tables* tables)
      : text_(text), file_(&file), root_(&root), tables_(tables) {}

  bool null() override { return put(nullptr); }
  bool boolean(bool value) override { return put(value); }
  bool number_integer(number_integer_t value) override { return put(value); }
  bool number_float(number_float_t value, const string_t& /*text*/) override { return put(value); }
  bool binary(binary_t& /*value*/) override { return false; }

  bool number_unsigned(number_unsigned_t value) override {
    if (state_ != State::vocabulary) return put(value);
    tables_->vocabulary.emplace_back(key_, value);
    return true;
  }

  bool string(string_t& value) override {
    if (state_ == State::pair) {
      pair_.push_back(value);
    } else if (state_ == State::merges) {
      add_merge(value);
    } else {
      put(value);
    }
    return true;
  }

  bool key(string_t& name) override {
    key_ = name;
    if (open_.size() == 1) in_model_ = name == "model";
    return true;
  }

  bool start_object(std::size_t /*size*/) override {
    open(Tree::object());
    if (opened_table("vocab")) state_ = State::vocabulary;
    return true;
  }

  bool start_array(std::size_t /*size*/) override {
    if (state_ == State::merges) {
      state_ = State::pair;
      pair_.clear();
    } else {
      open(Tree::array());
      if (opened_table("merges")) state_ = State::merges;
    }
    return true;
  }

  bool end_object() override { return close(); }

  bool end_array() override {
    if (state_ != State::pair) return close();
    if (pair_.size() != 2) fail_in_table();
    tables_->merges.emplace_back(std::move(pair_[0]), std::move(pair_[1]));
    state_ = State::merges;
    return true;
  }

  bool parse_error(std::size_t byte, const std::string& /*token*/,
                   const Tree::exception& error) override {
    const std::string_view before = text_.substr(0, byte - 1);
    throw InputError("{}:{}:{}: not valid JSON: {}. Mend the file, or fetch it again",
                     file_->string(), std::ranges::count(before, '\n') + 1,
                     before.size() - before.rfind('\n'), describe(error));
  }

 private:
  enum class State { tree, vocabulary, merges, pair };

  Tree& next_value() {
    if (state_ != State::tree) fail_in_table();
    if (open_.empty()) return *root_;
    return open_.back()->is_array() ? open_.back()->emplace_back() : (*open_.back())[key_];
  }

  bool put(Tree value) {
    next_value() = std::move(value);
    return true;
  }

  void open(Tree container) {
    constexpr std::size_t deepest = 64;  // Sequences of steps are read by recursion.
    if (open_.size() == deepest) fail(*file_, key_, "is nested too deeply");
    open_.push_back(&(next_value() = std::move(container)));
  }

  bool close() {
    open_.pop_back();
    state_ = State::tree;
    return true;
  }

  bool opened_table(std::string_view name) const {
    return tables_ != nullptr && in_model_ && open_.size() == 3 && key_ == name;
  }

  // The older layout, "left right".
  void add_merge(std::string_view line) {
    if (line.starts_with("#version")) return;
    if (std::ranges::count(line, ' ') != 1) fail_in_table();
    const std::size_t space = line.find(' ');
    tables_->merges.emplace_back(line.substr(0, space), line.substr(space + 1));
  }

  [[noreturn]] void fail_in_table() const {
    if (state_ == State::vocabulary) fail(*file_, "model.vocab." + key_, "is not a token id");
    fail(*file_, fmt::format("model.merges[{}]", tables_->merges.size()),
         "is not a pair of tokens");
  }

  std::string_view text_;
  const Path* file_;
  Tree* root_;
  Tables* tables_;
  State state_ = State::tree;
  std::vector<Tree*> open_;
  std::string key_;
  bool in_model_ = false;
  std::vector<std::string> pair_;
};

}  // namespace

struct Setting::Document {
  Path file;
  Tree root;
};

Setting Setting::parse(std::string_view text, const Path& file, Tables* tables) {
  const auto document = std::make_shared<Document>();
  document->file = file;
  Reader reader(text, file, document->root, tables);
  Tree::sax_parse(text, &reader);

  Setting root;
  root.document_ = document;
  root.value_ = &document->root;
  return root;
}

Setting Setting::read_optional(const Path& file) {
  std::error_code ignored;
  // A link that leads nowhere is a damaged download, not an absent file.
  if (!std::filesystem::exists(std::filesystem::symlink_status(file, ignored))) return {};
  return parse(read_file(file), file);
}

Setting Setting::read_model_config(const Path& folder) {
  const Path file = folder / "config.json";
  return exists(file) ? parse(read_config_json(file).dump(), file) : Setting();
}

Setting::operator bool() const { return value_ != nullptr && !value_->is_null(); }
bool Setting::is_string() const { return value_ != nullptr && value_->is_string(); }
bool Setting::is_object() const { return value_ != nullptr && value_->is_object(); }

Setting Setting::operator[](std::string_view key) const {
  const Tree* member = nullptr;
  if (*this) {
    if (!is_object()) expected("an object");
    if (const auto found = value_->find(key); found != value_->end()) member = &*found;
  }
  return child(member, fmt::format("{}{}{}", place_, place_.empty() ? "" : ".", key));
}

std::vector<std::pair<std::string, Setting>> Setting::members() const {
  std::vector<std::pair<std::string, Setting>> members;
  if (!*this) return members;
  if (!is_object()) expected("an object");
  for (const auto& member : value_->items()) {
    members.emplace_back(member.key(), (*this)[member.key()]);
  }
  return members;
}

std::vector<Setting> Setting::items() const {
  std::vector<Setting> items;
  if (!*this) return items;
  if (!value_->is_array()) expected("a list");
  for (const Tree& item : *value_) {
    items.push_back(child(&item, fmt::format("{}[{}]", place_, items.size())));
  }
  return items;
}

std::vector<Setting> Setting::steps(std::string_view key) const {
  if (!*this) return {};
  if ((*this)["type"].string() != "Sequence") return {*this};
  if (!(*this)[key]) (*this)[key].expected("a list");
  std::vector<Setting> steps;
  for (const Setting& item : (*this)[key].items()) {
    std::ranges::move(item.steps(key), std::back_inserter(steps));
  }
  return steps;
}

const std::string& Setting::string() const {
  if (!is_string()) expected("a string");
  return value_->get_ref<const std::string&>();
}

const std::string& Setting::character() const {
  const std::string& text = string();
  if (text.empty() || utf8::at(text, 0).size != text.size()) expected("one character");
  return text;
}

std::string Setting::string_or(std::string_view fallback) const {
  return *this ? string() : std::string(fallback);
}

bool Setting::flag_or(bool fallback) const {
  if (!*this) return fallback;
  if (!value_->is_boolean()) expected("true or false");
  return value_->get<bool>();
}

std::uint64_t Setting::count() const {
  if (!*this || !value_->is_number_unsigned()) expected("a whole number, zero or more");
  return value_->get<std::uint64_t>();
}

double Setting::number() const {
  if (!*this || !value_->is_number()) expected("a number");
  return value_->get<double>();
}

void Setting::broken(std::string_view problem) const { fail(document_->file, place_, problem); }

void Setting::unsupported(std::string_view supported) const {
  throw InputError(
      "{}: {} is {}, which is not supported; expected {}. Use another model, or give the data as "
      "token ids",
      document_->file.string(), place_, shown(), supported);
}

Setting Setting::child(const Tree* value, std::string place) const {
  Setting child;
  child.document_ = document_;
  child.value_ = value;
  child.place_ = std::move(place);
  return child;
}

void Setting::expected(std::string_view kind) const {
  broken(fmt::format("is {}; expected {}", shown(), kind));
}

std::string Setting::shown() const {
  constexpr std::size_t longest = 80;
  if (is_absent()) return "missing";
  const std::string text = value_->dump();
  return text.size() <= longest ? text : utf8::repair(text.substr(0, longest)) + "...";
}

}  // namespace ftune::tokenization
