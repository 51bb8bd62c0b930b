#include "model/module_names.hpp"

#include <algorithm>

#include <fnmatch.h>

#include "weights/peft.hpp"

namespace ftune {

bool has_wildcards(std::string_view name) {
  return name.find_first_of("*?[") != std::string_view::npos;
}

bool picks(const std::string& name, std::string_view module) {
  if (!has_wildcards(name)) return peft::names_module(name, module);
  const std::string whole(module);
  return fnmatch(name.c_str(), whole.c_str(), 0) == 0 ||
         fnmatch(("*." + name).c_str(), whole.c_str(), 0) == 0;
}

bool any_picks(std::span<const std::string> names, std::string_view module) {
  return std::ranges::any_of(names, [&](const std::string& name) { return picks(name, module); });
}

}  // namespace ftune
