// A fuzz target hands any bytes to one parser. An InputError is the only fit way for it to fail.
#pragma once

#include <fstream>
#include <stdexcept>
#include <string_view>

#include "support/files.hpp"

namespace ftune::fuzz {

void picture(std::string_view input);
void rows(std::string_view input);
void safetensors(std::string_view input);
void chat_template(std::string_view input);
void tokenizer(std::string_view input);

// For what a parser promises about whatever it accepts.
inline void require(bool holds, const char* promise) {
  if (!holds) throw std::logic_error(promise);
}

// Unlike `write_file`, it doesn't wait for the disk.
inline void overwrite(const Path& file, std::string_view bytes) {
  std::filesystem::remove(file);
  std::ofstream(file) << bytes;
}

}  // namespace ftune::fuzz
