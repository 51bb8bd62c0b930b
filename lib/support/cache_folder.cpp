#include "support/cache_folder.hpp"

#include <cstdlib>
#include <utility>

#include "support/error.hpp"

namespace ftune {

Path cache_folder() {
  for (const auto& [variable, below] :
       {std::pair{"FTUNE_CACHE", ""}, {"XDG_CACHE_HOME", "ftune"}, {"HOME", ".cache/ftune"}}) {
    const char* value = std::getenv(variable);
    if (value != nullptr && *value != '\0') return Path(value) / below;
  }
  throw Error("there is no home folder");
}

}  // namespace ftune
