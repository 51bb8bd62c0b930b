// placement_probe MODEL GPU_MIB HOST_MIB: prints whether inference in fp16 has the embedding on the
// host, and how many layers it streams.
#include <iostream>
#include <string>
#include <vector>

#include "setup/devices.hpp"

int main(int argc, char** argv) try {
  using namespace ftune;
  const std::vector<std::string> words(argv, argv + argc);
  const Placement placement =
      placement_within(find_model({.name = words.at(1)}), at::kHalf, std::stol(words.at(2)) << 20,
                       std::stol(words.at(3)) << 20);
  std::cout << placement.embedding << ' ' << placement.layers << '\n';
} catch (const std::exception& failure) {
  std::cerr << failure.what() << '\n';
  return 1;
}
