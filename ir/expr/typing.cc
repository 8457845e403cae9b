#include "ir/expr/typing.h"

#include <algorithm>
#include <string>

#include "absl/strings/str_join.h"
#include "ir/expr/attention.h"
#include "ir/expr/build.h"
#include "ir/expr/reducer.h"
#include "ir/expr/status.h"

namespace kiln {
namespace {

bool IsIndex(Expr expr) { return expr->dtype == DType::kIndex; }

bool IsPartOfState(DType type, std::span<const Expr> state, int64_t payload) {
  const int64_t reducer = payload >> 8;
  const auto part = static_cast<size_t>(payload & 0xff);
  return reducer >= 0 && reducer <= static_cast<int64_t>(Reducer::kSoftmax) &&
         part < state.size() && state[part]->dtype == type &&
         AcceptsState(static_cast<Reducer>(reducer), state);
}

bool IsWellTyped(Op op, DType type, std::span<const Expr> operands, int64_t payload) {
  switch (op) {
    case Op::kConstant:
      return true;
    case Op::kSymbol:
      return type == DType::kIndex || type == DType::kBool || type == DType::kFloat64;
    case Op::kAxis:
      return type == DType::kIndex && IsIndex(operands[0]);
    case Op::kLoad:
      return !operands.empty() && operands[0]->dtype == DType::kBool &&
             std::ranges::all_of(operands.subspan(1), IsIndex);
    case Op::kCheckIndex:
      return type == DType::kIndex && operands[0]->dtype == DType::kBool &&
             operands[1]->dtype == DType::kInt64 && IsIndex(operands[2]);
    case Op::kReduce:
      return IsPartOfState(type, operands, payload);
    case Op::kScan:
      return operands.size() > 2 && IsIndex(operands[0]) && operands[1]->dtype == DType::kBool &&
             IsPartOfState(type, operands.subspan(2), payload);
    case Op::kSort: {
      const DType key = operands[1]->dtype;
      const int64_t bits = payload >> 8;
      const int64_t part = payload & 0xff;
      return IsIndex(operands[0]) && (key == DType::kUInt32 || key == DType::kUInt64) && bits > 0 &&
             bits <= int64_t{8} * ByteSize(key) && part < 2 &&
             type == (part == 0 ? key : DType::kIndex);
    }
    case Op::kAttend:
    case Op::kDot:
      return IsFloat(type) && ByteSize(type) >= 4 && operands[0]->dtype == type &&
             operands[1]->dtype == type &&
             (op == Op::kDot ? payload == 0 || payload == 1
                             : operands[2]->dtype == DType::kBool &&
                                   (payload < 3 || payload == kLinearAttention));
    case Op::kCast:
      // A float has no defined place among the exact integers.
      return type != DType::kIndex || !IsFloat(operands[0]->dtype);
    case Op::kBitcast: {
      const auto has_bits = [](DType of) { return of != DType::kIndex && of != DType::kBool; };
      return has_bits(type) && has_bits(operands[0]->dtype) &&
             ByteSize(type) == ByteSize(operands[0]->dtype);
    }
    default:
      return ResultType(op, operands) == type;
  }
}

}  // namespace

absl::Status VerifyTyping(Op op, DType type, std::span<const Expr> operands, int64_t payload) {
  const OpInfo& info = Info(op);
  if (!AllowedInStages(op)) {
    return ValueError(std::string(info.name), " belongs to lowered code, not to a module");
  }
  if (info.arity >= 0 && operands.size() != static_cast<size_t>(info.arity)) {
    return ValueError(std::string(info.name), " takes ", info.arity, " operands, not ",
                      operands.size());
  }
  if (IsWellTyped(op, type, operands, payload)) return absl::OkStatus();
  const auto type_of = [](std::string* out, Expr operand) { *out += Name(operand->dtype); };
  const bool names_type = op == Op::kCast || op == Op::kBitcast || op == Op::kSymbol;
  const bool on_float8 =
      !names_type && std::ranges::any_of(operands, [](Expr e) { return IsFloat8(e->dtype); });
  return ValueError(
      std::string(info.name), names_type ? " to " + std::string(Name(type)) : "",
      " does not take (", absl::StrJoin(operands, ", ", type_of), ")",
      on_float8 && op != Op::kSelect ? "; float8 is for storage, so cast it first" : "");
}

}  // namespace kiln
