#include "hub/settings.hpp"

#include <algorithm>
#include <cstdlib>
#include <initializer_list>
#include <optional>

#include <strings.h>

#include "hub/names.hpp"
#include "support/error.hpp"
#include "support/strings.hpp"

namespace ftune::hub {
namespace {

struct Variable {
  std::string name;
  std::string value;
};

std::optional<Variable> first_set(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    const char* value = std::getenv(name);
    if (value != nullptr && *value != '\0') return Variable{.name = name, .value = value};
  }
  return std::nullopt;
}

Path path_from(std::initializer_list<const char*> names, const Path& otherwise) {
  const auto variable = first_set(names);
  if (!variable) return otherwise;
  const auto home = first_set({"HOME"});
  if (home && variable->value.starts_with("~/"))
    return Path(home->value) / variable->value.substr(2);
  return variable->value;
}

std::chrono::seconds timeout_from(const char* name, std::int64_t otherwise) {
  constexpr std::int64_t longest = 3600;
  const auto variable = first_set({name});
  const auto seconds = variable ? parse_count(variable->value) : otherwise;
  if (!seconds || *seconds == 0) {
    throw InputError("{} is not a whole number of seconds above 0; mend it, or unset it", name);
  }
  return std::chrono::seconds(std::min(*seconds, longest));
}

Variable find_token(const Path& home) {
  if (auto variable = first_set({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"})) return *variable;
  const Path file = path_from({"HF_TOKEN_PATH"}, home / "token");
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(file, ignored)) return {};
  return {.name = file.string(), .value = read_file(file)};
}

bool is_true(const std::string& text) {
  return std::ranges::any_of(std::initializer_list<const char*>{"1", "on", "yes", "true"},
                             [&](const char* word) { return strcasecmp(text.c_str(), word) == 0; });
}

}  // namespace

Settings read_settings() {
  const Path caches = path_from({"XDG_CACHE_HOME"}, path_from({"HOME"}, ".") / ".cache");
  const Path home = path_from({"HF_HOME"}, caches / "huggingface");
  const Variable token = find_token(home);
  const auto endpoint = first_set({"HF_ENDPOINT"});
  Settings settings{
      .cache = std::filesystem::absolute(
          path_from({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home / "hub")),
      .endpoint = endpoint ? endpoint->value : "https://huggingface.co",
      .token = std::string(trim(token.value)),
      .token_source = token.name,
      .certificates = path_from({"SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE"}, ""),
      .metadata_timeout = timeout_from("HF_HUB_ETAG_TIMEOUT", 10),
      .download_timeout = timeout_from("HF_HUB_DOWNLOAD_TIMEOUT", 30),
  };
  if (const auto offline = first_set({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"})) {
    if (is_true(offline->value)) settings.offline_variable = offline->name;
  }
  while (settings.endpoint.ends_with('/')) settings.endpoint.pop_back();
  if (!settings.endpoint.starts_with("https://") && !settings.endpoint.starts_with("http://")) {
    throw InputError("HF_ENDPOINT is \"{}\"; expected an address that starts with https://",
                     settings.endpoint);
  }
  if (std::ranges::any_of(settings.token, [](char letter) { return letter <= ' '; })) {
    throw InputError("{}: expected a token alone, on one line", settings.token_source);
  }
  return settings;
}

}  // namespace ftune::hub
