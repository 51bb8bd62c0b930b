#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "support/files.hpp"

struct evp_md_ctx_st;

namespace ftune {

class Hash {
 public:
  enum class Kind { sha256, sha1 };

  explicit Hash(Kind kind = Kind::sha256);

  Hash& add(std::string_view bytes);
  // The digest of what was added so far, in lower-case hexadecimal.
  std::string hex() const;

 private:
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> context_;
};

// The file's SHA-256. Only a little of it is in memory at a time.
std::string hash_file(const Path& path);

}  // namespace ftune
