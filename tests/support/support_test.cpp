#include <vector>

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "support/hash.hpp"
#include "support/host.hpp"
#include "support/json.hpp"
#include "support/random.hpp"
#include "support/strings.hpp"
#include "tests/scratch.hpp"

namespace ftune {

using Catch::Matchers::ContainsSubstring;

TEST_CASE("a file that is not committed leaves the old one and nothing else") {
  const Scratch scratch;
  const Path path = scratch.write("file", "old");
  AtomicFile(path).write("new");
  CHECK(read_file(path) == "old");
  CHECK(std::distance(std::filesystem::directory_iterator(scratch.path()), {}) == 1);
}

TEST_CASE("a folder replaces the old one only on commit") {
  const Scratch scratch;
  const Path old_file = scratch.write("final/old", "1");
  AtomicFolder folder(scratch.path() / "final");
  write_file(folder.draft() / "new", "2");
  CHECK(exists(old_file));
  folder.commit();
  CHECK_FALSE(exists(old_file));
  CHECK(MappedFile(scratch.path() / "final/new").bytes() == "2");
}

TEST_CASE("bad JSON is reported with its line and column") {
  const Scratch scratch;
  CHECK_THROWS_WITH(read_json(scratch.write("a.json", "{\n  \"a\": ?}")),
                    ContainsSubstring("a.json:2:8: not valid JSON"));
  CHECK_THROWS_AS(read_json(scratch.write("empty.json", "")), InputError);
  CHECK_THROWS_AS(read_json(scratch.path()), InputError);
}

TEST_CASE("the host's memory is the lowest limit of any control group above the process") {
  const Scratch scratch;
  scratch.write("jobs/memory.max", "3000\n");
  scratch.write("jobs/mine/memory.max", "max\n");
  scratch.write("memory/old/memory.limit_in_bytes", "2000\n");
  CHECK(host_memory("0::/jobs/mine\n", scratch.path()) == 3000);
  CHECK(host_memory("5:cpu:/jobs\n4:memory:/old\n", scratch.path()) == 2000);
  CHECK(host_memory("0::/\n", scratch.path()) > 1 << 20);
}

TEST_CASE("free host memory is the least that any control group has left, besides its page cache") {
  const Scratch scratch;
  scratch.write("jobs/memory.max", "3000\n");
  scratch.write("jobs/memory.current", "2900\n");
  scratch.write("jobs/memory.stat", "anon 2400\nfile 500\ninactive_file 300\nactive_file 100\n");
  scratch.write("jobs/mine/memory.max", "1000\n");
  scratch.write("jobs/mine/memory.current", "100\n");
  scratch.write("memory/old/memory.limit_in_bytes", "2000\n");
  scratch.write("memory/old/memory.usage_in_bytes", "1500\n");
  scratch.write("memory/old/memory.stat", "inactive_file 1\ntotal_inactive_file 200\n");
  CHECK(free_host_memory("0::/jobs/mine\n", scratch.path()) == 500);
  CHECK(free_host_memory("4:memory:/old\n", scratch.path()) == 700);
  CHECK(free_host_memory("0::/\n", scratch.path()) > 1 << 20);
}

TEST_CASE("hashes equal the published test vectors") {
  CHECK(Hash().add("a").add("bc").hex() ==
        "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
  CHECK(Hash(Hash::Kind::sha1).add("abc").hex() == "a9993e364706816aba3e25717850c26c9cd0d89d");
}

TEST_CASE("control characters are shown as text") {
  CHECK(printable("a\x1b[2J\r\xc2\x9b\n\té") == "a\\x1b[2J\\x0d\\x9b\n\té");
}

TEST_CASE("only a close word is suggested") {
  const std::vector<std::string> known{"rank", "alpha", "dropout"};
  CHECK(did_you_mean("rnak", known) == " Did you mean \"rank\"?");
  CHECK(did_you_mean("learning_rate", known).empty());
}

TEST_CASE("figures are written for people") {
  CHECK(human_count(-1234567) == "-1,234,567");
  CHECK(human_count(999) == "999");
  CHECK(count_of(1, "step") == "1 step");
  CHECK(count_of(1200, "step") == "1,200 steps");
  CHECK(human_bytes(1234567) == "1.18 MiB");
  CHECK(human_duration(185) == "3m05s");
}

TEST_CASE("random draws are uniform, and streams differ") {
  const RandomKey key = RandomKey(42).with("shuffle");
  std::vector<int> tenths(10);
  for (int i = 0; i < 100'000; ++i) ++tenths.at(static_cast<int>(key.unit(i) * 10));
  for (const int count : tenths) CHECK(std::abs(count - 10'000) < 400);
  CHECK(key.bits(0) != RandomKey(43).with("shuffle").bits(0));
  CHECK(key.with(1).with(2).value() != key.with(2).with(1).value());
}

}  // namespace ftune
