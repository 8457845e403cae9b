// A tile whose weights lie as [in, out]. A thread takes a square of them: a vector of columns for
// each of a vector of terms. For the tensor cores it transposes that in its registers.
#include <span>
#include <vector>

#include "ir/expr/build.h"
#include "passes/templates/product/gpu_tile.h"

namespace kiln::product {
namespace {

class TileAlongColumns : public GpuTile {
 public:
  TileAlongColumns(const Kernel& kernel, const Gpu& schedule)
      : GpuTile(kernel, schedule),
        lanes_(schedule.vector),
        first_column_(FloorDiv(lane_, Gpu::kAcross) * lanes_) {
    columns_.push_back(first_column_ + pool_.Lane(lanes_));
  }

 private:
  // For each of `inputs_`: one for each column, or on tensor cores for each two.
  int SumsOfRow() const { return schedule_.on_tensor_cores ? lanes_ / 2 : lanes_; }
  size_t PartialSums() const override { return inputs_.size() * SumsOfRow(); }

  States Step(const std::vector<Expr>& vectors, States sums) override {
    std::vector<Expr> terms;
    for (const Expr vector : vectors) {
      for (int lane = 0; lane < lanes_; ++lane) terms.push_back(ContiguousBase(vector) + lane);
    }
    std::vector<AxisBinding> weights = LoadWeights(terms);
    for (size_t v = 0; v < vectors.size(); ++v) {
      std::vector<AxisBinding> inputs = LoadActivations(vectors[v]);
      auto first = sums.begin();
      for (const std::vector<Pair>& pairs : product_.sums) {
        for (const auto& [activation, weight] : pairs) {
          std::vector<Expr> square;
          for (size_t at = v * lanes_; at < (v + 1) * lanes_; ++at)
            square.push_back(Factor(weights[at], weight, terms[at]));
          auto sum = first;
          for (AxisBinding& input : inputs) {
            Accumulate(sum, Factor(input, activation, vectors[v]), square);
            sum += SumsOfRow();
          }
        }
        first += static_cast<int64_t>(PartialSums());
      }
    }
    return sums;
  }

  void Accumulate(States::iterator sum, Expr input, std::span<const Expr> square) {
    const auto column = [&](int number) { return TransposeLanes(square, lanes_, lanes_, number); };
    for (int s = 0; s < SumsOfRow(); ++s, ++sum) {
      if (schedule_.on_tensor_cores) {
        builder_.Evaluate(*sum =
                              TileProduct(*sum, column(2 * s), column((2 * s) + 1), input, lanes_));
        continue;
      }
      for (int term = 0; term < lanes_; ++term) {
        *sum = Apply(Op::kFma, {ExtractLane(input, term), ExtractLane(square[term], s), *sum},
                     Accuracy::kRelaxed);
      }
    }
  }

  void Share(int array, std::span<const Expr> sums) override {
    for (int s = 0; s < std::ssize(sums); ++s) {
      const int input = s / SumsOfRow();
      const int own = s % SumsOfRow();
      if (!schedule_.on_tensor_cores) {
        const Expr total =
            ReduceInWarp(builder_, Gpu::kWarp, Reducer::kSum, sums[s], pool_.Index(Gpu::kAcross));
        StoreForWarp(array, pool_.Index(input), first_column_ + own, total, Equal(sharer_, 0));
        continue;
      }
      for (int lane = 0; lane < 4; ++lane) {
        StoreForWarp(array, (sharer_ * 2) + ((input * Gpu::kAlong) + (lane % 2)),
                     first_column_ + ((2 * own) + (lane / 2)), ExtractLane(sums[s], lane),
                     pool_.Bool(true));
      }
    }
  }

  const int lanes_;
  const Expr first_column_;
};

}  // namespace

Lowered LowerAlongColumns(const Kernel& kernel, const Gpu& schedule) {
  return TileAlongColumns(kernel, schedule).Run();
}

}  // namespace kiln::product
