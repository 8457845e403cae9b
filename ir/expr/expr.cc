#include "ir/expr/expr.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <memory_resource>

#include "absl/container/flat_hash_set.h"
#include "absl/hash/hash.h"
#include "ir/expr/facts.h"
#include "ir/expr/headroom.h"
#include "ir/expr/interrupt.h"

namespace kiln {
namespace {

struct NodeHash {
  size_t operator()(const ExprNode* node) const {
    const uint64_t kind = (static_cast<uint64_t>(node->op) << 16) |
                          (static_cast<uint64_t>(node->dtype) << 8) |
                          static_cast<uint64_t>(node->accuracy);
    size_t hash = absl::HashOf(kind, node->payload);
    for (Expr operand : node->operands) hash = absl::HashOf(hash, operand->id);
    return hash;
  }
};

struct NodeEqual {
  bool operator()(const ExprNode* a, const ExprNode* b) const {
    return a->op == b->op && a->dtype == b->dtype && a->accuracy == b->accuracy &&
           a->payload == b->payload && std::ranges::equal(a->operands, b->operands);
  }
};

// Fills in what follows from the operation and its operands.
void Summarize(ExprNode& node) {
  node.lanes = 1;
  node.reads_memory = IsGuarded(node.op);
  node.has_check = IsCheck(node.op);
  node.has_reduce = IsReduction(node.op);
  node.uniform = !node.reads_memory && !node.has_reduce && node.op != Op::kAxis &&
                 node.op != Op::kVariable && node.op != Op::kLane && node.op != Op::kUpdate &&
                 node.op != Op::kMatch && node.op != Op::kTileProduct;
  node.axes = node.op == Op::kAxis ? uint32_t{1} << node.payload : 0;
  for (Expr operand : node.operands) {
    node.lanes = std::max(node.lanes, operand->lanes);
    node.uniform &= operand->uniform;
    node.reads_memory |= operand->reads_memory;
    node.has_check |= operand->has_check;
    node.has_reduce |= operand->has_reduce;
    node.axes |= operand->axes;
  }
  if (node.op == Op::kLane) node.lanes = static_cast<uint8_t>(node.payload);
  if (node.op == Op::kExtractLane) node.lanes = 1;
  if (node.op == Op::kTileProduct) node.lanes = 4;
  node.facts = DeriveFacts(node);
}

}  // namespace

struct ExprPool::Storage {
  std::pmr::monotonic_buffer_resource arena;
  absl::flat_hash_set<const ExprNode*, NodeHash, NodeEqual> nodes;
  std::deque<SymbolInfo> symbols;
  int64_t variables = 0;

  ExprNode* Add(const ExprNode& model) {
    RequireHeadroom();  // every pass that grows comes by here
    std::pmr::polymorphic_allocator<> allocator(&arena);
    auto* node = allocator.new_object<ExprNode>(model);
    Expr* operands = allocator.allocate_object<Expr>(model.operands.size());
    std::uninitialized_copy(model.operands.begin(), model.operands.end(), operands);
    node->operands = {operands, model.operands.size()};
    node->id = static_cast<uint32_t>(nodes.size());
    Summarize(*node);
    nodes.insert(node);
    return node;
  }
};

ExprPool::ExprPool() : storage_(std::make_unique<Storage>()) {}
ExprPool::~ExprPool() = default;

Expr ExprPool::Integer(DType type, int64_t value) {
  if (!IsFloat(type)) return Intern(Op::kConstant, type, {}, WrapTo(type, value));
  // Beyond 53 bits, keep a trace of the dropped ones so that the value is rounded only once.
  constexpr int64_t kExactInDouble = int64_t{1} << 53;
  constexpr int64_t kDropped = (1 << 11) - 1;
  if (type != DType::kFloat64 && (value > kExactInDouble || value < -kExactInDouble) &&
      (value & kDropped) != 0) {
    value = (value & ~kDropped) | (kDropped + 1);
  }
  return Float(type, static_cast<double>(value));
}

Expr ExprPool::Float(DType type, double value) {
  if (IsFloat(type)) {
    return Intern(Op::kConstant, type, {}, std::bit_cast<int64_t>(RoundTo(type, value)));
  }
  if (type == DType::kBool) return Bool(value != 0);
  if (type == DType::kUInt64 && value >= 0x1p63 && value < 0x1p64) {
    return Integer(type, static_cast<int64_t>(static_cast<uint64_t>(value)));
  }
  const bool fits = std::abs(value) < 0x1p63;
  return Integer(type, fits ? static_cast<int64_t>(value) : std::numeric_limits<int64_t>::min());
}

Expr ExprPool::NewSymbol(DType type, SymbolInfo info, Facts facts) {
  const auto number = static_cast<int64_t>(storage_->symbols.size());
  storage_->symbols.push_back(std::move(info));
  ExprNode model{};
  model.op = Op::kSymbol;
  model.dtype = type;
  model.payload = number;
  model.pool = this;
  ExprNode* node = storage_->Add(model);
  if (type == DType::kIndex) node->facts = facts;
  return Expr(node);
}

const SymbolInfo& ExprPool::InfoOf(Expr symbol) const { return storage_->symbols[symbol->payload]; }

Expr ExprPool::NewVariable(DType type, int lanes, Facts facts) {
  ExprNode model{};
  model.op = Op::kVariable;
  model.dtype = type;
  model.payload = storage_->variables++;
  model.pool = this;
  ExprNode* node = storage_->Add(model);
  node->lanes = static_cast<uint8_t>(lanes);
  if (type == DType::kIndex) node->facts = facts;
  return Expr(node);
}

Expr ExprPool::Lane(int count) {
  return count == 1 ? Index(0) : Intern(Op::kLane, DType::kIndex, {}, count);
}

Expr ExprPool::Intern(Op op, DType type, std::span<const Expr> operands, int64_t payload,
                      Accuracy accuracy) {
  PollInterrupt();
  ExprNode model{};
  model.op = op;
  model.dtype = type;
  model.accuracy = accuracy;
  model.payload = payload;
  model.operands = operands;
  model.pool = this;
  const auto found = storage_->nodes.find(&model);
  return Expr(found != storage_->nodes.end() ? *found : storage_->Add(model));
}

size_t ExprPool::size() const { return storage_->nodes.size(); }

}  // namespace kiln
