// Text that people write, and text for them to read.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace ftune {

// `text` with every control character but newline and tab spelled out (\x1b), so that users' and
// models' text can't drive the terminal that shows it.
std::string printable(std::string_view text);

// ` Did you mean "rank"?` when one of `known` is close to `given`; else an empty string.
std::string did_you_mean(std::string_view given, std::span<const std::string> known);

// These two know only ASCII.
std::string_view trim(std::string_view text, std::string_view blanks = " \t\r\n");
std::string lower_case(std::string_view text);

std::string human_count(std::int64_t count);  // 1,234,567
std::string human_bytes(std::int64_t bytes);  // 1.18 MiB
std::string human_duration(double seconds);   // 0.4s, 12s, 3m05s, 2h07m

std::string count_of(std::int64_t count, std::string_view noun);  // 1 row, 1,200 rows

}  // namespace ftune
