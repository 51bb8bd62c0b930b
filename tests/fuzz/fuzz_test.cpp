// The fuzz targets on a few thousand seeded mutations each. Run from the checkout's root.
#include "tests/fuzz/fuzz.hpp"

#include <algorithm>
#include <random>
#include <string>
#include <vector>

#include <catch2/catch_test_macros.hpp>

#include "support/error.hpp"

namespace ftune {
namespace {

using Target = void (*)(std::string_view);

bool accepts(Target target, const std::string& input) {
  try {
    target(input);
    return true;
  } catch (const InputError&) {
    return false;
  }
}

// Puts nothing, any byte, a digit or another part of the text in the place of a few bytes.
std::string mutate(std::string text, std::mt19937& draw) {
  const std::vector<std::string> patches{"", std::string(1, static_cast<char>(draw())),
                                         std::to_string(draw() % 10),
                                         text.substr(draw() % text.size(), 12)};
  const std::string& patch = patches[draw() % patches.size()];
  const std::size_t start = draw() % text.size();
  return text.replace(start, draw() % 2 == 0 ? patch.size() : draw() % 7, patch);
}

void check_mutations(Target target, const Path& folder) {
  std::vector<Path> seeds(std::filesystem::directory_iterator(folder), {});
  std::ranges::sort(seeds);
  std::mt19937 draw(0);  // NOLINT(bugprone-random-generator-seed): a failure must repeat.
  constexpr int kRounds = 3000;
  int accepted = 0;
  for (int round = 0; round < kRounds; ++round) {
    std::string input = read_file(seeds[round % seeds.size()]);
    for (int count = round % 3; count >= 0; --count) input = mutate(input, draw);
    CAPTURE(input);
    REQUIRE_NOTHROW(accepted += accepts(target, input) ? 1 : 0);
  }
  // Otherwise the mutations would try only the parser's first check, or none.
  CHECK(accepted > kRounds / 100);
  CHECK(accepted < kRounds);
}

}  // namespace

TEST_CASE("a damaged data file gives sound rows or a message") {
  check_mutations(fuzz::rows, "tests/fuzz/seeds/rows");
}

TEST_CASE("a damaged picture gives sound pixels or a message") {
  check_mutations(fuzz::picture, "tests/fuzz/seeds/picture");
}

TEST_CASE("a damaged safetensors file gives sound tensors or a message") {
  check_mutations(fuzz::safetensors, "tests/fuzz/seeds/safetensors");
}

TEST_CASE("a damaged template gives sound turns or a message") {
  check_mutations(fuzz::chat_template, "tests/text/templates");
}

TEST_CASE("a damaged tokenizer gives sound spans or a message") {
  check_mutations(fuzz::tokenizer, "tests/fuzz/seeds/tokenizer");
}

}  // namespace ftune
