#pragma once

#include <protozero/pbf_reader.hpp>
#include <protozero/pbf_writer.hpp>

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "base/fields.hpp"

// The encoding of records (base/fields.hpp), which is that of Protocol Buffers. Signed numbers are
// sint64, and other numbers, enums and flags uint64. A vector is a repeated field, and a map is a
// repeated record whose fields 1 and 2 are the key and the value.
//
// Every record travels in the same envelope: the bytes of kEnvelopePrefix, and then one field whose
// number is the record's kind.

namespace vramp::detail {

/// A magic number and the format's version. Version 1 had fields without numbers.
inline constexpr std::string_view kEnvelopePrefix{"vrmp\2\0\0\0", 8};

template <class T>
concept Record = requires(T& value) { T::fields(value); };

template <Record T>
std::string encode_fields(const T& record);

/// Safe on any input. Throws protozero::exception if that is malformed.
template <Record T>
void decode_fields(std::string_view bytes, T& record);

namespace record_encoding {

template <class Key, class Value>
struct MapEntry {
  Key key{};
  Value value{};

  static auto fields(auto& self) { return std::tuple(field(1, self.key), field(2, self.value)); }
};

template <class T>
void put(protozero::pbf_writer& writer, std::uint32_t number, const T& value) {
  if constexpr (Record<T>) {
    writer.add_message(number, encode_fields(value));
  } else if constexpr (std::is_same_v<T, std::string>) {
    writer.add_string(number, value);
  } else if constexpr (std::is_enum_v<T>) {
    put(writer, number, static_cast<std::underlying_type_t<T>>(value));
  } else if constexpr (std::is_signed_v<T>) {
    writer.add_sint64(number, value);
  } else {
    writer.add_uint64(number, static_cast<std::uint64_t>(value));
  }
}

template <class T>
void put(protozero::pbf_writer& writer, std::uint32_t number, const std::vector<T>& values) {
  for (const T& value : values) put(writer, number, value);
}

template <class Key, class Value>
void put(protozero::pbf_writer& writer, std::uint32_t number, const std::map<Key, Value>& values) {
  for (const auto& [key, value] : values) put(writer, number, MapEntry<Key, Value>{key, value});
}

inline void require(bool is_well_formed) {
  if (!is_well_formed) throw protozero::exception();
}

inline std::string_view get_bytes(protozero::pbf_reader& reader) {
  require(reader.wire_type() == protozero::pbf_wire_type::length_delimited);
  const protozero::data_view view = reader.get_view();
  return {view.data(), view.size()};
}

template <class T>
void get(protozero::pbf_reader& reader, T& value) {
  if constexpr (Record<T>) {
    decode_fields(get_bytes(reader), value);
  } else if constexpr (std::is_same_v<T, std::string>) {
    value = get_bytes(reader);
  } else if constexpr (std::is_enum_v<T>) {
    std::underlying_type_t<T> number{};
    get(reader, number);
    value = static_cast<T>(number);
  } else {
    require(reader.wire_type() == protozero::pbf_wire_type::varint);
    const std::uint64_t bits = reader.get_uint64();
    if constexpr (std::is_signed_v<T>) {
      value = static_cast<T>(protozero::decode_zigzag64(bits));
      require(protozero::encode_zigzag64(value) == bits);
    } else {
      value = static_cast<T>(bits);
      require(static_cast<std::uint64_t>(value) == bits);
    }
  }
}

template <class T>
void get(protozero::pbf_reader& reader, std::vector<T>& values) {
  get(reader, values.emplace_back());
}

template <class Key, class Value>
void get(protozero::pbf_reader& reader, std::map<Key, Value>& values) {
  MapEntry<Key, Value> entry;
  get(reader, entry);
  values[entry.key] = entry.value;
}

}  // namespace record_encoding

template <Record T>
std::string encode_fields(const T& record) {
  std::string bytes;
  protozero::pbf_writer writer(bytes);
  std::apply([&](auto... each) { (record_encoding::put(writer, each.number, each.value), ...); },
             T::fields(record));
  return bytes;
}

template <Record T>
void decode_fields(std::string_view bytes, T& record) {
  for (protozero::pbf_reader reader(bytes.data(), bytes.size()); reader.next();) {
    const auto take = [&](auto known) {
      if (known.number != reader.tag()) return false;
      record_encoding::get(reader, known.value);
      return true;
    };
    if (!std::apply([&](auto... each) { return (take(each) || ...); }, T::fields(record)))
      reader.skip();
  }
}

struct Envelope {
  std::uint32_t kind = 0;
  std::string_view fields;  ///< Encoded.

  [[nodiscard]] std::string encode() const;

  /// The result points into `bytes`. Nothing if they are not exactly one envelope.
  static std::optional<Envelope> decode(std::string_view bytes);

  /// Nothing if the fields are malformed.
  template <Record T>
  [[nodiscard]] std::optional<T> as() const {
    try {
      T record{};
      decode_fields(fields, record);
      return record;
    } catch (const protozero::exception&) {
      return std::nullopt;
    }
  }
};

/// For a record that has a `kKind`.
template <Record T>
std::string encode_record(const T& record) {
  return Envelope{static_cast<std::uint32_t>(T::kKind), encode_fields(record)}.encode();
}

/// Nothing if `bytes` are malformed, or hold another kind of record.
template <Record T>
std::optional<T> decode_record(std::string_view bytes) {
  const auto envelope = Envelope::decode(bytes);
  if (!envelope || envelope->kind != static_cast<std::uint32_t>(T::kKind)) return std::nullopt;
  return envelope->as<T>();
}

}  // namespace vramp::detail
