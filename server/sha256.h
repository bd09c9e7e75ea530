#ifndef TEMPER_SERVER_SHA256_H_
#define TEMPER_SERVER_SHA256_H_

#include <openssl/evp.h>

#include <memory>
#include <string>
#include <string_view>

#include "absl/log/absl_check.h"
#include "absl/strings/escaping.h"

namespace temper {

class Sha256 {
 public:
  Sha256() { ABSL_CHECK(EVP_DigestInit(context_.get(), EVP_sha256())); }

  Sha256& Add(std::string_view bytes) {
    ABSL_CHECK(EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size()));
    return *this;
  }

  // Ends the hash.
  std::string Hex() {
    std::string digest(32, '\0');
    auto* bytes = reinterpret_cast<unsigned char*>(digest.data());
    ABSL_CHECK(EVP_DigestFinal(context_.get(), bytes, nullptr));
    return absl::BytesToHexString(digest);
  }

 private:
  std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> context_{EVP_MD_CTX_new(), EVP_MD_CTX_free};
};

}  // namespace temper

#endif  // TEMPER_SERVER_SHA256_H_
