// Writing a folder whose tensors may be shards. Every rank describes the same folder.
#pragma once

#include "parallel/world.hpp"
#include "weights/folder.hpp"

namespace ftune {

// What this rank is to write: its part of each file that has shards, and on rank 0 all the rest.
OutputFolder own_files(const OutputFolder& files, const World& world);

// Rank 0 gets to `write` it as one rank would have. Each tensor is gathered when it is asked for.
void write_whole(OutputFolder files, const World& world,
                 const std::function<void(const OutputFolder&)>& write);

}  // namespace ftune
