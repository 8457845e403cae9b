#include "passes/lower/accesses.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "ir/expr/build.h"
#include "ir/expr/traverse.h"
#include "passes/analysis/estimate.h"
#include "passes/analysis/strides.h"
#include "passes/kernel/interleave.h"

namespace kiln {
namespace {

// The consecutive vectors that stand for an interleaved set.
std::vector<VectorAccess> WholeVectors(const InterleavedSet& set, const VectorAccess& first) {
  const int lanes = first.offset->lanes;
  std::vector<Expr> guards(set.members.size(), first.guard);
  if (first.guard->lanes > 1) guards = Interleave(guards, lanes);
  std::vector<VectorAccess> vectors;
  Expr offset = set.base + set.base->pool->Lane(lanes);
  for (Expr guard : guards) {
    vectors.push_back({first.buffer, offset, guard, first.stores});
    offset = offset + lanes;
  }
  return vectors;
}

Store StoreAt(const Output& output, AxisBinding& binding, Expr mask) {
  const Output bound = output.Map([&](Expr root) { return binding(root); });
  return {bound.buffer, bound.offset, bound.value, bound.guard ? And(mask, bound.guard) : mask,
          bound.combiner};
}

// Has loads share whole vectors, where they are interleaved or shifted.
void BindRearrangedLoads(LoopBuilder& builder, const std::vector<Expr>& loads,
                         AxisBinding& binding) {
  std::vector<Expr> plain;
  std::vector<VectorAccess> accesses;
  std::vector<bool> is_whole;
  for (Expr load : loads) {
    if (load[0]->reads_memory || load[1]->reads_memory || binding(load)->op != Op::kLoad) continue;
    const Expr offset = binding(load)[1];
    const Expr base = ContiguousBase(offset);
    plain.push_back(load);
    accesses.push_back({static_cast<int>(load->payload), offset, binding(load)[0], false});
    is_whole.push_back(base && base->facts.MultipleOf(offset->lanes));
  }
  for (const InterleavedSet& set : FindInterleaved(accesses)) {
    const size_t first = set.members[0];
    std::vector<Expr> values;
    for (const VectorAccess& whole : WholeVectors(set, accesses[first])) {
      values.push_back(Load(plain[first]->dtype, whole.buffer, whole.guard, {&whole.offset, 1}));
      builder.Evaluate(values.back());
    }
    values = Deinterleave(values, accesses[first].offset->lanes);
    for (size_t m = 0; m < values.size(); ++m) {
      binding.Bind(plain[set.members[m]], values[m]);
      is_whole[set.members[m]] = true;
    }
  }
  if (!builder.thread()) return;
  for (const auto& [load, source, distance] : FindShifted(accesses, is_whole)) {
    const Expr value = Shifted(accesses[load], binding(plain[source]), distance);
    for (Expr part : WorkOf({&value, 1}).loads) builder.Evaluate(part);
    binding.Bind(plain[load], value);
  }
}

}  // namespace

void HoistInvariants(LoopBuilder& builder, AxisBinding& binding, std::span<const Expr> roots,
                     const Indices& axes) {
  const uint32_t varying = AxisBitsOf(axes);
  std::vector<Expr> invariants;
  PostOrder(roots, [&](Expr node) {
    if ((node->axes & varying) != 0) return false;
    // Indices are rearranged when the axes are bound, so their parts would not be found again.
    if (node->dtype != DType::kIndex || node->reads_memory) invariants.push_back(node);
    return true;
  });
  for (Expr invariant : invariants) builder.Evaluate(binding(invariant));
}

void EmitLoads(LoopBuilder& builder, const InnerLoop& loop, std::span<AxisBinding> bindings) {
  for (AxisBinding& binding : bindings) {
    for (const Output& spilled : loop.reloaded) {
      binding.Bind(spilled.value,
                   builder.Read(spilled.buffer, binding(spilled.offset), binding.mask()));
    }
  }
  EmitLoads(builder, WorkOf(loop.Roots()).loads, bindings);
}

// A gather waits for its index, so the indices of all bindings are loaded first.
void EmitLoads(LoopBuilder& builder, const std::vector<Expr>& loads,
               std::span<AxisBinding> bindings) {
  absl::flat_hash_map<Expr, size_t> waits;  // for how many loads in a row
  std::vector<std::vector<Expr>> rounds;
  for (Expr node : PostOrder(loads, [](Expr e) { return !e->reads_memory; })) {
    size_t round = 0;
    for (Expr operand : node->operands) round = std::max(round, waits[operand]);
    waits[node] = round + (node->op == Op::kLoad ? 1 : 0);
    if (node->op != Op::kLoad) continue;
    rounds.resize(std::max(rounds.size(), round + 1));
    rounds[round].push_back(node);
  }
  for (const std::vector<Expr>& round : rounds) {
    for (AxisBinding& binding : bindings) {
      BindRearrangedLoads(builder, round, binding);
      for (Expr load : round) builder.Evaluate(binding(load));
    }
  }
}

std::vector<StoreRun> StoresAt(const InnerLoop& loop, AxisBinding& binding) {
  std::vector<VectorAccess> accesses;
  std::vector<StoreRun> runs;
  for (const Output& output : loop.outputs) {
    const Store store = StoreAt(output, binding, binding.mask());
    accesses.push_back({store.buffer, store.offset, store.guard, true});
    runs.push_back({store});
  }
  for (const InterleavedSet& set : FindInterleaved(accesses)) {
    const VectorAccess& first = accesses[set.members[0]];
    std::vector<Expr> values;
    for (size_t member : set.members) values.push_back(std::exchange(runs[member], {})[0].value);
    values = Interleave(values, first.offset->lanes);
    StoreRun& run = runs[set.members[0]];
    for (const VectorAccess& whole : WholeVectors(set, first)) {
      run.push_back({whole.buffer, whole.offset, values[run.size()], whole.guard});
    }
  }
  std::erase_if(runs, [](const StoreRun& run) { return run.empty(); });
  return runs;
}

void EmitStores(LoopBuilder& builder, const StoreRun& run) {
  for (const Store& store : run)
    builder.Store(store.buffer, store.offset, store.value, store.guard, store.combiner);
}

void EmitAccesses(LoopBuilder& builder, const InnerLoop& loop, std::span<AxisBinding> bindings) {
  EmitLoads(builder, loop, bindings);
  for (AxisBinding& binding : bindings) {
    for (const StoreRun& run : StoresAt(loop, binding)) EmitStores(builder, run);
  }
}

void EmitRowOutputs(LoopBuilder& builder, const LoopSequence& sequence, AxisBinding& row,
                    Expr is_writer) {
  for (const Output& output : sequence.row_outputs) {
    EmitStores(builder, {StoreAt(output, row, And(is_writer, row.mask()))});
  }
}

}  // namespace kiln
