#include "ops/scores.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <variant>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "ir/expr/attention.h"
#include "ir/expr/build.h"
#include "ir/expr/dtype.h"
#include "ir/expr/expr.h"
#include "ir/expr/op.h"
#include "ir/expr/reducer.h"
#include "ir/expr/shape.h"
#include "ir/expr/traverse.h"
#include "ir/module/module.h"
#include "ops/broadcast.h"
#include "ops/builder.h"

namespace kiln {
namespace {

// Of the chain of stages that is absorbed. What lies before is stored, which keeps the work linear.
constexpr int kMaxAbsorbedDepth = 200;
constexpr size_t kMaxDepths = 2;

std::vector<Expr> LoadsIn(Expr value) {
  std::vector<Expr> nodes = PostOrder({&value, 1}, [](Expr node) { return !node->reads_memory; });
  std::erase_if(nodes, [](Expr node) { return node->op != Op::kLoad; });
  return nodes;
}

bool IsDotProduct(const Stage& stage) {
  const Expr sum = stage.value;
  return sum->op == Op::kReduce && ReducerOf(sum) == Reducer::kSum && sum[0]->op == Op::kMul &&
         sum[0]->accuracy == Accuracy::kRelaxed && ByteSize(sum->dtype) >= 4 &&
         stage.reduced.size() == 1 && stage.reduced[0]->facts.min > 0;
}

// The stages from `first` on that no later statement may have changed, nor their inputs.
std::vector<const Stage*> UnchangedStages(const Function& function, TensorId first) {
  const auto is_earlier = [&](const Statement& statement) {
    const auto* stage = std::get_if<Stage>(&statement);
    return stage != nullptr && stage->result < first;
  };
  const auto start = std::find_if(function.body.rbegin(), function.body.rend(), is_earlier).base();
  std::vector<const Stage*> stages;
  absl::flat_hash_set<TensorId> unshared;  // no other tensor lies in their memory
  absl::flat_hash_set<TensorId> written;
  for (const Statement& statement : std::span(start, function.body.end())) {
    if (const auto* stage = std::get_if<Stage>(&statement)) {
      stages.push_back(stage);
      unshared.insert(stage->result);
    } else if (const auto* write = std::get_if<Write>(&statement)) {
      written.insert(write->target);
      if (!unshared.contains(write->target)) stages.clear();
    } else if (const auto* call = std::get_if<Call>(&statement)) {
      unshared.clear();
      if (!call->writes.empty()) stages.clear();
    }
  }
  const auto is_written = [&](Expr load) {
    return written.contains(static_cast<TensorId>(load->payload));
  };
  std::erase_if(stages, [&](const Stage* stage) {
    return written.contains(stage->result) ||
           std::ranges::any_of(LoadsIn(stage->value), is_written);
  });
  return stages;
}

}  // namespace

ScoreReader::ScoreReader(FunctionBuilder& builder, TensorId first, Indices place, size_t rank)
    : builder_(builder), place_(std::move(place)), rank_(rank) {
  for (const Stage* stage : UnchangedStages(builder.function(), first)) {
    Absorbable absorbable = {stage, IsDotProduct(*stage), false};
    if (stage->value->has_reduce && !absorbable.holds_product) continue;
    for (const Expr load : LoadsIn(stage->value)) {
      const auto source = stages_.find(static_cast<TensorId>(load->payload));
      absorbable.holds_product |= source != stages_.end() && source->second.holds_product;
      absorbable.reads_memory |= source == stages_.end() || source->second.reads_memory;
    }
    stages_.emplace(stage->result, absorbable);
  }
}

Expr ScoreReader::Read(TensorId x) { return Absorbed(x, /*with_dots=*/true); }

Expr ScoreReader::ReadMask(TensorId x) { return Absorbed(x, /*with_dots=*/false); }

Indices ScoreReader::Depths() const {
  return depths_.empty() ? Indices{builder_.pool().Index(1)} : depths_;
}

Expr ScoreReader::Absorbed(TensorId x, bool with_dots) {
  const uint32_t of_query = place_[place_.size() - 2]->axes;
  const uint32_t of_key = place_.back()->axes;
  Expr value = ReadBroadcast(builder_, x, place_);
  for (int round = 0; round < kMaxAbsorbedDepth; ++round) {
    // The operands of a dot stay loads.
    const auto is_settled = [](Expr node) { return !node->reads_memory || node->op == Op::kDot; };
    ExprMap done;
    bool changes = false;
    const std::vector<Expr> nodes = PostOrder({&value, 1}, [&](Expr node) {
      if (node->op == Op::kDot) done[node] = node;
      return is_settled(node);
    });
    for (const Expr load : nodes) {
      if (load->op != Op::kLoad || !IsTrue(load[0])) continue;
      const auto found = stages_.find(static_cast<TensorId>(load->payload));
      if (found == stages_.end()) continue;
      const auto [stage, holds_product, reads_memory] = found->second;
      // What depends only on the query or only on the key is small, and is computed once.
      const bool is_large = (load->axes & of_query) != 0 && (load->axes & of_key) != 0;
      if (holds_product ? !with_dots : reads_memory && !is_large) continue;
      if (const Expr inlined = ValueAt(load, *stage)) {
        done[load] = inlined;
        changes = true;
      }
    }
    if (!changes) break;
    value = SubstituteVarying(value, done);
  }
  return value;
}

// Null if it cannot be absorbed after all.
Expr ScoreReader::ValueAt(Expr load, const Stage& stage) {
  Indices indices(load->operands.begin() + 1, load->operands.end());
  const auto at = [&](Expr value) {
    ExprMap done;
    return RewriteVarying(value, done, [&](Expr node, std::span<const Expr>) {
      return node->op == Op::kAxis ? indices[node->payload] : Expr();
    });
  };
  if (!stage.value->has_reduce) return at(stage.value);

  const Expr extent = builder_.assumptions().Resolve(stage.reduced[0]);
  const auto depth = static_cast<size_t>(std::ranges::find(depths_, extent) - depths_.begin());
  if (depth >= kMaxDepths || std::ranges::any_of(indices, [](Expr e) { return e->reads_memory; }))
    return {};
  if (depth == depths_.size()) depths_.push_back(extent);
  indices.push_back(Axis(static_cast<int>(rank_ + 1 + depth), extent));
  Expr of_row = at(stage.value[0][0]);
  Expr of_key = at(stage.value[0][1]);
  if ((of_row->axes >> rank_ & 1) != 0) std::swap(of_row, of_key);
  return Dot(of_row, of_key, static_cast<int>(depth));
}

}  // namespace kiln
