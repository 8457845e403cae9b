#include "ir/verify/verify.h"

#include <algorithm>
#include <string>
#include <variant>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "ir/expr/attention.h"
#include "ir/expr/reducer.h"
#include "ir/expr/status.h"
#include "ir/expr/traverse.h"
#include "ir/expr/typing.h"
#include "ir/module/limits.h"
#include "ir/text/print.h"

namespace kiln {
namespace {

enum class Origin : uint8_t { kUndefined, kParameter, kConstant, kStage, kCall };

std::string TypeName(DType type) { return std::string(Name(type)); }

class Verifier {
 public:
  explicit Verifier(const Function& function)
      : function_(function), origins_(function.tensors.size()) {}

  absl::Status Run(int& culprit) {
    if (function_.pool == nullptr) return ValueError("it has no pool of expressions");
    ModuleSize size;
    size.Add(function_);
    KILN_RETURN_IF_ERROR(size.Check());
    KILN_RETURN_IF_ERROR(Bind(function_.parameters, Origin::kParameter));
    for (const ConstantTensor& constant : function_.constants) {
      KILN_RETURN_IF_ERROR(Check(constant));
    }
    for (const Statement& statement : function_.body) {
      ++culprit;
      KILN_RETURN_IF_ERROR(std::visit([&](const auto& typed) { return Check(typed); }, statement));
    }
    ++culprit;
    return CheckResults();
  }

 private:
  absl::Status CheckOwned(Expr expr) const {
    if (expr && expr->pool == function_.pool.get()) return absl::OkStatus();
    return ValueError("an expression is null or belongs to another function");
  }

  absl::Status CheckNode(Expr node) const {
    KILN_RETURN_IF_ERROR(CheckOwned(node));
    KILN_RETURN_IF_ERROR(VerifyTyping(node->op, node->dtype, node->operands, node->payload));
    if (node->op == Op::kSymbol && !bound_.contains(node)) {
      return ValueError("symbol ", ToString(node), " is used before a parameter or call binds it");
    }
    return absl::OkStatus();
  }

  absl::Status CheckUniform(Expr root, const char* role) {
    KILN_RETURN_IF_ERROR(CheckOwned(root));
    if (!root->uniform) {
      return ValueError(role, " must be made of constants and symbols, unlike ", ToString(root));
    }
    if (root->operands.empty()) return CheckNode(root);
    for (const Expr node : PostOrder({&root, 1}, [&](Expr e) { return checked_.contains(e); })) {
      KILN_RETURN_IF_ERROR(CheckNode(node));
      checked_.insert(node);
    }
    return absl::OkStatus();
  }

  absl::Status CheckUniform(Expr root, DType type, const char* role) {
    KILN_RETURN_IF_ERROR(CheckUniform(root, role));
    if (root->dtype == type) return absl::OkStatus();
    return ValueError(role, " must have type ", TypeName(type), ", but ", ToString(root), " is ",
                      TypeName(root->dtype));
  }

  absl::Status CheckExtents(const Indices& extents) {
    if (extents.size() > kMaxRank) {
      return ValueError("rank ", extents.size(), " is above the limit of ", kMaxRank);
    }
    Indices simple;
    for (const Expr extent : extents) {
      KILN_RETURN_IF_ERROR(CheckUniform(extent, DType::kIndex, "an extent"));
      // Text keeps `7 - 9` as it was written, which hides its sign.
      simple.push_back(Simplified(extent));
    }
    return VerifySize(simple);
  }

  absl::Status CheckId(TensorId id) const {
    if (id >= 0 && static_cast<size_t>(id) < origins_.size()) return absl::OkStatus();
    return ValueError("there is no tensor ", id);
  }

  absl::Status CheckDefined(TensorId id) const {
    KILN_RETURN_IF_ERROR(CheckId(id));
    if (origins_[id] != Origin::kUndefined) return absl::OkStatus();
    return ValueError("tensor ", id, " is used before it is defined");
  }

  absl::Status CheckAccess(TensorId id, DType type, size_t index_count) const {
    KILN_RETURN_IF_ERROR(CheckDefined(id));
    const Tensor& tensor = function_.tensors[id];
    if (tensor.opaque) return ValueError("only calls can use an opaque value");
    if (tensor.dtype != type) {
      return ValueError("a tensor of ", TypeName(tensor.dtype), " is accessed as ", TypeName(type));
    }
    if (tensor.shape.size() != index_count) {
      return ValueError("a tensor of shape ", ShapeToString(tensor.shape), " is given ",
                        index_count, " indices");
    }
    return absl::OkStatus();
  }

  absl::Status Define(TensorId id, Origin origin) {
    KILN_RETURN_IF_ERROR(CheckId(id));
    if (origins_[id] != Origin::kUndefined) return ValueError("tensor ", id, " is defined twice");
    origins_[id] = origin;
    const Tensor& tensor = function_.tensors[id];
    if (tensor.opaque && (origin == Origin::kStage || !tensor.shape.empty())) {
      return ValueError("an opaque value has no shape and is not the result of a stage");
    }
    if (tensor.dtype >= DType::kIndex) return ValueError("no tensor holds the type index");
    KILN_RETURN_IF_ERROR(CheckExtents(tensor.shape));
    if (!tensor.strides.empty() && tensor.strides.size() != tensor.shape.size()) {
      return ValueError("shape ", ShapeToString(tensor.shape), " has ", tensor.strides.size(),
                        " strides");
    }
    for (const Expr stride : tensor.strides) {
      KILN_RETURN_IF_ERROR(CheckUniform(stride, DType::kIndex, "a stride"));
    }
    return origin == Origin::kStage ? CheckAdvances(tensor) : absl::OkStatus();
  }

  // The passes would put a whole axis in one element if its stride folded to zero. Other overlaps
  // are for GuardAccesses().
  absl::Status CheckAdvances(const Tensor& tensor) {
    const auto most = [&](Expr e) { return Simplified(e)->facts.max; };
    if (tensor.strides.empty() ||
        std::ranges::any_of(tensor.shape, [&](Expr e) { return most(e) == 0; })) {
      return absl::OkStatus();
    }
    for (size_t axis = 0; axis < tensor.strides.size(); ++axis) {
      if (most(tensor.shape[axis]) > 1 && most(tensor.strides[axis]) <= 0) {
        return ValueError("the strides ", ShapeToString(tensor.strides), " of shape ",
                          ShapeToString(tensor.shape), " are negative or overlap, on axis ", axis);
      }
    }
    return absl::OkStatus();
  }

  // Parameters, or the results of a call. They bind their symbols together, so that an extent may
  // use a symbol that a later operand binds.
  absl::Status Bind(const std::vector<Operand>& operands, Origin origin) {
    for (const Operand& operand : operands) {
      const auto* scalar = std::get_if<Expr>(&operand);
      if (scalar == nullptr) continue;
      KILN_RETURN_IF_ERROR(CheckOwned(*scalar));
      if ((*scalar)->op != Op::kSymbol || !bound_.insert(*scalar).second) {
        return ValueError("a scalar parameter or result of a call must be a symbol not yet bound, ",
                          "unlike ", ToString(*scalar));
      }
      KILN_RETURN_IF_ERROR(CheckNode(*scalar));
    }
    std::vector<TensorId> tensors;
    for (const Operand& operand : operands) {
      const auto* id = std::get_if<TensorId>(&operand);
      if (id == nullptr) continue;
      KILN_RETURN_IF_ERROR(CheckId(*id));
      tensors.push_back(*id);
      for (const Indices* list : {&function_.tensors[*id].shape, &function_.tensors[*id].strides}) {
        for (const Expr entry : *list) {
          if (entry && entry->op == Op::kSymbol) bound_.insert(entry);
        }
      }
    }
    for (const TensorId id : tensors) KILN_RETURN_IF_ERROR(Define(id, origin));
    return absl::OkStatus();
  }

  absl::Status CheckVarying(Expr node, const Indices& domain) {
    KILN_RETURN_IF_ERROR(CheckNode(node));
    switch (node->op) {
      case Op::kAxis:
        if (static_cast<size_t>(node->payload) < domain.size() &&
            node[0] == domain[node->payload]) {
          return absl::OkStatus();
        }
        return ValueError("i", node->payload, " with extent ", ToString(node[0]),
                          " is not an axis of ", ShapeToString(domain));
      case Op::kLoad:
        return CheckAccess(static_cast<TensorId>(node->payload), node->dtype,
                           node->operands.size() - 1);
      case Op::kCheckIndex:
        return CheckUniform(node[2], "the extent of check_index");
      case Op::kReduce:
      case Op::kScan:
      case Op::kSort:
      case Op::kDot:
        if (std::ranges::any_of(node->operands, [](Expr part) { return part->has_reduce; })) {
          return ValueError("reductions do not nest in a stage");
        }
        return absl::OkStatus();
      case Op::kCast:
        if (node->dtype == DType::kIndex && node->reads_memory && node[0]->dtype != DType::kBool) {
          return ValueError("a value read from memory becomes an index only through check_index");
        }
        return absl::OkStatus();
      default:
        return absl::OkStatus();
    }
  }

  // Checks expressions over the axes of `domain`, and counts the tensors that they load from.
  absl::Status CheckOver(std::span<const Expr> roots, const Indices& domain) {
    for (const Expr root : roots) KILN_RETURN_IF_ERROR(CheckOwned(root));
    std::vector<Expr> uniform;
    const auto set_aside = [&](Expr node) {
      if (node->uniform) uniform.push_back(node);
      return node->uniform;
    };
    absl::flat_hash_set<int64_t> sources;
    for (const Expr node : PostOrder(roots, set_aside)) {
      KILN_RETURN_IF_ERROR(CheckVarying(node, domain));
      if (node->op == Op::kLoad) sources.insert(node->payload);
    }
    for (const Expr node : uniform) KILN_RETURN_IF_ERROR(CheckUniform(node, "a scalar"));
    if (sources.size() > kMaxStageSources) {
      return ValueError("a stage loads from ", sources.size(), " tensors; the limit is ",
                        kMaxStageSources);
    }
    return absl::OkStatus();
  }

  absl::Status Check(const ConstantTensor& constant) {
    KILN_RETURN_IF_ERROR(Define(constant.tensor, Origin::kConstant));
    const Tensor& tensor = function_.tensors[constant.tensor];
    const auto is_fixed = [](Expr extent) { return extent->op == Op::kConstant; };
    if (tensor.opaque || !tensor.strides.empty() || !std::ranges::all_of(tensor.shape, is_fixed)) {
      return ValueError("a constant is a tensor with fixed extents and no strides");
    }
    int64_t elements = 1;
    for (const Expr extent : tensor.shape) elements *= extent->payload;
    const int64_t bytes = constant.bytes ? std::ssize(*constant.bytes) : 0;
    if (constant.bytes && bytes == elements * ByteSize(tensor.dtype)) return absl::OkStatus();
    return ValueError("a constant of shape ", ShapeToString(tensor.shape), " is given ",
                      bytes / ByteSize(tensor.dtype), " elements");
  }

  absl::Status Check(const Stage& stage) {
    KILN_RETURN_IF_ERROR(CheckId(stage.result));
    const Tensor& result = function_.tensors[stage.result];
    KILN_RETURN_IF_ERROR(CheckExtents(result.shape));
    KILN_RETURN_IF_ERROR(CheckExtents(stage.reduced));
    Indices domain = result.shape;
    domain.insert(domain.end(), stage.reduced.begin(), stage.reduced.end());
    KILN_RETURN_IF_ERROR(CheckOver({&stage.value, 1}, domain));
    if (stage.value->dtype != result.dtype) {
      return ValueError("a stage of ", TypeName(result.dtype), " has a value of ",
                        TypeName(stage.value->dtype));
    }
    if (stage.value->has_reduce == stage.reduced.empty()) {
      return ValueError("a stage has reduced axes if, and only if, it has a reduction");
    }
    const auto may_use_any = [](Expr node) { return IsReduction(node->op) || node->uniform; };
    if (stage.value->has_reduce) {
      for (const Expr node : PostOrder({&stage.value, 1}, may_use_any)) {
        if (node->op == Op::kAxis && static_cast<size_t>(node->payload) >= result.shape.size()) {
          return ValueError("the reduced axis i", node->payload, " is used outside a reduction");
        }
      }
    }
    const size_t rank = result.shape.size();
    KILN_RETURN_IF_ERROR(Attends({&stage.value, 1}) ? CheckAttention(stage, rank)
                                                    : CheckScansAndSorts(stage, rank));
    return Define(stage.result, Origin::kStage);
  }

  absl::Status CheckAttention(const Stage& stage, size_t rank) {
    const auto may_be_empty = [&](Expr depth) { return Simplified(depth)->facts.min <= 0; };
    if (stage.reduced.size() < 2 || stage.reduced.size() > 3 ||
        std::ranges::any_of(std::span(stage.reduced).subspan(1), may_be_empty)) {
      return ValueError(
          "attend takes two or three reduced axes: the keys, and depths that are never 0");
    }
    if (rank == kMaxRank) return ValueError("attend takes fewer than ", kMaxRank, " kept axes");
    const Attention attention = AttentionIn({&stage.value, 1});
    const Indices operands = {attention.score, attention.value, attention.mask};
    const auto is_attend = [&](Expr node) {
      return node->op == Op::kAttend && node->accuracy == attention.accuracy &&
             (node->payload == kLinearAttention) == attention.is_linear &&
             std::ranges::equal(node->operands, operands);
    };
    const auto reduces = [](Expr node) { return IsReduction(node->op); };
    if (std::ranges::any_of(PostOrder({&stage.value, 1}, is_attend), reduces)) {
      return ValueError(
          "the attends of a stage share their operands, and it has no other reduction");
    }
    const Indices outside = PostOrder(operands, [](Expr node) { return node->op == Op::kDot; });
    if (attention.value->has_reduce || attention.mask->has_reduce ||
        std::ranges::any_of(outside, reduces)) {
      return ValueError("the only reductions inside attend are dots, in its score");
    }
    for (const Expr node : outside) {
      if (node->op == Op::kAxis && static_cast<size_t>(node->payload) > rank)
        return ValueError("the depth i", node->payload, " is used outside dot");
    }
    for (const Expr dot : attention.dots) {
      const auto own = static_cast<size_t>(DepthOf(dot));
      const uint32_t depths = dot->axes >> (rank + 1) << 1;
      if (own >= stage.reduced.size() || (depths & ~(uint32_t{1} << own)) != 0)
        return ValueError("dot uses only the first depth, and dot.1 only the second");
    }
    return absl::OkStatus();
  }

  static absl::Status CheckScansAndSorts(const Stage& stage, size_t rank) {
    const std::vector<Expr> all = ReductionsIn({&stage.value, 1});
    for (const Expr node : all) {
      if (node->op == Op::kDot) return ValueError("dot stands only in the score of attend");
      if (node->op != all[0]->op)
        return ValueError("a stage reduces, scans or sorts, but only one");
      if (node->op == Op::kReduce) continue;
      const std::string name(Info(node->op).name);
      const Expr place = node[0];
      if (stage.reduced.size() != 1) return ValueError("a ", name, " takes one reduced axis");
      const auto shares_axes = [&](Expr operand) { return (operand->axes & place->axes) != 0; };
      if (place->has_reduce || (place->axes >> rank) != 0 ||
          std::ranges::any_of(node->operands.subspan(1), shares_axes)) {
        return ValueError("the first operand of a ", name,
                          " is made of kept axes that the others do not use");
      }
      if (node[1] != all[0][1] ||
          (node->op == Op::kScan ? place != all[0][0] : KeyBitsOf(node) != KeyBitsOf(all[0]))) {
        return ValueError(
            "the scans of a stage share their position and restart, and the sorts their key");
      }
      const bool spans = place->op == Op::kAxis
                             ? place[0] == stage.reduced[0]
                             : IntegerOf(place) == 0 && IntegerOf(stage.reduced[0]) == 1;
      if (node->op == Op::kScan && !spans) {
        return ValueError("the position of a scan is a kept axis as long as the reduced one");
      }
    }
    return absl::OkStatus();
  }

  absl::Status Check(const Write& write) {
    KILN_RETURN_IF_ERROR(CheckDefined(write.source));
    const Tensor& source = function_.tensors[write.source];
    KILN_RETURN_IF_ERROR(CheckAccess(write.source, source.dtype, source.shape.size()));
    KILN_RETURN_IF_ERROR(CheckAccess(write.target, source.dtype, write.indices.size()));
    if (origins_[write.target] == Origin::kCall) {
      return ValueError("a write goes into a parameter or a stage, not into the result of a call");
    }
    if (origins_[write.target] == Origin::kConstant) return ValueError("a constant is written");
    if (write.scatter) return CheckScatter(*write.scatter, write.indices, source);
    KILN_RETURN_IF_ERROR(CheckOver(write.indices, source.shape));
    for (const Expr index : write.indices) {
      if (index->dtype != DType::kIndex || index->reads_memory || index->has_reduce) {
        return ValueError("a write takes indices that read no memory, unlike ", ToString(index));
      }
    }
    return absl::OkStatus();
  }

  absl::Status CheckScatter(const Scatter& scatter, const Indices& indices, const Tensor& source) {
    Indices roots = indices;
    roots.push_back(scatter.guard);
    KILN_RETURN_IF_ERROR(CheckOver(roots, source.shape));
    if (scatter.guard->dtype != DType::kBool ||
        std::ranges::any_of(indices, [](Expr index) { return index->dtype != DType::kIndex; }) ||
        std::ranges::any_of(roots, [](Expr root) { return root->has_reduce; })) {
      return ValueError("a scatter takes indices and a guard of bool, with no reductions in them");
    }
    if (Accepts(scatter.combiner, source.dtype)) return absl::OkStatus();
    if (IsFloat8(source.dtype)) {
      return ValueError("a scatter can only replace elements of ", TypeName(source.dtype));
    }
    return ValueError("bools have no ", std::string(Name(scatter.combiner)), "; use max or min");
  }

  absl::Status CheckUse(const Operand& operand) {
    if (const auto* id = std::get_if<TensorId>(&operand)) return CheckDefined(*id);
    const Expr scalar = std::get<Expr>(operand);
    KILN_RETURN_IF_ERROR(CheckUniform(scalar, "a scalar argument or result"));
    if (VerifyTyping(Op::kSymbol, scalar->dtype, {}, 0).ok()) return absl::OkStatus();
    return ValueError("a scalar argument or result is an index, bool or float64, not ",
                      TypeName(scalar->dtype));
  }

  absl::Status Check(const Call& call) {
    if (call.callee.empty()) return ValueError("a call names no function");
    absl::flat_hash_set<TensorId> writable;
    for (const Operand& argument : call.arguments) {
      KILN_RETURN_IF_ERROR(CheckUse(argument));
      if (const auto* id = std::get_if<TensorId>(&argument)) writable.insert(*id);
    }
    for (const TensorId id : call.writes) {
      if (!writable.contains(id)) {
        return ValueError("the call of ", Quoted(call.callee), " writes what is not its argument");
      }
      if (origins_[id] == Origin::kConstant) return ValueError("a constant is written");
    }
    return Bind(call.results, Origin::kCall);
  }

  absl::Status Check(const Require& require) {
    return CheckUniform(require.condition, DType::kBool, "a requirement");
  }

  absl::Status Check(const Assertion& assertion) {
    KILN_RETURN_IF_ERROR(CheckDefined(assertion.condition));
    const Tensor& condition = function_.tensors[assertion.condition];
    return CheckAccess(assertion.condition, DType::kBool, condition.shape.size());
  }

  absl::Status CheckResults() {
    absl::flat_hash_set<TensorId> returned;
    for (const Operand& result : function_.results) {
      KILN_RETURN_IF_ERROR(CheckUse(result));
      const auto* id = std::get_if<TensorId>(&result);
      if (id != nullptr && origins_[*id] == Origin::kConstant) {
        return ValueError("a result is a constant; copy it with a stage");
      }
      if (id != nullptr && (origins_[*id] == Origin::kParameter || !returned.insert(*id).second)) {
        return ValueError("a result is a parameter or is returned twice; copy it with a stage");
      }
    }
    return absl::OkStatus();
  }

  Expr Simplified(Expr uniform) {
    return uniform->operands.empty() ? uniform : Import(scratch_, uniform, simplified_);
  }

  const Function& function_;
  std::vector<Origin> origins_;
  absl::flat_hash_set<Expr> bound_;
  absl::flat_hash_set<Expr> checked_;  // uniform expressions, which many statements share
  ExprPool scratch_;
  ExprMap simplified_;
};

}  // namespace

absl::Status VerifySize(std::span<const Expr> extents) {
  int64_t elements = 1;
  for (const Expr extent : extents) {
    if (extent->facts.max < 0) {
      return ValueError("shape ", ShapeToString(extents), " has a negative extent");
    }
    const int64_t least = std::max<int64_t>(extent->facts.min, 1);
    if (least > kMaxElements / elements) {
      return ValueError("shape ", ShapeToString(extents), " has more than 2^56 elements");
    }
    elements *= least;
  }
  return absl::OkStatus();
}

absl::Status Verify(const Function& function, int* culprit) {
  int place = -1;
  absl::Status status = Verifier(function).Run(place);
  if (status.ok()) return status;
  if (culprit != nullptr) *culprit = place;
  return ValueError("in function ", Quoted(function.name), ": ", status.message());
}

absl::Status Verify(const Module& module) {
  ModuleSize size;
  for (const Function& function : module.functions) size.Add(function);
  KILN_RETURN_IF_ERROR(size.Check());
  absl::flat_hash_set<std::string> names;
  for (const Function& function : module.functions) {
    if (!names.insert(function.name).second) {
      return ValueError("function ", Quoted(function.name), " is defined twice");
    }
    KILN_RETURN_IF_ERROR(Verify(function));
  }
  return absl::OkStatus();
}

}  // namespace kiln
