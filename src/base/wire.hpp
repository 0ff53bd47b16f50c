#pragma once

#include <cstdint>
#include <cstring>
#include <map>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <vector>

// The encoding of what vramp's processes on one machine tell each other. Numbers and enums are
// their bytes in memory; strings, vectors and maps are a 32-bit count and then the items; a struct
// is what its `static auto fields(auto& self)` ties, in that order.

namespace vramp::detail {

template <class T>
concept WireScalar = std::is_arithmetic_v<T> || std::is_enum_v<T>;

template <class T>
concept WireStruct = requires(T& value) { T::fields(value); };

/// In place of a bool, which not every byte is.
constexpr std::uint8_t wire_flag(bool value) noexcept { return value ? 1 : 0; }

class WireWriter {
 public:
  template <WireScalar T>
  void put(T value) {
    bytes_.append(reinterpret_cast<const char*>(&value), sizeof value);
  }

  void put(const std::string& value) {
    put(static_cast<std::uint32_t>(value.size()));
    bytes_ += value;
  }

  template <class T>
  void put(const std::vector<T>& values) {
    put(static_cast<std::uint32_t>(values.size()));
    for (const T& value : values) put(value);
  }

  template <class T>
  void put(const std::map<std::string, T>& values) {
    put(static_cast<std::uint32_t>(values.size()));
    for (const auto& [key, value] : values) {
      put(key);
      put(value);
    }
  }

  template <WireStruct T>
  void put(const T& value) {
    std::apply([&](const auto&... field) { (put(field), ...); }, T::fields(value));
  }

  [[nodiscard]] const std::string& bytes() const { return bytes_; }

 private:
  std::string bytes_;
};

/// Safe on any input: it never reads past the end, and makes no more items than there are bytes.
class WireReader {
 public:
  explicit WireReader(std::string_view bytes) : rest_(bytes) {}

  template <WireScalar T>
  void get(T& value) {
    static_assert(!std::is_same_v<T, bool>, "not every byte is a bool");
    const auto bytes = take(sizeof value);
    if (ok_) std::memcpy(&value, bytes.data(), bytes.size());
  }

  void get(std::string& value) { value = take(count()); }

  template <class T>
  void get(std::vector<T>& values) {
    values.clear();
    for (auto left = count(); left > 0 && ok_; --left) get(values.emplace_back());
  }

  template <class T>
  void get(std::map<std::string, T>& values) {
    values.clear();
    for (auto left = count(); left > 0 && ok_; --left) {
      std::string key;
      get(key);
      ok_ = ok_ && (values.empty() || values.rbegin()->first < key);
      get(values[key]);
    }
  }

  template <WireStruct T>
  void get(T& value) {
    std::apply([&](auto&... field) { (get(field), ...); }, T::fields(value));
  }

  /// Whether everything asked for was there.
  [[nodiscard]] bool ok() const { return ok_; }

  /// Whether, also, nothing is left over.
  [[nodiscard]] bool finished() const { return ok_ && rest_.empty(); }

 private:
  std::uint32_t count() {
    std::uint32_t value = 0;
    get(value);
    return value;
  }

  std::string_view take(std::size_t bytes) {
    ok_ = ok_ && bytes <= rest_.size();
    if (!ok_) return {};
    const auto taken = rest_.substr(0, bytes);
    rest_.remove_prefix(bytes);
    return taken;
  }

  std::string_view rest_;
  bool ok_ = true;
};

}  // namespace vramp::detail
