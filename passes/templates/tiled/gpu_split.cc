// Where the tiles of rows are too few to fill the GPU, the keys are cut into parts, which become
// one more axis of the batch. A second kernel merges the parts' results in a fixed order.
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "ir/expr/attention.h"
#include "ir/expr/build.h"
#include "ir/expr/expr.h"
#include "ir/expr/op.h"
#include "ir/expr/reducer.h"
#include "ir/expr/shape.h"
#include "passes/kernel/arrange_axes.h"
#include "passes/kernel/flatten.h"
#include "passes/kernel/kernel.h"
#include "passes/kernel/split.h"
#include "passes/lower/binding.h"
#include "passes/templates/tiled/form.h"
#include "passes/templates/tiled/gpu.h"
#include "passes/templates/tiled/gpu_operands.h"

namespace kiln::tiled {
namespace {

// Parts begin where the tiles of a mask's tables do.
constexpr int64_t kPartMultiple = 128;

// The results of a part are those that Form::BindResults() takes, each in a buffer of its own.
class KeySplitter {
 public:
  KeySplitter(const Kernel& kernel, int parts)
      : kernel_(kernel),
        form_(FormOf(kernel).value()),
        pool_(*kernel.pool),
        parts_(parts),
        results_(form_.has_softmax ? 3 : form_.sums.size()) {}

  SplitKernel Run() const {
    SplitKernel split = {.parts = {{OverParts(), SplitKernel::Scheduling::kInherited}}};
    for (size_t r = 0; r < results_; ++r) {
      split.scratch.push_back({form_.dtype(), Product(pool_, ShapeOf(r))});
      split.parts[0].kernel.buffers.push_back({.dtype = form_.dtype(), .alignment = kAlignment});
    }
    for (const bool with_channels : {true, false}) {
      Kernel merging = Merging(with_channels);
      merging.buffers = split.parts[0].kernel.buffers;
      if (merging.outputs.empty()) continue;
      ArrangeAxes(merging);
      split.parts.push_back({std::move(merging)});
    }
    return split;
  }

 private:
  int BufferOf(size_t result) const { return static_cast<int>(kernel_.buffers.size() + result); }

  Indices ShapeOf(size_t result) const {
    Indices shape = kernel_.kept;
    shape.insert(shape.begin(), pool_.Index(parts_));
    if (form_.has_softmax && result > 0) shape.pop_back();
    return shape;
  }

  // `indices` start with the part.
  Expr OffsetOf(size_t result, const Indices& indices) const {
    const Indices shape = ShapeOf(result);
    return Offset(pool_, std::span(indices).first(shape.size()), RowMajorStrides(pool_, shape));
  }

  Kernel OverParts() const {
    Kernel part = kernel_;
    part.kept.insert(part.kept.begin(), pool_.Index(parts_));
    part.reduced[0] = CeilDiv(form_.keys, parts_ * kPartMultiple) * kPartMultiple;
    const Indices axes = part.Axes();
    const Expr key = (axes[0] * part.reduced[0]) + part.ReducedAxes()[0];
    const Expr exists = Less(key, form_.keys);
    AxisBinding binding = AxisBinding(pool_)
                              .With(kernel_.Axes(), {axes.begin() + 1, axes.end()})
                              .With({form_.key}, {key}, exists);
    const Expr mask = And(exists, binding(form_.mask));
    part.outputs.clear();
    for (size_t r = 0; r < results_; ++r) {
      const WeightedSum& sum = form_.sums[form_.has_softmax ? 0 : r];
      Expr value = binding(Unwidened(sum.value));
      if (value->op != Op::kLoad) value = Select(exists, value, ConstantLike(value, 0));
      value = Cast(form_.dtype(), value);
      const Expr weight = binding(sum.weight);
      part.outputs.push_back(
          {BufferOf(r), OffsetOf(r, axes),
           form_.has_softmax
               ? Attend(weight, value, mask, static_cast<AttendPart>(r), form_.accuracy)
               : AttendLinearly(weight, value, mask, form_.accuracy),
           true});
    }
    return part;
  }

  std::vector<Expr> PartsOf(size_t result) const {
    std::vector<Expr> values;
    for (int part = 0; part < parts_; ++part) {
      Indices indices = kernel_.KeptAxes();
      indices.insert(indices.begin(), pool_.Index(part));
      const Expr offset = OffsetOf(result, indices);
      values.push_back(Load(form_.dtype(), BufferOf(result), pool_.Bool(true), {&offset, 1}));
    }
    return values;
  }

  std::vector<Expr> MergedResults() const {
    std::vector<Expr> merged;
    if (!form_.has_softmax) {
      for (size_t r = 0; r < results_; ++r)
        merged.push_back(FoldPairwise(Reducer::kSum, PartsOf(r)));
      return merged;
    }
    std::vector<Expr> sums = PartsOf(0);
    const std::vector<Expr> maxima = PartsOf(1);
    std::vector<Expr> totals = PartsOf(2);
    const Expr max = FoldPairwise(Reducer::kMax, maxima);
    const Expr zero = ConstantLike(max, 0);
    for (int part = 0; part < parts_; ++part) {
      // A part whose keys are all masked has no mean.
      const Expr mean = Select(Equal(totals[part], zero), zero, sums[part]);
      totals[part] = totals[part] * SoftmaxTerm(maxima[part], max, form_.accuracy);
      sums[part] = mean * totals[part];
    }
    const Expr total = FoldPairwise(Reducer::kSum, totals);
    return {FoldPairwise(Reducer::kSum, sums) * Apply(Op::kReciprocal, {total}, form_.accuracy),
            max, total};
  }

  Kernel Merging(bool with_channels) const {
    Kernel merging = kernel_;
    merging.reduced.clear();
    std::erase_if(merging.outputs, [&](const Output& output) {
      return HasChannels(kernel_, form_, output) != with_channels;
    });
    AxisBinding binding(pool_);
    form_.BindResults(MergedResults(), binding);
    for (Output& output : merging.outputs) {
      output.value = binding(output.value);
      output.per_row = false;
    }
    if (!with_channels) {
      Indices kept = kernel_.kept;
      kept.back() = pool_.Index(1);
      ReplaceAxes(merging, kept, {}, AxesOf(kept));
    }
    return merging;
  }

  const Kernel& kernel_;
  const Form form_;
  ExprPool& pool_;
  const int parts_;
  const size_t results_;
};

}  // namespace

std::optional<SplitKernel> Gpu::Split(const Kernel& kernel) const {
  if (parts == 1) return std::nullopt;
  return KeySplitter(kernel, parts).Run();
}

}  // namespace kiln::tiled
