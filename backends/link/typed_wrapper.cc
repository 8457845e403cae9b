#include "backends/link/typed_wrapper.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <variant>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/substitute.h"
#include "backends/support/symbols.h"
#include "ir/expr/traverse.h"
#include "ir/text/print.h"

namespace kiln {
namespace {

// C has no short floats, so those are their bits.
std::string ElementInC(DType type) {
  if (IsFloat(type) && !IsShortFloat(type)) return type == DType::kFloat32 ? "float" : "double";
  return absl::StrCat(IsSigned(type) ? "int" : "uint", Info(type).bits, "_t");
}

// Unsigned arithmetic wraps where a size is absurd, and the function then refuses the call.
const char* FormulaInC(Op op) {
  switch (op) {
    case Op::kAdd:
      return "(int64_t)((uint64_t)$0 + (uint64_t)$1)";
    case Op::kSub:
      return "(int64_t)((uint64_t)$0 - (uint64_t)$1)";
    case Op::kMul:
      return "(int64_t)((uint64_t)$0 * (uint64_t)$1)";
    case Op::kFloorDiv:
      return "kiln_typed_divide($0, $1)";
    case Op::kMod:
      return "(int64_t)((uint64_t)$0 - (uint64_t)kiln_typed_divide($0, $1) * (uint64_t)$1)";
    case Op::kMin:
      return "$0 < $1 ? $0 : $1";
    case Op::kMax:
      return "$0 < $1 ? $1 : $0";
    case Op::kLess:
      return "$0 < $1";
    case Op::kLessEqual:
      return "$0 <= $1";
    case Op::kEqual:
      return "$0 == $1";
    case Op::kNotEqual:
      return "$0 != $1";
    case Op::kAnd:
      return "$0 & $1";
    case Op::kOr:
      return "$0 | $1";
    case Op::kSelect:
      return "$0 ? $1 : $2";
    default:
      return nullptr;
  }
}

class WrapperWriter {
 public:
  explicit WrapperWriter(const HostFunction& host)
      : function_(host.interface), written_(host.written.begin(), host.written.end()) {}

  std::string Write(const std::string& name, const std::string& symbol) {
    const std::vector<std::string> sizes = NameSymbols();
    const size_t arguments = function_.parameters.size();
    const size_t results = function_.results.size();
    for (size_t i = 0; i < arguments; ++i) AddArgument(i);
    parameters_.insert(parameters_.end(), sizes.begin(), sizes.end());
    for (size_t i = 0; i < results; ++i) AddResult(i);
    // C has no empty arrays.
    return absl::StrCat("static inline KilnStatus ", name, "(\n    ",
                        absl::StrJoin(parameters_, ",\n    "), ") {\n  KilnValue values[",
                        arguments + results + 1, "];\n", "  memset(values, 0, sizeof values);\n",
                        before_, "  const KilnStatus status = ", symbol, "(context, values, ",
                        arguments, ", values + ", arguments, ", ", results, ");\n",
                        after_.empty() ? "" : "  if (status != KILN_OK) return status;\n", after_,
                        "  return status;\n}\n\n");
  }

 private:
  // With a last underscore, it is no keyword, no usual macro and none of the wrapper's own names.
  std::string NewName(const std::string& wanted, const char* otherwise) {
    const std::vector<std::string> words =
        absl::StrSplit(IdentifierCharacters(wanted), '_', absl::SkipEmpty());
    std::string stem = absl::StrJoin(words, "_");
    if (stem.empty() || absl::ascii_isdigit(stem.front())) stem.insert(0, otherwise);
    std::string name = stem + "_";
    while (!names_.insert(name).second) name = absl::StrCat(stem, "_", ++repeats_, "_");
    return name;
  }

  // Returns the declarations of the sizes and strides that the tensors among the parameters bind.
  std::vector<std::string> NameSymbols() {
    for (const Operand& parameter : function_.parameters) {
      if (const auto* scalar = std::get_if<Expr>(&parameter)) {
        texts_[*scalar] = NewName(function_.pool->InfoOf(*scalar).name, "number");
      }
    }
    std::vector<std::string> declarations;
    for (const Operand& parameter : function_.parameters) {
      const auto* id = std::get_if<TensorId>(&parameter);
      if (id == nullptr) continue;
      for (const Indices* list : {&function_.tensors[*id].shape, &function_.tensors[*id].strides}) {
        for (const Expr entry : *list) {
          if (entry->op != Op::kSymbol || texts_.contains(entry)) continue;
          texts_[entry] = NewName(function_.pool->InfoOf(entry).name, "size");
          declarations.push_back("int64_t " + texts_[entry]);
        }
      }
    }
    return declarations;
  }

  bool CanCompute(const Indices& roots) const {
    return std::ranges::all_of(
        PostOrder(roots, [&](Expr node) { return texts_.contains(node); }), [](Expr node) {
          const auto is_whole = [](Expr e) {
            return e->dtype == DType::kIndex || e->dtype == DType::kBool;
          };
          return is_whole(node) && std::ranges::all_of(node->operands, is_whole) &&
                 (node->op == Op::kConstant || FormulaInC(node->op) != nullptr);
        });
  }

  std::string Compute(Expr root) {
    for (const Expr node : PostOrder({&root, 1}, [&](Expr e) { return texts_.contains(e); })) {
      if (node->op == Op::kConstant) {
        texts_[node] = node->payload == INT64_MIN ? "INT64_MIN" : absl::StrCat(node->payload);
        continue;
      }
      std::vector<std::string> operands(3);
      for (size_t i = 0; i < node->operands.size(); ++i) operands[i] = texts_.at(node[i]);
      const std::string name = absl::StrCat("v", texts_.size());
      absl::StrAppend(&before_, "  const int64_t ", name, " = ",
                      absl::Substitute(FormulaInC(node->op), operands[0], operands[1], operands[2]),
                      ";\n");
      texts_[node] = name;
    }
    return texts_.at(root);
  }

  // False if only a KilnValue can describe the tensor.
  bool AddPointer(const Tensor& tensor, const std::string& name, bool is_const, size_t place) {
    Indices dimensions = tensor.shape;
    dimensions.insert(dimensions.end(), tensor.strides.begin(), tensor.strides.end());
    if (tensor.opaque || !CanCompute(dimensions)) return false;
    std::string layout = absl::StrCat(std::string(Name(tensor.dtype)), ShapeToString(tensor.shape));
    const bool has_strides = !tensor.strides.empty();
    if (has_strides && tensor.strides != RowMajorStrides(*function_.pool, tensor.shape)) {
      absl::StrAppend(&layout, " with strides ", ShapeToString(tensor.strides));
    }
    parameters_.push_back(absl::StrCat(is_const ? "const " : "", ElementInC(tensor.dtype), "* ",
                                       name, " ", CommentInC(layout)));
    std::string numbers;
    for (const Expr dimension : dimensions) absl::StrAppend(&numbers, Compute(dimension), ", ");
    const std::string array = absl::StrCat("dimensions", place);
    const size_t rank = tensor.shape.size();
    absl::StrAppend(&before_, "  int64_t ", array, "[] = {", numbers, "0};\n");
    absl::StrAppend(&before_, "  kiln_typed_tensor(context, &values[", place, "], ", name, ", ",
                    static_cast<int>(Info(tensor.dtype).dlpack_code), ", ", Info(tensor.dtype).bits,
                    ", ", rank, ", ", array, ", ", has_strides ? 1 : 0, ");\n");
    return true;
  }

  void AddArgument(size_t place) {
    const std::string value = absl::StrCat("  values[", place, "]");
    if (const auto* scalar = std::get_if<Expr>(&function_.parameters[place])) {
      const bool is_float = IsFloat((*scalar)->dtype);
      const std::string& name = texts_.at(*scalar);
      parameters_.push_back((is_float ? "double " : "int64_t ") + name);
      absl::StrAppend(&before_, value, ".kind = KILN_VALUE_", is_float ? "FLOAT" : "INT", ";\n",
                      value, ".as.", is_float ? "real" : "integer", " = ", name, ";\n");
      return;
    }
    const TensorId id = std::get<TensorId>(function_.parameters[place]);
    const std::string name = NewName(function_.tensors[id].name, "argument");
    if (AddPointer(function_.tensors[id], name, !written_.contains(id), place)) return;
    parameters_.push_back("const KilnValue* " + name);
    absl::StrAppend(&before_, value, " = *", name, ";\n");
  }

  void AddResult(size_t number) {
    const size_t place = function_.parameters.size() + number;
    const std::string name = absl::StrCat("result", number + 1);
    std::string type = "KilnValue";
    const char* field = "";
    if (const auto* scalar = std::get_if<Expr>(&function_.results[number])) {
      type = IsFloat((*scalar)->dtype) ? "double" : "int64_t";
      field = IsFloat((*scalar)->dtype) ? ".as.real" : ".as.integer";
    } else if (const Tensor& tensor =
                   function_.tensors[std::get<TensorId>(function_.results[number])];
               AddPointer(tensor, name, /*is_const=*/false, place)) {
      return;
    }
    parameters_.push_back(absl::StrCat(type, "* ", name));
    absl::StrAppend(&after_, "  *", name, " = values[", place, "]", field, ";\n");
  }

  const Function& function_;
  absl::flat_hash_set<TensorId> written_;
  absl::flat_hash_set<std::string> names_;
  int repeats_ = 0;
  absl::flat_hash_map<Expr, std::string> texts_;
  std::vector<std::string> parameters_ = {"KilnContext* context"};
  std::string before_;  // the call
  std::string after_;
};

}  // namespace

const char* const kTypedWrapperSupport = R"(#ifndef KILN_TYPED_SUPPORT_
#define KILN_TYPED_SUPPORT_

/* `dimensions` holds the extents, and then any strides. */
static inline void kiln_typed_tensor(const KilnContext* context, KilnValue* value, const void* data,
    uint8_t code, uint8_t bits, int32_t rank, int64_t* dimensions, int has_strides) {
  KilnTensor* tensor = &value->as.tensor;
  value->kind = KILN_VALUE_TENSOR;
  tensor->data = (void*)(uintptr_t)data;
  if (context) tensor->device = context->device;
  tensor->ndim = rank;
  tensor->dtype.code = code;
  tensor->dtype.bits = bits;
  tensor->dtype.lanes = 1;
  tensor->shape = dimensions;
  if (has_strides) tensor->strides = dimensions + rank;
}

/* Rounds down, and never traps. */
static inline int64_t kiln_typed_divide(int64_t a, int64_t b) {
  if (b == 0 || a == INT64_MIN) return 0;
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

#endif

)";

std::string TypedWrapper(const HostFunction& function, const std::string& name,
                         const std::string& symbol) {
  return WrapperWriter(function).Write(name, symbol);
}

std::string CommentInC(std::string text) {
  std::ranges::replace_if(text, [](char c) { return !absl::ascii_isprint(c); }, '_');
  for (size_t at = 1; at < text.size(); ++at) {
    const std::string pair = text.substr(at - 1, 2);
    // The last would start a trigraph.
    if (pair == "*/" || pair == "/*" || pair == "??") text[at] = '_';
  }
  return absl::StrCat("/* ", text, " */");
}

}  // namespace kiln
