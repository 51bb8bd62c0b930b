// How the names in a `lora` section pick modules.
#pragma once

#include <span>
#include <string>
#include <string_view>

namespace ftune {

// Whether the name has a shell's wildcards, as *_proj and layers.[0-3].* do.
bool has_wildcards(std::string_view name);

// Whether `name` matches the module's whole name, or all of it after some dot.
bool picks(const std::string& name, std::string_view module);
bool any_picks(std::span<const std::string> names, std::string_view module);

}  // namespace ftune
