#include <nlohmann/json.hpp>

#include "base/text.hpp"
#include "cli/commands.hpp"
#include "cli/terminal.hpp"
#include "format/safetensors.hpp"
#include "vramp/checkpoint.hpp"

namespace vramp::cli {
namespace {

Json checkpoint_json(const CheckpointInfo& model) {
  Json files = Json::array();
  for (const FileInfo& file : model.files) {
    files.push_back({{"path", file.path.native()},
                     {"bytes", file.bytes},
                     {"metadata", Json::object_t(file.metadata.begin(), file.metadata.end())}});
  }
  Json tensors = Json::array();
  for (const TensorInfo& tensor : model.tensors) {
    tensors.push_back({{"name", tensor.name},
                       {"dtype", to_string(tensor.dtype)},
                       {"shape", tensor.shape},
                       {"bytes", tensor.bytes},
                       {"file", model.files[tensor.file].path.native()},
                       {"offset", tensor.offset}});
  }
  return {{"bytes", model.bytes}, {"files", std::move(files)}, {"tensors", std::move(tensors)}};
}

void print_checkpoint(const CheckpointInfo& model) {
  using detail::human_bytes, detail::printable, detail::text;
  Table table("lllr");
  table.add({"TENSOR", "TYPE", "SHAPE", "SIZE"});
  for (const TensorInfo& tensor : model.tensors) {
    table.add({tensor.name, std::string(to_string(tensor.dtype)), detail::shape_text(tensor.shape),
               human_bytes(tensor.bytes)});
  }
  table.print();
  std::string summary = "\n";
  for (const FileInfo& file : model.files) {
    summary += text("{} ({})\n", printable(file.path.native()), human_bytes(file.bytes));
    for (const auto& [key, value] : file.metadata) {
      summary += text("  {}: {}\n", printable(key), printable(value));
    }
  }
  print(text("{}\n{} in {}, {}\n", summary, detail::count_of(model.tensors.size(), "tensor"),
             detail::count_of(model.files.size(), "file"), human_bytes(model.bytes)));
}

}  // namespace

void inspect(const std::string& path, Format format) {
  const CheckpointInfo model = vramp::inspect(path);
  if (format == Format::json) {
    print_json(checkpoint_json(model));
  } else {
    print_checkpoint(model);
  }
}

}  // namespace vramp::cli
