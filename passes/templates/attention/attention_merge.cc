#include "passes/templates/attention/attention_merge.h"

#include <array>
#include <cstdint>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "ir/expr/build.h"
#include "ir/expr/dtype.h"
#include "ir/expr/expr.h"
#include "ir/expr/op.h"
#include "ir/expr/reducer.h"
#include "passes/kernel/kernel.h"
#include "passes/lower/binding.h"
#include "passes/lower/gpu_threads.h"
#include "passes/lower/loop_builder.h"
#include "passes/templates/attention/attention.h"

namespace kiln::attention {
namespace {

// Gpu::Split() adds these two. A row's maxima come before its totals.
int SumsOf(const Kernel& kernel) { return static_cast<int>(kernel.buffers.size()) - 2; }
int StatisticsOf(const Kernel& kernel) { return static_cast<int>(kernel.buffers.size()) - 1; }

}  // namespace

Partial Merged(const std::vector<Partial>& partials, const Form& form) {
  if (form.is_linear) {
    Partial merged = {form.Masked(), form.Masked(), partials[0].sum};
    for (const Partial& partial : std::span(partials).subspan(1))
      merged.sum = merged.sum + partial.sum;
    return merged;
  }
  std::vector<Expr> maxima;
  maxima.reserve(partials.size());
  for (const Partial& partial : partials) maxima.push_back(partial.max);
  Partial merged = {.max = FoldPairwise(Reducer::kMax, maxima)};
  for (const Partial& partial : partials) {
    const Expr weight = SoftmaxTerm(partial.max, merged.max, form.accuracy);
    const bool is_first = !merged.sum;
    merged.total =
        is_first ? partial.total * weight : MultiplyAdd(partial.total, weight, merged.total);
    merged.sum = is_first ? partial.sum * weight : MultiplyAdd(partial.sum, weight, merged.sum);
  }
  return merged;
}

void StoreResults(LoopBuilder& builder, const Kernel& kernel, const Form& form, Expr head,
                  Expr shared_row, Expr channel, const Partial& whole) {
  AxisBinding binding = AxisBinding(builder.pool())
                            .WithFlat(form.heads, head)
                            .WithFlat(form.shared, shared_row)
                            .With({form.channel}, {channel});
  const Expr mean =
      form.is_linear ? whole.sum : whole.sum * Apply(Op::kReciprocal, {whole.total}, form.accuracy);
  for (const Expr node : ReductionsIn(kernel.Roots())) {
    if (node->op == Op::kAttend)
      binding.Bind(node, std::array{mean, whole.max, whole.total}[PartOf(node)]);
  }
  for (const Output& output : kernel.outputs) {
    builder.Store(output.buffer, binding(output.offset), binding(output.value),
                  builder.pool().Bool(true));
  }
}

void StorePart(LoopBuilder& builder, const Kernel& kernel, const Form& form, int parts, Expr row,
               Expr part, Expr channel, const Partial& partial) {
  builder.Store(SumsOf(kernel), (((row * parts) + part) * form.width) + channel, partial.sum,
                builder.pool().Bool(true));
  const Expr place = (row * (int64_t{2} * parts)) + part;
  builder.Store(StatisticsOf(kernel), place, partial.max, Equal(channel, 0));
  builder.Store(StatisticsOf(kernel), place + parts, partial.total, Equal(channel, 0));
}

Lowered LowerMerge(const Kernel& kernel, int parts) {
  const Form form(kernel);
  ExprPool& pool = *kernel.pool;
  LoopBuilder builder(kernel, CeilDiv(kernel.Rows(), kSmallBlock), pool.Index(kSmallBlock));
  const Expr element = (builder.block() * kSmallBlock) + builder.thread();
  const Expr row = FloorDiv(element, form.width);
  const Expr channel = Mod(element, form.width);
  builder.If(Less(element, kernel.Rows()), [&] {
    const auto load = [&](int buffer, Expr offset) {
      const Expr value = Load(DType::kFloat32, buffer, pool.Bool(true), {&offset, 1});
      builder.Evaluate(value);
      return value;
    };
    const std::vector<Expr> statistics =
        ReadRun(row * (int64_t{2} * parts), 2 * parts,
                [&](Expr offset) { return load(StatisticsOf(kernel), offset); });
    std::vector<Partial> partials;
    partials.reserve(parts);
    for (int part = 0; part < parts; ++part) {
      partials.push_back({statistics[part], statistics[parts + part],
                          load(SumsOf(kernel), (((row * parts) + part) * form.width) + channel)});
    }
    StoreResults(builder, kernel, form, FloorDiv(row, form.shared_count),
                 Mod(row, form.shared_count), channel, Merged(partials, form));
  });
  return std::move(builder).Finish();
}

std::vector<Expr> ReadRun(Expr first, int count, absl::FunctionRef<Expr(Expr)> read) {
  const int lanes = std::gcd(count, 4);
  std::vector<Expr> values;
  for (int at = 0; at < count; at += lanes) {
    const Expr vector = read(first + at + first->pool->Lane(lanes));
    for (int lane = 0; lane < lanes; ++lane) values.push_back(ExtractLane(vector, lane));
  }
  return values;
}

}  // namespace kiln::attention
