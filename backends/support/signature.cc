#include "backends/support/signature.h"

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "ir/lowered/host.h"
#include "ir/text/print.h"

namespace kiln {
namespace {

std::string Joined(const std::vector<ValueType>& types) {
  return absl::StrJoin(types, ", ", [](std::string* out, const ValueType& type) {
    absl::StrAppend(out, type.name, type.name.empty() ? "" : ": ", ToString(type));
  });
}

}  // namespace

ValueType TypeOf(const Function& function, const Operand& operand) {
  if (const auto* scalar = std::get_if<Expr>(&operand)) {
    if ((*scalar)->dtype == DType::kBool) return {.kind = ValueType::Kind::kBool};
    return {.kind = IsFloat((*scalar)->dtype) ? ValueType::Kind::kFloat : ValueType::Kind::kInt};
  }
  const Tensor& tensor = function.tensors[std::get<TensorId>(operand)];
  if (tensor.opaque) return {.kind = ValueType::Kind::kObject};
  ValueType type = {.dtype = tensor.dtype};
  for (const Expr extent : tensor.shape) {
    type.shape.push_back(IntegerOf(extent).value_or(-1));
    if (type.shape.back() < 0) type.sizes.push_back(ToString(extent));
  }
  return type;
}

Signature SignatureOf(const HostFunction& host, DeviceKind device) {
  const Function& function = host.interface;
  const absl::flat_hash_set<TensorId> written(host.written.begin(), host.written.end());
  Signature signature = {.name = function.name, .device = device};
  for (const Operand& parameter : function.parameters) {
    ValueType& type = signature.parameters.emplace_back(TypeOf(function, parameter));
    if (const auto* id = std::get_if<TensorId>(&parameter)) {
      type.name = function.tensors[*id].name;
      type.written = written.contains(*id);
    } else if (const Expr scalar = std::get<Expr>(parameter); scalar->op == Op::kSymbol) {
      type.name = function.pool->InfoOf(scalar).name;
    }
  }
  for (const Operand& result : function.results) {
    signature.results.push_back(TypeOf(function, result));
  }
  return signature;
}

std::string ToString(const ValueType& type) {
  switch (type.kind) {
    case ValueType::Kind::kInt:
      return "int";
    case ValueType::Kind::kBool:
      return "bool";
    case ValueType::Kind::kFloat:
      return "float";
    case ValueType::Kind::kObject:
      return "object";
    case ValueType::Kind::kTensor:
      break;
  }
  const std::string shape = absl::StrJoin(type.shape, ", ", [](std::string* out, int64_t extent) {
    absl::StrAppend(out, extent < 0 ? "?" : absl::StrCat(extent));
  });
  return absl::StrCat(type.written ? "written " : "", std::string(Name(type.dtype)), "[", shape,
                      "]");
}

std::string ToString(const Signature& signature) {
  const std::string results = Joined(signature.results);
  return absl::StrCat(signature.name, "(", Joined(signature.parameters), ") -> ",
                      signature.results.size() == 1 ? results : "(" + results + ")");
}

}  // namespace kiln
