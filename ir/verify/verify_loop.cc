// Verify() of lowered kernels.
#include <algorithm>
#include <string>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "ir/expr/status.h"
#include "ir/expr/traverse.h"
#include "ir/text/print.h"
#include "ir/verify/invariants.h"
#include "ir/verify/verify_lowered.h"

namespace kiln {
namespace {

class LoopVerifier {
 public:
  explicit LoopVerifier(const LoopFunction& function) : function_(function) {}

  absl::Status Run() {
    bool locals_began = false;
    for (const Buffer& buffer : function_.buffers) {
      locals_began |= buffer.space == Space::kLocal;
      if (buffer.space != (locals_began ? Space::kLocal : Space::kParameter)) {
        return ValueError("the buffers are not parameters followed by local ones");
      }
    }
    if (function_.members > 1 && (function_.checks_indices || function_.cluster > 1)) {
      return ValueError("a kernel with several members has checks or clusters");
    }
    for (Expr scalar : function_.scalars) KILN_RETURN_IF_ERROR(Define(scalar, Op::kSymbol));
    KILN_RETURN_IF_ERROR(Define(function_.block));
    if (function_.thread) KILN_RETURN_IF_ERROR(Define(function_.thread));
    return Check(function_.body);
  }

 private:
  void Remember(Expr node) {
    if (known_.insert(node).second) trail_.push_back(node);
  }

  // Leaves the scope that began when the trail had this length.
  void Forget(size_t length) {
    for (; trail_.size() > length; trail_.pop_back()) known_.erase(trail_.back());
  }

  absl::Status Define(Expr leaf, Op op = Op::kVariable) {
    if (!leaf || leaf->op != op || known_.contains(leaf)) {
      return ValueError("a definition is not of a new ", std::string(Info(op).name));
    }
    Remember(leaf);
    return VerifyNode(leaf, *function_.pool);
  }

  absl::Status Use(Expr root) {
    if (!root) return ValueError("an expression is missing");
    for (Expr node : PostOrder({&root, 1}, [&](Expr e) { return known_.contains(e); })) {
      KILN_RETURN_IF_ERROR(VerifyNode(node, *function_.pool));
      KILN_RETURN_IF_ERROR(CheckInKernel(node));
      Remember(node);
    }
    return absl::OkStatus();
  }

  absl::Status UseAs(Expr root, DType type, int lanes, const char* what) {
    KILN_RETURN_IF_ERROR(VerifyType(root, type, what));
    if (root->lanes == 1 || root->lanes == lanes) return Use(root);
    return ValueError(what, " has ", int{root->lanes}, " lanes, not ", lanes);
  }

  absl::Status CheckInKernel(Expr node) const {
    if (IsCheck(node->op) && !function_.checks_indices) {
      return ValueError("a kernel that has no fault record makes a check");
    }
    switch (node->op) {
      case Op::kSymbol:
      case Op::kVariable:
        return ValueError("a ", std::string(Info(node->op).name), " is used outside its scope");
      case Op::kAxis:
      case Op::kReduce:
      case Op::kScan:
      case Op::kSort:
      case Op::kAttend:
      case Op::kDot:
      case Op::kUpdate:
      case Op::kStride:
      case Op::kAddress:
        return ValueError("a lowered kernel holds ", ToString(node));
      case Op::kLoad:
        if (node->operands.size() != 2) return ValueError("a load does not have one offset");
        return CheckBuffer(node->payload, node->dtype);
      case Op::kCheck:
        if (node->payload < std::ssize(function_.failures)) return absl::OkStatus();
        return ValueError("there is no failure ", node->payload);
      default:
        return absl::OkStatus();
    }
  }

  absl::Status CheckBuffer(int64_t buffer) const {
    if (buffer >= 0 && buffer < std::ssize(function_.buffers)) return absl::OkStatus();
    return ValueError("there is no buffer b", buffer);
  }

  absl::Status CheckBuffer(int64_t buffer, DType type) const {
    KILN_RETURN_IF_ERROR(CheckBuffer(buffer));
    if (function_.buffers[buffer].dtype == type) return absl::OkStatus();
    return ValueError("b", buffer, " is accessed as ", std::string(Name(type)));
  }

  // For tensor cores.
  absl::Status CheckHalves(int buffer) const {
    KILN_RETURN_IF_ERROR(CheckBuffer(buffer));
    const Buffer& held = function_.buffers[buffer];
    if (function_.thread && held.space == Space::kLocal && IsHalf(held.dtype))
      return absl::OkStatus();
    return ValueError("b", buffer, " is not 16-bit floats in shared memory");
  }

  absl::Status CheckAccess(int buffer, Expr offset, Expr guard, Expr value) {
    for (Expr operand : {offset, guard, value}) KILN_RETURN_IF_ERROR(Use(operand));
    KILN_RETURN_IF_ERROR(CheckBuffer(buffer));
    // A write at one index may still have a vector loop, which its requirement keeps from running.
    const int lanes = offset->lanes > 1 ? offset->lanes : std::max(guard->lanes, value->lanes);
    KILN_RETURN_IF_ERROR(VerifyType(offset, DType::kIndex, "an offset"));
    KILN_RETURN_IF_ERROR(UseAs(guard, DType::kBool, lanes, "a guard"));
    return UseAs(value, function_.buffers[buffer].dtype, lanes, "a buffer's element");
  }

  absl::Status Check(const Body& body) {
    for (const LoopStatement& statement : body) {
      KILN_RETURN_IF_ERROR(std::visit([&](const auto& kind) { return Check(kind); }, statement));
    }
    return absl::OkStatus();
  }

  absl::Status Check(const Evaluate& evaluate) { return Use(evaluate.value); }

  absl::Status Check(const Read& read) {
    for (Expr operand : {read.offset, read.guard}) KILN_RETURN_IF_ERROR(Use(operand));
    if (read.peer) KILN_RETURN_IF_ERROR(UseAs(read.peer, DType::kIndex, 1, "a block's rank"));
    if (read.kind >= Read::Kind::kSquares) {
      KILN_RETURN_IF_ERROR(CheckHalves(read.buffer));
      if (read.offset->lanes != 8 || !ContiguousBase(read.offset) || !IsTrue(read.guard))
        return ValueError("a read of squares is not of whole rows");
    } else if (read.kind != Read::Kind::kPlain) {
      if (!function_.thread) return ValueError("the blocks of a CPU cannot wait for each other");
      KILN_RETURN_IF_ERROR(CheckBuffer(read.buffer, DType::kUInt64));
      KILN_RETURN_IF_ERROR(UseAs(read.guard, DType::kBool, 1, "a guard"));
    }
    KILN_RETURN_IF_ERROR(Define(read.variable));
    return CheckAccess(read.buffer, read.offset, read.guard, read.variable);
  }

  absl::Status Check(const Store& store) {
    KILN_RETURN_IF_ERROR(CheckAccess(store.buffer, store.offset, store.guard, store.value));
    if (store.combiner != Combiner::kReplace && !function_.thread)
      return ValueError("a CPU has no atomics");
    const Buffer& buffer = function_.buffers[store.buffer];
    if (buffer.written || buffer.space == Space::kLocal) return absl::OkStatus();
    return ValueError("b", store.buffer, " is stored to, but not marked as written");
  }

  absl::Status Check(const Prefetch& prefetch) {
    KILN_RETURN_IF_ERROR(CheckBuffer(prefetch.buffer));
    KILN_RETURN_IF_ERROR(UseAs(prefetch.guard, DType::kBool, 1, "a guard"));
    return UseAs(prefetch.offset, DType::kIndex, 1, "a prefetch's offset");
  }

  absl::Status CheckCarried(const Carried& carried, Expr value) {
    return UseAs(value, carried.variable->dtype, carried.variable->lanes, "a carried value");
  }

  absl::Status Check(const For& loop) {
    for (Expr bound : {loop.begin, loop.end, loop.step}) {
      KILN_RETURN_IF_ERROR(UseAs(bound, DType::kIndex, 1, "a loop's bound"));
    }
    for (const Carried& carried : loop.carried) {
      KILN_RETURN_IF_ERROR(CheckCarried(carried, carried.initial));
    }
    for (const Carried& carried : loop.carried) KILN_RETURN_IF_ERROR(Define(carried.variable));
    const size_t outside = trail_.size();
    KILN_RETURN_IF_ERROR(Define(loop.counter));
    KILN_RETURN_IF_ERROR(Check(loop.body));
    for (const Carried& carried : loop.carried) {
      KILN_RETURN_IF_ERROR(CheckCarried(carried, carried.next));
    }
    Forget(outside);
    return absl::OkStatus();
  }

  absl::Status Check(const If& branch) {
    KILN_RETURN_IF_ERROR(UseAs(branch.condition, DType::kBool, 1, "a branch's condition"));
    const size_t outside = trail_.size();
    KILN_RETURN_IF_ERROR(Check(branch.body));
    Forget(outside);
    return absl::OkStatus();
  }

  absl::Status Check(const LocalMatrix& matrix) {
    KILN_RETURN_IF_ERROR(CheckHalves(matrix.buffer));
    return UseAs(matrix.offset, DType::kIndex, 1, "a matrix's offset");
  }

  absl::Status Check(const GroupProduct& product) {
    KILN_RETURN_IF_ERROR(Check(product.right));
    if (product.rows.empty()) KILN_RETURN_IF_ERROR(Check(product.left));
    if ((!product.rows.empty() && 16 * std::ssize(product.rows) != product.terms) ||
        (!product.sums.empty() && product.sums.size() != product.results.size())) {
      return ValueError("the operands of a group product differ in size");
    }
    const DType half = function_.buffers[product.right.buffer].dtype;
    for (Expr row : product.rows) KILN_RETURN_IF_ERROR(UseAs(row, half, 8, "a product's terms"));
    for (Expr sum : product.sums) KILN_RETURN_IF_ERROR(UseAs(sum, DType::kFloat32, 4, "a sum"));
    for (Expr result : product.results) KILN_RETURN_IF_ERROR(Define(result));
    return absl::OkStatus();
  }

  absl::Status Check(const Await& /*await*/) const {
    return function_.thread ? absl::OkStatus() : ValueError("a CPU has nothing to await");
  }

  absl::Status Check(const Barrier& barrier) const {
    if (function_.thread && (!barrier.cluster || function_.cluster > 1)) return absl::OkStatus();
    return ValueError("a barrier has no ", barrier.cluster ? "cluster" : "threads", " to wait for");
  }

  const LoopFunction& function_;
  absl::flat_hash_set<Expr> known_;  // defined or checked, in this scope or an outer one
  std::vector<Expr> trail_;          // the same, in order
};

}  // namespace

absl::Status Verify(const LoopFunction& function) { return LoopVerifier(function).Run(); }

}  // namespace kiln
