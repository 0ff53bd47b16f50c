#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "base/descriptor.hpp"

namespace vramp::detail {

/// For exec: valid while `words` is.
std::vector<char*> argument_pointers(const std::vector<std::string>& words);

/// A program whose stdin and stdout are this object. Destruction kills it.
class Child {
 public:
  /// The program is looked for on PATH.
  explicit Child(const std::vector<std::string>& command);
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child();

  [[nodiscard]] pid_t pid() const noexcept { return pid_; }

  [[nodiscard]] bool has_ended() const noexcept;

  void write(std::string_view input);

  /// Without its newline. Throws Error (EPIPE) if the output ends first.
  std::string read_line(const Deadline& deadline);

  /// The rest of its output. Throws Error (ECHILD) if it exits with a failure.
  std::string finish(const Deadline& deadline);

 private:
  std::string program_;
  Descriptor socket_;
  pid_t pid_ = 0;
};

}  // namespace vramp::detail
