#include "remote/aws_settings.hpp"

#include <fstream>
#include <map>
#include <sstream>

#include "base/settings.hpp"
#include "base/text.hpp"
#include "base/text_file.hpp"
#include "vramp/error.hpp"

namespace vramp::detail {
namespace {

using Profile = std::map<std::string, std::string>;

/// Adds the keys of that profile which are not there yet. Returns whether the file has it.
bool read_profile(const char* variable, const char* usual_name, const std::string& name,
                  Profile& profile) {
  const std::string path = environment(variable).value_or(
      text("{}/.aws/{}", environment("HOME").value_or(""), usual_name));
  std::ostringstream bytes;
  bytes << std::ifstream(path).rdbuf();
  std::istringstream lines(decode_text(bytes.str(), path));
  bool is_found = false;
  bool is_inside = false;
  for (std::string line; std::getline(lines, line);) {
    line = trimmed(line);
    if (line.starts_with('[')) {
      const std::string section = trimmed(line.substr(1, line.find(']') - 1));
      is_inside = section == name || section == "profile " + name;
      is_found = is_found || is_inside;
    } else if (const std::size_t equals = line.find_first_of("=:");
               is_inside && equals != std::string::npos) {
      profile.try_emplace(lower_case(trimmed(line.substr(0, equals))),
                          trimmed(line.substr(equals + 1)));
    }
  }
  return is_found;
}

}  // namespace

AwsSettings AwsSettings::read() {
  const auto chosen = environment("AWS_PROFILE");
  const std::string name = chosen.value_or("default");
  Profile profile;
  const bool has_credentials =
      read_profile("AWS_SHARED_CREDENTIALS_FILE", "credentials", name, profile);
  const bool has_config = read_profile("AWS_CONFIG_FILE", "config", name, profile);
  if (chosen && !has_credentials && !has_config) {
    throw Error(Errc::not_found, name,
                text("AWS_PROFILE names {}, which none of AWS's files has", quote(name)));
  }
  const auto first_of = [&](const char* variable, const char* other_variable, const char* key) {
    return environment(variable).value_or(environment(other_variable).value_or(profile[key]));
  };
  AwsSettings settings{first_of("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "endpoint_url"),
                       first_of("AWS_REGION", "AWS_DEFAULT_REGION", "region"),
                       profile["aws_access_key_id"], profile["aws_secret_access_key"],
                       profile["aws_session_token"]};
  if (settings.region.empty()) settings.region = "us-east-1";
  if (const auto key_id = environment("AWS_ACCESS_KEY_ID")) {
    settings.key_id = *key_id;
    settings.secret = environment("AWS_SECRET_ACCESS_KEY").value_or("");
    settings.session_token = environment("AWS_SESSION_TOKEN").value_or("");
  }
  if (settings.key_id.empty() || !settings.secret.empty()) return settings;
  throw Error(Errc::invalid_argument, "AWS_SECRET_ACCESS_KEY", "the AWS key has no secret",
              "Set AWS_SECRET_ACCESS_KEY, or aws_secret_access_key in the profile.");
}

}  // namespace vramp::detail
