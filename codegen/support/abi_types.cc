#include "codegen/support/abi_types.h"

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "ir/expr/dtype.h"
#include "kiln/abi.h"

namespace kiln {
namespace {

// The table cannot include the header that names its codes.
static_assert(Info(DType::kInt8).dlpack_code == KILN_INT &&
              Info(DType::kUInt8).dlpack_code == KILN_UINT &&
              Info(DType::kFloat32).dlpack_code == KILN_FLOAT &&
              Info(DType::kBFloat16).dlpack_code == KILN_BFLOAT &&
              Info(DType::kBool).dlpack_code == KILN_BOOL &&
              Info(DType::kFloat8E4M3FN).dlpack_code == KILN_FLOAT8_E4M3FN &&
              Info(DType::kFloat8E5M2).dlpack_code == KILN_FLOAT8_E5M2);

// By code and by size in bytes, since each call looks up the types of all its arrays.
constexpr auto kTypesByCode = [] {
  std::array<std::array<std::optional<DType>, 9>, 16> types = {};
  for (size_t i = 0; i < kElementTypeCount; ++i) {
    types[kDTypes[i].dlpack_code][kDTypes[i].bits / 8] = std::optional(static_cast<DType>(i));
  }
  return types;
}();

}  // namespace

std::optional<DType> FromAbi(KilnDataType type) {
  if (type.lanes != 1 || type.code >= kTypesByCode.size() || type.bits % 8 != 0 || type.bits > 64) {
    return std::nullopt;
  }
  return kTypesByCode[type.code][type.bits / 8];
}

KilnDataType ToAbi(DType type) {
  return {
      .code = Info(type).dlpack_code, .bits = static_cast<uint8_t>(Info(type).bits), .lanes = 1};
}

}  // namespace kiln
