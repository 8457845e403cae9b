// A tile whose weights lie as [out, in]. A thread takes vectors of the terms of two columns.
#include <span>
#include <utility>
#include <vector>

#include "ir/expr/build.h"
#include "passes/templates/product/gpu_tile.h"

namespace kiln::product {
namespace {

class TileAlongTerms : public GpuTile {
 public:
  TileAlongTerms(const Kernel& kernel, const Gpu& schedule)
      : GpuTile(kernel, schedule), group_(FloorDiv(lane_, Gpu::kAlong)) {
    for (const int lower : {0, 1}) columns_.push_back(group_ + (lower * Gpu::kAcross));
  }

 private:
  size_t PartialSums() const override {
    return inputs_.size() * (schedule_.on_tensor_cores ? 1 : 2);
  }

  // The sums are in the order of the kernel's, then of `inputs_`, then of `columns_`.
  States Step(const std::vector<Expr>& vectors, States sums) override {
    std::vector<AxisBinding> weights = LoadWeights(vectors);
    for (size_t v = 0; v < vectors.size(); ++v) {
      const Expr terms = vectors[v];
      std::vector<AxisBinding> inputs = LoadActivations(terms);
      auto sum = sums.begin();
      for (const std::vector<Pair>& pairs : product_.sums) {
        for (AxisBinding& input : inputs) {
          for (const auto& [activation, weight] : pairs) {
            Accumulate(sum, Factor(input, activation, terms), Factor(weights[2 * v], weight, terms),
                       Factor(weights[(2 * v) + 1], weight, terms));
          }
          sum += schedule_.on_tensor_cores ? 1 : 2;
        }
      }
    }
    return sums;
  }

  void Accumulate(States::iterator sum, Expr input, Expr upper, Expr lower) {
    if (schedule_.on_tensor_cores) {
      builder_.Evaluate(*sum = TileProduct(*sum, upper, lower, input, schedule_.vector));
      return;
    }
    for (int lane = 0; lane < schedule_.vector; ++lane) {
      for (const auto& [own, weight] : {std::pair(sum, upper), std::pair(sum + 1, lower)}) {
        *own = Apply(Op::kFma, {ExtractLane(input, lane), ExtractLane(weight, lane), *own},
                     Accuracy::kRelaxed);
      }
    }
  }

  void Share(int array, std::span<const Expr> sums) override {
    for (int s = 0; s < std::ssize(sums); ++s) {
      if (!schedule_.on_tensor_cores) {
        const Expr total =
            ReduceInWarp(builder_, Gpu::kWarp, Reducer::kSum, sums[s], pool_.Index(Gpu::kAlong));
        StoreForWarp(array, pool_.Index(s / 2), columns_[s % 2], total, Equal(sharer_, 0));
        continue;
      }
      // To the tensor cores, four threads make a row or a column. Each of ours is therefore two of
      // theirs, and only the sums of like halves mean anything.
      const Expr is_first_half = Less(sharer_, 4);
      for (const int lower : {0, 1}) {
        const Expr half = Select(is_first_half, ExtractLane(sums[s], 2 * lower),
                                 ExtractLane(sums[s], (2 * lower) + 1));
        const Expr total = half + Shuffle(half, 4);
        builder_.Evaluate(total);
        StoreForWarp(array, sharer_ + (s * Gpu::kAcross), columns_[lower], total, is_first_half);
      }
    }
  }

  const Expr group_;  // of the threads along one column's terms, in the warp
};

}  // namespace

Lowered LowerAlongTerms(const Kernel& kernel, const Gpu& schedule) {
  return TileAlongTerms(kernel, schedule).Run();
}

}  // namespace kiln::product
