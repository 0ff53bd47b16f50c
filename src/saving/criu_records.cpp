#include "saving/criu_records.hpp"

#include <fcntl.h>
#include <protozero/pbf_reader.hpp>
#include <protozero/pbf_writer.hpp>

#include "base/descriptor.hpp"

namespace vramp::detail {
namespace {

using protozero::pbf_wire_type;

// A file has its magic numbers, and then each record after its length.
constexpr std::size_t kCriuMagicBytes = 8;
using RecordLength = std::uint32_t;

std::string contents_of_dump_file(const std::filesystem::path& path) {
  return read_to_end(Descriptor::open(path, O_RDONLY).get(), path);
}

std::vector<CriuRecord> records_in(std::string_view file) {
  std::vector<CriuRecord> records;
  for (auto rest = file.substr(kCriuMagicBytes); !rest.empty();) {
    const auto length = first_in<RecordLength>(rest);
    records.emplace_back(rest.substr(sizeof length, length));
    rest = rest.substr(sizeof length + length);
  }
  return records;
}

}  // namespace

CriuRecord::CriuRecord(std::string_view encoded) {
  for (protozero::pbf_reader reader(encoded.data(), encoded.size()); reader.next();) {
    const pbf_wire_type type = reader.wire_type();
    Field& field = fields_.emplace(reader.tag(), Field{type})->second;
    if (type == pbf_wire_type::varint) field.number = reader.get_uint64();
    if (type == pbf_wire_type::fixed32) field.number = reader.get_fixed32();
    if (type == pbf_wire_type::fixed64) field.number = reader.get_fixed64();
    if (type == pbf_wire_type::length_delimited) field.bytes = reader.get_bytes();
  }
}

std::string CriuRecord::encode() const {
  std::string encoded;
  protozero::pbf_writer writer(encoded);
  for (const auto& [tag, field] : fields_) {
    const pbf_wire_type type = field.type;
    if (type == pbf_wire_type::varint) writer.add_uint64(tag, field.number);
    if (type == pbf_wire_type::fixed32)
      writer.add_fixed32(tag, static_cast<std::uint32_t>(field.number));
    if (type == pbf_wire_type::fixed64) writer.add_fixed64(tag, field.number);
    if (type == pbf_wire_type::length_delimited) writer.add_bytes(tag, field.bytes);
  }
  return encoded;
}

std::uint64_t CriuRecord::number(std::uint32_t tag) const {
  const auto found = fields_.find(tag);
  return found != fields_.end() ? found->second.number : 0;
}

std::vector<std::uint64_t> CriuRecord::numbers(std::uint32_t tag) const {
  std::vector<std::uint64_t> values;
  for (auto [one, end] = fields_.equal_range(tag); one != end; ++one)
    values.push_back(one->second.number);
  return values;
}

std::string CriuRecord::bytes(std::uint32_t tag) const {
  const auto found = fields_.find(tag);
  return found != fields_.end() ? found->second.bytes : std::string();
}

void CriuRecord::set_numbers(std::uint32_t tag, const std::vector<std::uint64_t>& values) {
  fields_.erase(tag);
  for (const std::uint64_t value : values)
    fields_.emplace(tag, Field{pbf_wire_type::varint, value});
}

void CriuRecord::edit(std::uint32_t tag, const std::function<void(CriuRecord&)>& change) {
  for (auto [one, end] = fields_.equal_range(tag); one != end; ++one) {
    CriuRecord inner(one->second.bytes);
    change(inner);
    one->second.bytes = inner.encode();
  }
}

void CriuRecord::erase_if(std::uint32_t tag,
                          const std::function<bool(const CriuRecord&)>& is_unwanted) {
  std::erase_if(fields_, [&](const auto& one) {
    return one.first == tag && is_unwanted(CriuRecord(one.second.bytes));
  });
}

std::vector<CriuRecord> read_criu_records(const std::filesystem::path& path) {
  return records_in(contents_of_dump_file(path));
}

void edit_criu_records(const std::filesystem::path& path,
                       const std::function<void(CriuRecord&)>& change) {
  const std::string before = contents_of_dump_file(path);
  std::string after = before.substr(0, kCriuMagicBytes);
  for (CriuRecord& record : records_in(before)) {
    change(record);
    const std::string encoded = record.encode();
    const auto length = static_cast<RecordLength>(encoded.size());
    after.append(reinterpret_cast<const char*>(&length), sizeof length).append(encoded);
  }
  write_all(Descriptor::open(path, O_WRONLY | O_TRUNC).get(), bytes_of(after), path);
}

}  // namespace vramp::detail
