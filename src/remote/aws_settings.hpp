#pragma once

#include <string>

namespace vramp::detail {

/// What AWS's own tools would use. Variables come before the profile's files.
struct AwsSettings {
  std::string endpoint;  ///< Empty for AWS itself.
  std::string region;
  std::string key_id;  ///< Empty if there are no keys, and requests are then not signed.
  std::string secret;
  std::string session_token;

  /// Throws Error if AWS_PROFILE names a profile that does not exist, or a key lacks its secret.
  static AwsSettings read();
};

}  // namespace vramp::detail
