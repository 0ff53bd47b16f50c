#pragma once

#include <protozero/types.hpp>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <vector>

// The files of CRIU's dump hold Protocol Buffers messages. The folder images/ of CRIU's source
// gives the numbers of their fields.

namespace vramp::detail {

/// One message. It keeps the fields that vramp does not know.
class CriuRecord {
 public:
  explicit CriuRecord(std::string_view encoded);
  [[nodiscard]] std::string encode() const;

  /// A field that is absent reads as zero, or as empty.
  [[nodiscard]] std::uint64_t number(std::uint32_t tag) const;
  [[nodiscard]] std::vector<std::uint64_t> numbers(std::uint32_t tag) const;
  [[nodiscard]] std::string bytes(std::uint32_t tag) const;

  /// It removes the field if `values` is empty.
  void set_numbers(std::uint32_t tag, const std::vector<std::uint64_t>& values);

  /// These two go through the records that the field holds.
  void edit(std::uint32_t tag, const std::function<void(CriuRecord&)>& change);
  void erase_if(std::uint32_t tag, const std::function<bool(const CriuRecord&)>& is_unwanted);

 private:
  struct Field {
    protozero::pbf_wire_type type{};
    std::uint64_t number = 0;
    std::string bytes{};
  };

  std::multimap<std::uint32_t, Field> fields_;
};

/// For a file that holds nothing but records. Both throw Error.
std::vector<CriuRecord> read_criu_records(const std::filesystem::path& path);
void edit_criu_records(const std::filesystem::path& path,
                       const std::function<void(CriuRecord&)>& change);

/// This file has a record for each open or mapped file, with one of these fields.
inline constexpr const char* kCriuFileTable = "files.img";
inline constexpr std::uint32_t kCriuRegularFile = 3;
inline constexpr std::uint32_t kCriuInternetSocket = 4;
inline constexpr std::uint32_t kCriuUnixSocket = 16;

}  // namespace vramp::detail
