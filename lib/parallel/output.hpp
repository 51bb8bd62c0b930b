// Writing a folder whose tensors may be shards. Every rank describes the same folder.
#pragma once

#include "parallel/world.hpp"
#include "weights/folder.hpp"

namespace ftune {

// What this rank is to write: its part of each file that has shards, and on rank 0 all the rest.
OutputFolder own_files(const OutputFolder& files, const World& world);

// Rank 0 writes it as one rank would have, gathering a tensor at a time.
void write_whole(const Path& folder, OutputFolder files, const World& world);

}  // namespace ftune
