#include "passes/templates/tiled/cpu_panels.h"

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "ir/expr/build.h"
#include "ir/expr/dtype.h"
#include "ir/expr/expr.h"
#include "ir/expr/op.h"
#include "ir/expr/shape.h"
#include "passes/analysis/estimate.h"
#include "passes/analysis/strides.h"
#include "passes/kernel/interleave.h"
#include "passes/lower/binding.h"
#include "passes/lower/cpu_tasks.h"
#include "passes/lower/loop_builder.h"

namespace kiln::tiled {
namespace {

constexpr int64_t kCacheLine = 64;

void FillTransposing(LoopBuilder& builder, const Panel& panel, Expr value,
                     const AxisBinding& binding, const Stretch& lines, const Stretch& columns,
                     int lanes) {
  ExprPool& pool = builder.pool();
  const bool is_whole = columns.count->facts.MultipleOf(lanes);
  builder.For(CeilDiv(columns.count, lanes) * (lanes / kCpuSquare), [&](Expr band) {
    const Expr left = band * kCpuSquare;
    VectorLoop(builder, lines.count, lines.count, kCpuSquare, [&](Expr line, Expr mask) {
      const AxisBinding edge = binding.With({lines.axis}, {lines.first + line}, mask);
      std::vector<Expr> vectors;
      for (int c = 0; c < kCpuSquare; ++c) {
        // Columns past the last one repeat it, which spares their loads a mask.
        const Expr column = is_whole ? left + c : Min(left + c, columns.count - 1);
        vectors.push_back(edge.With({columns.axis}, {columns.first + column})(value));
      }
      vectors = Interleave(vectors, kCpuSquare);
      const Expr top = line - pool.Lane(kCpuSquare);
      for (int l = 0; l < kCpuSquare; ++l) {
        builder.Store(panel.buffer, panel.At(top + l, left) + pool.Lane(kCpuSquare), vectors[l],
                      pool.Bool(true));
      }
    });
  });
}

void MultiplyTile(LoopBuilder& builder, const PanelProduct& product, Expr first, int items) {
  const LoopBuilder::Values zeros(items, builder.pool().Float(product.dtype, 0));
  const LoopBuilder::Values totals =
      builder.For(product.terms, zeros, product.lanes, [&](Expr term, LoopBuilder::Values sums) {
        const Expr vector = product.vector(term);
        for (int n = 0; n < items; ++n) {
          sums[n] = Apply(Op::kFma, {product.scalar(first + n, term), vector, sums[n]},
                          Accuracy::kRelaxed);
          // Each scalar passes through the same register.
          builder.Evaluate(sums[n]);
        }
        return sums;
      });
  for (int n = 0; n < items; ++n) product.finish(first + n, totals[n]);
}

}  // namespace

Expr Panel::At(Expr line, Expr column) const {
  return (((FloorDiv(column, width) * lines) + line) * width) + Mod(column, width);
}

bool RunsAlong(Expr value, Expr axis, Expr other) {
  int lead = 0;
  for (const Expr load : WorkOf({&value, 1}).loads) {
    if (!DependsOn(load[1], axis) || !DependsOn(load[1], other)) continue;
    const Expr one = load->pool->Index(1);
    lead += StrideAlong(load[1], axis) == one ? 1 : 0;
    lead -= StrideAlong(load[1], other) == one ? 1 : 0;
  }
  return lead > 0;
}

void FillPanel(LoopBuilder& builder, const Panel& panel, Expr value, const AxisBinding& binding,
               const Stretch& lines, const Stretch& columns, int lanes) {
  if (RunsAlong(value, lines.axis, columns.axis)) {
    FillTransposing(builder, panel, value, binding, lines, columns, lanes);
    return;
  }
  const Expr lane = builder.pool().Lane(lanes);
  builder.For(lines.count, [&](Expr line) {
    const AxisBinding along = binding.With({lines.axis}, {lines.first + line});
    VectorLoop(builder, columns.count, columns.count, lanes, [&](Expr column, Expr mask) {
      builder.Store(panel.buffer, panel.At(line, column - lane) + lane,
                    along.With({columns.axis}, {columns.first + column}, mask)(value),
                    builder.pool().Bool(true));
    });
  });
}

void PrefetchPart(LoopBuilder& builder, Expr load, const AxisBinding& binding, Stretch a, Stretch b,
                  Expr part, int64_t parts) {
  if (RunsAlong(load, a.axis, b.axis)) std::swap(a, b);
  if (load[1]->reads_memory || !RunsAlong(load, b.axis, a.axis)) return;
  const int64_t step = kCacheLine / ByteSize(load->dtype);
  // Lines that do not follow each other may each end in one more cache line.
  const bool is_dense = StrideAlong(load[1], a.axis) == b.count;
  const int64_t across = ((b.count->facts.max + step - 1) / step) + (is_dense ? 0 : 1);
  const int64_t share = ((a.count->facts.max * across) + parts - 1) / parts;
  builder.For(builder.pool().Index(share), [&](Expr turn) {
    const Expr number = (part * share) + turn;
    const Indices place = {a.first + FloorDiv(number, across),
                           b.first + (Mod(number, across) * step)};
    builder.Prefetch(static_cast<int>(load->payload),
                     binding.With({a.axis, b.axis}, place)(load[1]));
  });
}

void MultiplyPanels(LoopBuilder& builder, const PanelProduct& product, int tile, int last_tile) {
  const Expr whole = FloorDiv(product.items + (tile - last_tile - 1), tile);
  builder.For(whole, [&](Expr number) {
    product.before_tile(number);
    MultiplyTile(builder, product, number * tile, tile);
  });
  if (last_tile == 0) return;
  builder.If(Less(whole * tile, product.items),
             [&] { MultiplyTile(builder, product, whole * tile, last_tile); });
}

}  // namespace kiln::tiled
