// Images and link inputs as bytes, and the checksummed envelope of the files that hold them.
//
// A number is 8 bytes, little-endian. A string or a list is its length, then its contents.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "absl/status/statusor.h"
#include "backends/link/image.h"

namespace kiln {

// The fields of each struct, in the order of the bytes. Saved programs of every release hold
// LinkInputs::Source; the others are read only by the build that wrote them.
void Fields(auto& visit, LinkInputs::Source& source) { visit(source.on_cpu, source.text); }
void Fields(auto& visit, Targets& targets) { visit(targets.main, targets.cpu); }
void Fields(auto& visit, Target& target) {
  // A binding fails to compile when the struct gains a field.
  auto& [kind, arch, features, vector_bytes, has_fma, generation, warp_lanes, processors,
         max_cluster] = target;
  visit(kind, arch, features, vector_bytes, has_fma, generation, warp_lanes, processors,
        max_cluster);
}
void Fields(auto& visit, ValueType& type) {
  auto& [kind, name, dtype, shape, sizes, written] = type;
  visit(kind, name, dtype, shape, sizes, written);
}
void Fields(auto& visit, Signature& signature) {
  auto& [name, device, parameters, results] = signature;
  visit(name, device, parameters, results);
}
void Fields(auto& visit, DeviceCode& code) {
  auto& [kernels, source, compiled] = code;
  auto& [binary, assembly, log, least_driver] = compiled;
  visit(kernels, source, binary, assembly, log, least_driver);
}
void Fields(auto& visit, Image& image) {
  auto& [functions, imports, objects, device, kernel_count] = image;
  visit(functions, imports, objects, device, kernel_count);
}

// The greatest value of each enumeration in them.
constexpr DeviceKind Greatest(DeviceKind) { return DeviceKind::kHip; }
constexpr DType Greatest(DType) { return static_cast<DType>(kElementTypeCount - 1); }
constexpr ValueType::Kind Greatest(ValueType::Kind) { return ValueType::Kind::kObject; }

class Encoder {
 public:
  void operator()(const auto&... values) { (Put(values), ...); }
  std::string Take() { return std::move(bytes_); }

 private:
  void PutNumber(uint64_t number);
  void Put(const std::string& text);

  template <typename T>
  void Put(const std::vector<T>& list) {
    PutNumber(list.size());
    for (const T& item : list) Put(item);
  }

  template <typename T>
  void Put(const T& value) {
    if constexpr (std::is_class_v<T>) {
      Fields(*this, const_cast<T&>(value));  // only read
    } else {
      PutNumber(static_cast<uint64_t>(value));
    }
  }

  std::string bytes_;
};

class Decoder {
 public:
  explicit Decoder(std::string_view bytes) : rest_(bytes) {}

  void operator()(auto&... values) { (Get(values), ...); }
  // Whether the values took exactly all the bytes, and each number suited its type.
  bool Finished() const { return !failed_ && rest_.empty(); }

 private:
  uint64_t GetNumber();
  void Get(std::string& text);

  template <typename T>
  void Get(std::vector<T>& list) {
    for (uint64_t left = GetNumber(); left > 0 && !failed_; --left) Get(list.emplace_back());
  }

  template <typename T>
  void Get(T& value) {
    if constexpr (std::is_class_v<T>) {
      Fields(*this, value);
    } else {
      const uint64_t number = GetNumber();
      value = static_cast<T>(number);
      failed_ |= static_cast<uint64_t>(value) != number;
      if constexpr (std::is_enum_v<T>) failed_ |= value > Greatest(value);
    }
  }

  std::string_view rest_;
  bool failed_ = false;
};

std::string Encode(const auto&... values) {
  Encoder encoder;
  encoder(values...);
  return encoder.Take();
}

// Fills empty values. False if the bytes do not hold exactly those.
[[nodiscard]] bool Decode(std::string_view bytes, auto&... values) {
  Decoder decoder(bytes);
  decoder(values...);
  return decoder.Finished();
}

// The 32 bytes of BLAKE3.
std::string DigestOf(std::string_view bytes);

struct FileFormat {
  std::string_view magic;  // 8 bytes
  uint64_t version;
  const char* title;  // "a saved Kiln program"
};

// No larger file is read.
inline constexpr uint64_t kMaxFileBytes = uint64_t{4} << 30;

// The magic, the version, the payload as a string, and the digest of those three.
std::string Seal(const FileFormat& format, std::string_view payload);

// The payload, within `file`. An error's message starts with "it".
absl::StatusOr<std::string_view> Unseal(const FileFormat& format, std::string_view file);

}  // namespace kiln
