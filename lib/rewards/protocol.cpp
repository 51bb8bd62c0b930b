#include "rewards/protocol.hpp"

#include "rewards/regex.hpp"
#include "text/utf8.hpp"

namespace ftune::rewards {
namespace {

// JSON has no NaN, but Python's json.dumps and C's printf write one.
std::string with_null_for_nan(std::string_view line) {
  static const Regex nan(R"re("(?:[^"\\]++|\\.)*+"?(*SKIP)(*FAIL)|-?\b(?:NaN|nan)\b)re");
  if (utf8::first_invalid(line)) return std::string(line);
  std::string json;
  while (const std::optional<Regex::Match> match = nan.first_in(line)) {
    json.append(line.begin(), match->front().begin()).append("null");
    line = {match->front().end(), line.end()};
  }
  return json.append(line);
}

Json parse_reply(std::string_view line, const Command& command) {
  Json reply = parse_line(line, command);
  if (reply.is_object() && (reply.contains("rewards") || reply.contains("error"))) return reply;
  throw Error(
      "it replied `{}`; expected one line of JSON such as {{\"rewards\": [1, 0.5, null]}}, with no "
      "infinity. Other output belongs on standard error",
      excerpt(command.conceal(line)));
}

void check_one_each(const Json& list, std::string_view what, std::size_t count) {
  if (!list.is_array()) {
    throw Error("it gave {} as its {}; expected a list", excerpt(list.dump()), what);
  }
  if (list.size() != count) {
    throw Error("it gave {} {} for {} completions; expected one each", list.size(), what, count);
  }
}

// An object that the reply need not have.
const Json& part_of(Json& reply, const char* key) {
  const Json& part = reply[key];
  if (part.is_object() || part.is_null()) return part;
  throw Error("it gave {} as its {}; expected an object", excerpt(part.dump()), key);
}

double number(const Json& value, std::string_view what) {
  if (value.is_number()) return value.get<double>();
  throw Error("it gave {} as {}; expected a number", excerpt(value.dump()), what);
}

}  // namespace

Json parse_line(std::string_view line, const Command& command) {
  static constexpr int deepest = 100;
  const auto check = [&](int depth, Json::parse_event_t event, Json& value) {
    if (depth > deepest) throw Error("its reply is nested over {} levels deep", deepest);
    if (event == Json::parse_event_t::value && value.is_string()) {
      value = command.conceal(value.get_ref<const std::string&>());
    }
    if (event == Json::parse_event_t::object_end && depth > 0) {
      Json concealed = Json::object();
      for (auto& [key, entry] : value.get_ref<Json::object_t&>())
        concealed[command.conceal(key)] = std::move(entry);
      value = std::move(concealed);
    }
    return true;
  };
  return Json::parse(with_null_for_nan(line), check, /*allow_exceptions=*/false);
}

std::optional<std::int64_t> concurrency_in(const Json& reply) {
  const Json offer = reply.value("concurrency", Json());
  if (offer.is_null()) return std::nullopt;
  if (offer.is_number_integer() && offer > 0) return offer.get<std::int64_t>();
  throw Error("it gave {} as its concurrency; expected a whole number from 1 up",
              excerpt(offer.dump()));
}

std::string write_request(const Group& group, Moment moment) {
  Json ids = Json::array();
  for (const Attempt& attempt : group.attempts) ids.push_back(attempt.ids);
  Json request{{"step", moment.step},
               {"max_steps", moment.max_steps},
               {"row", group.row},
               {"completions", group.texts},
               {"completion_ids", std::move(ids)}};
  for (const Attempt& attempt : group.attempts) {
    if (!attempt.messages.empty()) request["messages"].push_back(Json::parse(attempt.messages));
    if (!attempt.environment.empty())
      request["environments"].push_back(Json::parse(attempt.environment));
  }
  return request.dump(-1, ' ', /*ensure_ascii=*/true);
}

Reply read_reply(std::string_view line, std::size_t count, const Command& command) {
  Json reply = parse_reply(line, command);
  if (const Json& error = reply["error"]; !error.is_null()) {
    return {.error = error.is_string() ? error.get<std::string>() : error.dump()};
  }
  Verdict verdict;
  check_one_each(reply["rewards"], "scores", count);
  for (const Json& score : reply["rewards"]) {
    verdict.scores.push_back(score.is_null() ? std::nullopt
                                             : std::optional(number(score, "a score")));
  }
  for (const auto& metric : part_of(reply, "metrics").items()) {
    if (metric.value().is_null()) continue;
    verdict.metrics.emplace_back(metric.key(), number(metric.value(), metric.key()));
  }
  for (const auto& column : part_of(reply, "extra").items()) {
    check_one_each(column.value(), "values of " + column.key(), count);
    for (const Json& value : column.value()) {
      verdict.extras[column.key()].push_back(value.dump());
    }
  }
  return {.verdict = std::move(verdict), .concurrency = concurrency_in(reply)};
}

std::string excerpt(std::string_view text) {
  constexpr std::size_t most = 200;
  return utf8::repair(text.substr(0, most)) + (text.size() > most ? "..." : "");
}

}  // namespace ftune::rewards
