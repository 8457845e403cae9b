// One block's tile of a product of few rows: what is the same however the weights lie.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "passes/lower/gpu_threads.h"
#include "passes/templates/product/contraction.h"
#include "passes/templates/product/gpu.h"

namespace kiln::product {

class GpuTile {
 public:
  GpuTile(const GpuTile&) = delete;
  GpuTile& operator=(const GpuTile&) = delete;
  virtual ~GpuTile() = default;

  Lowered Run() &&;

 protected:
  GpuTile(const Kernel& kernel, const Gpu& schedule);

  // A thread's partial sums for each of the kernel's sums. On tensor cores each has 4 lanes.
  virtual size_t PartialSums() const = 0;
  // Adds these vectors of terms.
  virtual States Step(const std::vector<Expr>& vectors, States sums) = 0;
  // Adds up one sum's partial ones within each warp, and passes them to StoreForWarp().
  virtual void Share(int array, std::span<const Expr> sums) = 0;

  // These take places in the tile.
  AxisBinding AtColumn(const AxisBinding& binding, Expr column) const;
  AxisBinding AtRow(const AxisBinding& binding, Expr row) const;
  void StoreForWarp(int array, Expr row, Expr column, Expr value, Expr guard);

  // For each position, each of `outer` in turn.
  std::vector<AxisBinding> AtTerms(const std::vector<AxisBinding>& outer,
                                   const std::vector<Expr>& positions) const;
  // For each of the terms, each of `columns_` in turn. Activations may be loaded only after this.
  std::vector<AxisBinding> LoadWeights(const std::vector<Expr>& terms);
  // Those of a vector of terms, for each of `inputs_` in turn.
  std::vector<AxisBinding> LoadActivations(Expr terms);
  // Zero beyond the last term. Tensor cores take it before it is widened.
  Expr Factor(AxisBinding& binding, Expr factor, Expr position) const;

  const Kernel kernel_;
  const Gpu& schedule_;
  ExprPool& pool_;
  const Contraction product_;
  const Indices tiles_;  // along the batches, the columns and the rows
  LoopBuilder builder_;
  const Indices tile_;
  const AxisBinding batch_;
  const Expr lane_;                  // the thread's place in its warp
  const Expr sharer_;                // its place among those that take different terms
  std::vector<Expr> columns_;        // its places in the tile
  std::vector<AxisBinding> inputs_;  // its rows: one for each tile of the tensor cores, or all

 private:
  int64_t TileSize() const { return int64_t{schedule_.Columns()} * schedule_.rows; }
  int64_t Threads() const { return int64_t{schedule_.warps} * Gpu::kWarp; }
  Expr PlaceOfResult(size_t turn) const;
  void PrefetchWhere(Expr load, Expr condition);
  // With statistics, the block computes its activations once, into shared memory.
  std::vector<Expr> VectorsOfRow() const;
  void PrefetchActivations();
  void StageActivations();
  Expr Operand(Expr factor) const { return schedule_.on_tensor_cores ? factor[0] : factor; }
  Expr IsTerm(Expr position) const;
  std::vector<AxisBinding> Results() const;
  std::vector<Expr> VectorsOf(Expr step) const;
  Expr TotalOfWarps(int array, Expr place);

  std::vector<AxisBinding> weights_;  // at `columns_`
  Expr step_;
  std::vector<int> staged_;  // a shared array for each activation, if they need statistics
};

Lowered LowerAlongTerms(const Kernel& kernel, const Gpu& schedule);
Lowered LowerAlongColumns(const Kernel& kernel, const Gpu& schedule);

}  // namespace kiln::product
