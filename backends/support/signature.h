// What a caller needs to know of a compiled function.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "ir/expr/dtype.h"
#include "ir/lowered/target.h"
#include "ir/module/module.h"

namespace kiln {

struct HostFunction;

// A parameter or a result.
struct ValueType {
  enum class Kind : uint8_t { kTensor, kInt, kBool, kFloat, kObject };

  Kind kind = Kind::kTensor;
  std::string name;  // of a parameter; may be empty
  // Of a tensor.
  DType dtype = DType::kFloat32;
  std::vector<int64_t> shape;      // -1 where an extent is not a constant
  std::vector<std::string> sizes;  // those extents as text, in order
  bool written = false;            // the function may write into this parameter
};

struct Signature {
  std::string name;
  DeviceKind device = DeviceKind::kCpu;  // what the context and all tensors must be on
  std::vector<ValueType> parameters;
  std::vector<ValueType> results;
};

// With no name, and not written.
ValueType TypeOf(const Function& function, const Operand& operand);

Signature SignatureOf(const HostFunction& host, DeviceKind device);

// "float32[?, 4096]", "int", "object".
std::string ToString(const ValueType& type);

// "norm(x: float32[?, 4096], eps: float) -> float32[?, 4096]".
std::string ToString(const Signature& signature);

}  // namespace kiln
