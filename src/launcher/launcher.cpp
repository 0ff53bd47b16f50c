// The `vramp` that pip puts on PATH. The real command has to stay inside the Python package, beside
// its library, and where that is depends on the Python that installed it. So this finds it there
// and becomes it, without starting Python.

#include <glob.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <span>
#include <string>

namespace {

/// Where packages are, from the folder above this program's.
constexpr std::array kPackageFolders{
    "/lib*/python3*/*-packages",  // An environment, a user's home, or the system.
    "",                           // `pip install --target`.
    "/..",                        // An unpacked wheel that an installer links to.
};

/// So that no character of a folder's name is taken for a wildcard.
std::string escaped(const std::string& path) {
  std::string pattern;
  for (const char letter : path) pattern += letter == '/' ? "/" : std::string{'\\', letter};
  return pattern;
}

/// Several versions of Python can share one prefix. The package that was installed last also wrote
/// this program, so that one is meant.
std::string newest_match(const std::string& pattern) {
  glob_t found{};
  glob(pattern.c_str(), 0, nullptr, &found);
  std::string newest;
  time_t latest = 0;
  for (const char* path : std::span(found.gl_pathv, found.gl_pathc)) {
    struct stat status{};
    if (stat(path, &status) != 0 || status.st_ctime < latest) continue;
    latest = status.st_ctime;
    newest = path;
  }
  globfree(&found);
  return newest;
}

}  // namespace

int main(int /*argc*/, char** argv) {
  std::array<char, 4096> self{};
  std::string prefix;
  if (readlink("/proc/self/exe", self.data(), self.size() - 1) > 0) prefix = self.data();
  for (int level = 0; level < 2; ++level) prefix = prefix.substr(0, prefix.rfind('/'));
  for (const char* packages : kPackageFolders) {
    const std::string command = newest_match(escaped(prefix) + packages + "/vramp/bin/vramp");
    if (command.empty()) continue;
    execv(command.c_str(), argv);
    std::fprintf(stderr, "vramp: cannot run '%s': %s.\n", command.c_str(), std::strerror(errno));
    return 1;
  }
  std::fprintf(stderr,
               "vramp: the Python package vramp is not installed under '%s'.\n"
               "Install it again, or run `python -m vramp`.\n",
               prefix.c_str());
  return 1;
}
