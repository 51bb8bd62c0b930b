#include "hub/names.hpp"

#include <algorithm>
#include <cctype>
#include <charconv>

#include <fmt/format.h>

#include "support/strings.hpp"

namespace ftune::hub {
namespace {

bool is_plain(char letter) {
  return std::isalnum(static_cast<unsigned char>(letter)) != 0 || letter == '_' || letter == '-' ||
         letter == '.';
}

bool is_id_part(std::string_view part) {
  constexpr std::size_t longest = 96;
  return !part.empty() && part.size() <= longest && std::ranges::all_of(part, is_plain) &&
         trim(part, ".-") == part && part.find("--") == std::string_view::npos &&
         part.find("..") == std::string_view::npos;
}

bool is_hexadecimal(std::string_view text, std::size_t length) {
  return text.size() == length &&
         text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

}  // namespace

bool is_repository_id(std::string_view name) {
  const std::size_t slash = name.find('/');
  return is_id_part(name.substr(0, slash)) &&
         (slash == std::string_view::npos || is_id_part(name.substr(slash + 1)));
}

bool stays_inside(std::string_view path) {
  const std::size_t slash = path.find('/');
  const std::string_view first = path.substr(0, slash);
  return !first.empty() && first != "." && first != ".." &&
         first.find('\0') == std::string_view::npos &&
         (slash == std::string_view::npos || stays_inside(path.substr(slash + 1)));
}

bool is_sha1(std::string_view text) { return is_hexadecimal(text, 40); }

bool is_sha256(std::string_view text) { return is_hexadecimal(text, 64); }

std::string percent_encode(std::string_view text, std::string_view kept) {
  std::string encoded;
  for (const char letter : text) {
    if (is_plain(letter) || kept.find(letter) != std::string_view::npos) {
      encoded += letter;
    } else {
      encoded += fmt::format("%{:02X}", static_cast<unsigned char>(letter));
    }
  }
  return encoded;
}

std::optional<std::int64_t> parse_count(std::string_view text) {
  std::int64_t count = 0;
  const auto [stop, error] = std::from_chars(text.begin(), text.end(), count);
  if (error != std::errc() || stop != text.end() || count < 0) return std::nullopt;
  return count;
}

}  // namespace ftune::hub
