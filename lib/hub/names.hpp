// Checks for the names that become paths and addresses. Most come from a server.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace ftune::hub {

// "name" or "owner/name", by the Hub's rules.
bool is_repository_id(std::string_view name);

// Whether a path stays below the folder that it is joined to.
bool stays_inside(std::string_view path);

// In lower-case hexadecimal. A commit is a SHA-1.
bool is_sha1(std::string_view text);
bool is_sha256(std::string_view text);

// For a URL, with every byte escaped that is neither plain nor among `kept`.
std::string percent_encode(std::string_view text, std::string_view kept = "");

// A whole number from 0 up.
std::optional<std::int64_t> parse_count(std::string_view text);

}  // namespace ftune::hub
