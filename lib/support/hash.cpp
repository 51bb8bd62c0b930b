#include "support/hash.hpp"

#include <array>

#include <fmt/ranges.h>
#include <openssl/evp.h>

#include "support/error.hpp"

namespace ftune {
namespace {

void check(int status) {
  if (status != 1) throw Error("OpenSSL could not compute a hash");
}

}  // namespace

Hash::Hash(Kind kind) : context_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  check(EVP_DigestInit(context_.get(), kind == Kind::sha256 ? EVP_sha256() : EVP_sha1()));
}

Hash& Hash::add(std::string_view bytes) {
  check(EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size()));
  return *this;
}

std::string Hash::hex() const {
  const Hash copy;  // Finishing a digest ends its context.
  check(EVP_MD_CTX_copy(copy.context_.get(), context_.get()));
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  unsigned size = 0;
  check(EVP_DigestFinal(copy.context_.get(), digest.data(), &size));
  return fmt::format("{:02x}", fmt::join(digest.begin(), digest.begin() + size, ""));
}

std::string hash_file(const Path& path) {
  constexpr std::size_t chunk = 16 << 20;
  const MappedFile file(path);
  Hash hash;
  for (std::size_t start = 0; start < file.bytes().size(); start += chunk) {
    const std::string_view part = file.bytes().substr(start, chunk);
    hash.add(part);
    file.release(part);
  }
  return hash.hex();
}

}  // namespace ftune
