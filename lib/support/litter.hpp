// Clearing up after a kill, and making way without deleting.
#pragma once

#include "support/files.hpp"

namespace ftune {

// Removes what an AtomicFile or an AtomicFolder for `path` left when its process was killed.
void remove_drafts(const Path& path);

// `path` with `suffix`, and a number too if that name is taken.
Path unused_name(const Path& path, std::string_view suffix);

// Gives something of the user's that is in the way the name `path`.kept, and logs that. It lies
// at `now`, if that is given.
void set_aside(const Path& path, const Path& now = {});

}  // namespace ftune
