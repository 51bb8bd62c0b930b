#include "recipe/automodel/translation.hpp"

#include <algorithm>
#include <utility>
#include <vector>

#include <fmt/ranges.h>

#include "recipe/scalars.hpp"
#include "support/error.hpp"
#include "support/log.hpp"
#include "support/strings.hpp"

namespace ftune::recipe::automodel {

struct Translation::Account {
  std::vector<std::string> used;
  std::map<std::string, std::vector<std::string>> ignored;  // By reason.
  std::vector<std::string> refusals;
};

Translation::Translation(Value theirs)
    : theirs_(std::move(theirs)), ours_{.kind = Value::Kind::map, .place = theirs_.place} {}

const Value* Translation::find(const std::string& key) const {
  const Value* value = &theirs_;
  for (const std::string& name : split_dotted(key)) {
    value = value->find(name);
    if (value == nullptr || value->is_null()) return nullptr;
  }
  return value;
}

const Value* Translation::take(const std::string& key) {
  verdicts_.try_emplace(key, Verdict{.kind = Verdict::Kind::used});
  return find(key);
}

std::optional<double> Translation::number(const std::string& key) const {
  const Value* value = find(key);
  return value == nullptr ? std::nullopt : parse_real(value->text);
}

bool Translation::take_flag(const std::string& key, bool otherwise) {
  const Value* value = take(key);
  if (value == nullptr) return otherwise;
  const std::optional<bool> flag = parse_boolean(value->text);
  if (!flag) refuse(key, "expected true or false");
  return flag.value_or(otherwise);
}

std::string Translation::take_class(const std::string& section) {
  const Value* target = take(section + "._target_");
  return target == nullptr ? "" : split_dotted(target->text).back();
}

void Translation::set(const std::string& ours, Value value) {
  Value& slot = ours_.reach(ours, theirs_.place);
  value.key = slot.key;
  slot = std::move(value);
}

void Translation::set(const std::string& ours, std::string text) {
  set(ours, Value{.text = std::move(text), .place = theirs_.place});
}

void Translation::copy(const std::string& theirs, const std::string& ours) {
  if (const Value* value = take(theirs)) set(ours, *value);
}

void Translation::ignore(const std::string& key, std::string_view reason) {
  verdicts_[key] = {.kind = Verdict::Kind::ignored, .reason = std::string(reason)};
}

void Translation::refuse(const std::string& key, std::string_view reason) {
  verdicts_[key] = {.kind = Verdict::Kind::refused, .reason = std::string(reason)};
}

void Translation::allow_only(const std::string& key, std::initializer_list<std::string_view> values,
                             std::string_view reason) {
  const Value* value = take(key);
  if (value == nullptr || (!value->is_scalar() && value->children.empty())) return;
  if (std::ranges::find(values, lower_case(value->text)) == values.end()) refuse(key, reason);
}

void Translation::warn(const std::string& key, std::string_view difference) const {
  const Value* value = find(key);
  log::warn("{}: {}: {}", value == nullptr ? theirs_.place : value->place, key, difference);
}

void Translation::judge(const Value& value, const std::string& key, const Verdict* inherited,
                        Account& account) const {
  if (value.is_null()) return;
  const auto own = verdicts_.find(key);
  const Verdict* verdict = own == verdicts_.end() ? inherited : &own->second;
  const bool is_refused = verdict != nullptr && verdict->kind == Verdict::Kind::refused;
  const auto below = verdicts_.lower_bound(key + ".");
  const bool has_verdicts_below = below != verdicts_.end() && below->first.starts_with(key + ".");

  if (value.is_map() && has_verdicts_below && !is_refused) {
    for (const Value& child : value.children) judge(child, key + "." + child.key, verdict, account);
  } else if (verdict == nullptr) {
    std::vector<std::string> known;
    known.reserve(verdicts_.size());
    for (const auto& [name, unused] : verdicts_) known.push_back(name);
    account.refusals.push_back(
        fmt::format("{}: {} is not a key that ftune can honour; remove it.{}", value.place, key,
                    did_you_mean(key, known)));
  } else if (is_refused) {
    account.refusals.push_back(
        fmt::format("{}: {} is {}; {}", value.place, key, shown(value), verdict->reason));
  } else if (verdict->kind == Verdict::Kind::ignored) {
    account.ignored[verdict->reason].push_back(value.is_map() ? key + ".*" : key);
  } else {
    account.used.push_back(key);
  }
}

Value Translation::finish() && {
  Account account;
  for (const Value& entry : theirs_.children) judge(entry, entry.key, nullptr, account);
  if (!account.refusals.empty()) throw InputError("{}", fmt::join(account.refusals, "\n"));
  log::info("{}: read as a NeMo Automodel recipe", theirs_.place);
  log::info("  used: {}", fmt::join(account.used, ", "));
  for (const auto& [reason, keys] : account.ignored) {
    log::info("  of no effect, since {}: {}", reason, fmt::join(keys, ", "));
  }
  return std::move(ours_);
}

}  // namespace ftune::recipe::automodel
