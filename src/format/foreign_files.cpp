#include "format/foreign_files.hpp"

#include "base/text.hpp"
#include "format/json_events.hpp"

namespace vramp::detail {
namespace {

bool is_pickle(std::string_view start) {
  using namespace std::string_view_literals;
  if (start.starts_with("PK\x03\x04")) return true;  // torch.save writes a zip of pickles.
  // Protocols 2 to 5. A header's length can begin like that too, but then its top bytes are zero.
  return start.size() >= 8 && start[0] == '\x80' && start[1] >= 2 && start[1] <= 5 &&
         (start[2] == '\x95' || start.substr(4, 4) != "\0\0\0\0"sv);
}

bool is_text(std::string_view start) {
  for (const char letter : start) {
    if (static_cast<unsigned char>(letter) < ' ' && letter != '\n' && letter != '\r' &&
        letter != '\t') {
      return false;
    }
  }
  return !start.empty();
}

}  // namespace

void refuse_foreign_file(std::string_view start, const std::string& file) {
  if (is_pickle(start)) throw pickle_error(file);
  if (start.starts_with("GGUF")) {
    throw invalid_file(file, "is a GGUF file",
                       "vramp reads safetensors. Use that release of the model.");
  }
  if (start.size() < 8 || !is_text(start)) return;
  if (start.starts_with("\xEF\xBB\xBF")) start.remove_prefix(3);
  start.remove_prefix(std::min(start.find_first_not_of(" \t\r\n"), start.size()));
  if (start.starts_with("version https://git-lfs")) {
    throw invalid_file(file, "is a Git LFS pointer, not the file that it stands for",
                       "Run `git lfs pull` in that repository.");
  }
  if (start.starts_with('<')) {
    throw invalid_file(file, "is an HTML or XML page, probably the error page of a failed download",
                       "Check the address and your access to the model, and download it again. "
                       "The address of a folder must end in /.");
  }
  const auto line = start.substr(0, std::min<std::size_t>(start.find_first_of("\r\n"), 80));
  throw invalid_file(
      file, text("is not part of a model: it is text that starts with {}", quote(line)),
      "If that is a server's error message, check your access and download it again.");
}

Error pickle_error(const std::string& file) {
  return invalid_file(
      file,
      "is a pickle or zip checkpoint, which only vramp.torch.load_file opens, through PyTorch's "
      "weights-only reader, and only if it is given the file itself",
      "To convert it to safetensors: python -c \"import sys, vramp.torch as v; "
      "v.save_file(v.load_file(sys.argv[1], 'cpu'), sys.argv[2])\" CHECKPOINT model.safetensors");
}

}  // namespace vramp::detail
