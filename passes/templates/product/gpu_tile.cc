#include "passes/templates/product/gpu_tile.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "ir/expr/build.h"
#include "ir/module/few_rows.h"
#include "passes/analysis/estimate.h"
#include "passes/lower/accesses.h"
#include "passes/lower/prefetch.h"

namespace kiln::product {
namespace {

Expr CountOf(ExprPool& pool, const Indices& axes) { return Product(pool, ExtentsOf(axes)); }

// Sets the budget of registers. Left to itself, NVRTC saves them by making each load only just
// before its use.
int ResidentThreads(const Gpu& schedule) {
  return schedule.along_columns || schedule.rows > Gpu::kAcross ? 512 : 768;
}

std::vector<Expr> MainLoadsOf(const Kernel& kernel, const Contraction& product,
                              const Gpu& schedule) {
  return product.MainLoads(schedule.along_columns ? product.columns.back()
                                                  : kernel.ReducedAxes().back());
}

Kernel WithStreamedWeights(Kernel kernel, const Gpu& schedule) {
  for (Expr load : MainLoadsOf(kernel, ContractionOf(kernel, kFewRows).value(), schedule))
    kernel.buffers[load->payload].streamed = true;
  return kernel;
}

bool UsesSums(Expr value) {
  return std::ranges::any_of(PostOrder(value), [](Expr node) { return node->op == Op::kVariable; });
}

}  // namespace

GpuTile::GpuTile(const Kernel& kernel, const Gpu& schedule)
    : kernel_(WithStreamedWeights(kernel, schedule)),
      schedule_(schedule),
      pool_(*kernel.pool),
      product_(ContractionOf(kernel, kFewRows).value()),
      tiles_({CountOf(pool_, product_.batch),
              CeilDiv(CountOf(pool_, product_.columns), schedule.Columns()),
              CeilDiv(CountOf(pool_, product_.rows), schedule.rows)}),
      builder_(kernel_, Product(pool_, tiles_), pool_.Index(Threads())),
      tile_(Unflatten(builder_.block(), tiles_)),
      batch_(AxisBinding(pool_).WithFlat(product_.batch, tile_[0])),
      lane_(Mod(builder_.thread(), Gpu::kWarp)),
      sharer_(Mod(builder_.thread(), schedule.Sharers())) {
  const int groups = Gpu::kWarp / schedule.Sharers();
  const Expr group = FloorDiv(lane_, schedule.Sharers());
  for (int row = 0; row < schedule.rows; row += schedule.on_tensor_cores ? groups : 1) {
    const Expr own = schedule.on_tensor_cores ? Mod(group, schedule.rows) : pool_.Index(0);
    inputs_.push_back(AtRow(batch_, own + row));
  }
}

Lowered GpuTile::Run() && {
  // What the results are combined with, such as a bias, has not been read for a long time.
  std::vector<Expr> operands = WorkOf(RootsOf(product_.sequence.row_outputs)).loads;
  std::erase_if(operands, UsesSums);
  std::vector<AxisBinding> results = Results();
  for (size_t turn = 0; turn < results.size(); ++turn) {
    for (const Expr load : operands)
      PrefetchWhere(results[turn](load), Less(PlaceOfResult(turn), TileSize()));
  }

  // An earlier kernel is likely to compute which weights are gathered.
  if (std::ranges::any_of(MainLoadsOf(kernel_, product_, schedule_),
                          [](Expr load) { return load[1]->reads_memory; }))
    builder_.AwaitEarlierKernels();
  for (const Expr column : columns_) {
    weights_.push_back(AtColumn(batch_, column));
    HoistInvariants(builder_, weights_.back(), product_.Weights(), kernel_.ReducedAxes());
  }

  if (product_.statistics) PrefetchActivations();

  const InnerLoop& loop = product_.sequence.loops[0];
  const size_t per_sum = PartialSums();
  States zeros;
  for (Expr zero : Identities(loop)) zeros.insert(zeros.end(), per_sum, zero);
  const Expr steps = CeilDiv(kernel_.RowLength(), int64_t{schedule_.warps} * schedule_.unroll *
                                                      schedule_.Sharers() * schedule_.vector);
  // The first step has the wait, so there is always one.
  const States sums = builder_.For(
      Max(steps, 1), zeros, schedule_.on_tensor_cores ? 4 : 1,
      [&](Expr step, const States& so_far) { return Step(VectorsOf(step_ = step), so_far); });

  // The operands arrive while the warps add up their sums.
  EmitLoads(builder_, operands, results);
  std::vector<int> arrays;
  for (size_t first = 0; first < sums.size(); first += per_sum) {
    arrays.push_back(builder_.AddLocal(sums[first]->dtype, schedule_.warps * TileSize()));
    Share(arrays.back(), std::span(sums).subspan(first, per_sum));
  }
  builder_.Barrier();
  for (size_t turn = 0; turn < results.size(); ++turn) {
    builder_.If(Less(PlaceOfResult(turn), TileSize()), [&] {
      States totals;
      for (int array : arrays) totals.push_back(TotalOfWarps(array, PlaceOfResult(turn)));
      BindResults(loop, totals, results[turn]);
      EmitRowOutputs(builder_, product_.sequence, results[turn], pool_.Bool(true));
    });
  }
  Lowered lowered = std::move(builder_).Finish();
  lowered.function.min_resident_blocks =
      static_cast<int>(std::max<int64_t>(ResidentThreads(schedule_) / Threads(), 1));
  return lowered;
}

AxisBinding GpuTile::AtColumn(const AxisBinding& binding, Expr column) const {
  column = (tile_[1] * schedule_.Columns()) + column;
  return binding.WithFlat(product_.columns, column, Less(column, CountOf(pool_, product_.columns)));
}

AxisBinding GpuTile::AtRow(const AxisBinding& binding, Expr row) const {
  row = (tile_[2] * schedule_.rows) + row;
  return binding.WithFlat(product_.rows, row, Less(row, CountOf(pool_, product_.rows)));
}

std::vector<AxisBinding> GpuTile::AtTerms(const std::vector<AxisBinding>& outer,
                                          const std::vector<Expr>& positions) const {
  std::vector<AxisBinding> bindings;
  for (const Expr position : positions) {
    for (const AxisBinding& one : outer)
      bindings.push_back(one.WithFlat(kernel_.ReducedAxes(), position, IsTerm(position)));
  }
  return bindings;
}

std::vector<AxisBinding> GpuTile::LoadWeights(const std::vector<Expr>& terms) {
  std::vector<AxisBinding> weights = AtTerms(weights_, terms);
  EmitLoads(builder_, WorkOf(product_.Weights()).loads, weights);
  builder_.AwaitEarlierKernels();
  if (product_.statistics) builder_.If(Equal(step_, 0), [&] { StageActivations(); });
  return weights;
}

std::vector<AxisBinding> GpuTile::LoadActivations(Expr terms) {
  std::vector<AxisBinding> inputs = AtTerms(inputs_, {terms});
  const std::vector<Expr> activations = product_.Activations();
  if (staged_.empty()) EmitLoads(builder_, WorkOf(activations).loads, inputs);
  for (size_t a = 0; a < staged_.size(); ++a)
    inputs[0].Bind(Operand(activations[a]), builder_.Read(staged_[a], terms, IsTerm(terms)));
  return inputs;
}

// The whole row, dealt out to the block's threads.
std::vector<Expr> GpuTile::VectorsOfRow() const {
  const int lanes = std::min(schedule_.vector, Gpu::kAlong);
  std::vector<Expr> vectors;
  for (int64_t at = 0; at < IntegerOf(kernel_.RowLength()); at += Threads() * lanes)
    vectors.push_back((builder_.thread() * lanes) + at + pool_.Lane(lanes));
  return vectors;
}

// A norm's weights have not been read for a long time.
void GpuTile::PrefetchActivations() {
  const std::vector<Expr> of_statistics = WorkOf(product_.statistics.value().Roots()).loads;
  for (AxisBinding& binding : AtTerms({batch_}, VectorsOfRow())) {
    for (const Expr load : WorkOf(product_.Activations()).loads) {
      if (std::ranges::count(of_statistics, load) == 0)
        PrefetchWhere(binding(load), Equal(builder_.block(), 0));
    }
  }
}

void GpuTile::PrefetchWhere(Expr load, Expr condition) {
  if (const std::optional<Prefetch> prefetch = PrefetchFor(load))
    builder_.Prefetch(prefetch->buffer, prefetch->offset, And(prefetch->guard, condition));
}

void GpuTile::StageActivations() {
  const InnerLoop& loop = product_.statistics.value();
  const std::vector<Expr> activations = product_.Activations();
  const std::vector<Expr> vectors = VectorsOfRow();
  std::vector<AxisBinding> bindings = AtTerms({batch_}, vectors);
  std::vector<Expr> roots = loop.Roots();
  roots.insert(roots.end(), activations.begin(), activations.end());
  EmitLoads(builder_, WorkOf(roots).loads, bindings);
  std::vector<States> elements;
  for (AxisBinding& binding : bindings)
    elements.push_back(ElementsAt(loop, binding, binding.mask()));
  const States own = FoldLanes(loop, elements, elements.size(), vectors[0]->lanes);
  const States totals =
      CombineStates(loop, {&own, 1}, [&](Reducer plain, std::span<const Expr> values) {
        return ReduceInBlock(builder_, Gpu::kWarp, plain, values[0], pool_.Index(Threads()));
      });
  for (const Expr activation : activations)
    staged_.push_back(builder_.AddLocal(Operand(activation)->dtype, Likely(kernel_.RowLength())));
  for (size_t v = 0; v < vectors.size(); ++v) {
    BindResults(loop, totals, bindings[v]);
    for (size_t a = 0; a < staged_.size(); ++a)
      builder_.Store(staged_[a], vectors[v], bindings[v](Operand(activations[a])),
                     bindings[v].mask());
  }
  builder_.Barrier();
}

Expr GpuTile::IsTerm(Expr position) const {
  const Expr length = kernel_.RowLength();
  const int lanes = schedule_.vector;
  // One mask then serves all the terms of a vector.
  if (length->facts.MultipleOf(lanes))
    return Less(FloorDiv(position, lanes), FloorDiv(length, lanes));
  return Less(position, length);
}

Expr GpuTile::Factor(AxisBinding& binding, Expr factor, Expr position) const {
  const Expr value = binding(Operand(factor));
  return Select(IsTerm(position), value, IntegerLike(value, 0));
}

void GpuTile::StoreForWarp(int array, Expr row, Expr column, Expr value, Expr guard) {
  const Expr first = FloorDiv(builder_.thread(), Gpu::kWarp) * TileSize();
  builder_.Store(array, first + (row * schedule_.Columns()) + column, value,
                 And(guard, Less(row, schedule_.rows)));
}

Expr GpuTile::PlaceOfResult(size_t turn) const {
  return builder_.thread() + (static_cast<int64_t>(turn) * Threads());
}

// Those that this thread finishes. A thread beyond the tile loads what another does, in vain.
std::vector<AxisBinding> GpuTile::Results() const {
  std::vector<AxisBinding> results;
  for (size_t turn = 0; static_cast<int64_t>(turn) * Threads() < TileSize(); ++turn) {
    const Expr place = PlaceOfResult(turn);
    const Expr row = Mod(FloorDiv(place, schedule_.Columns()), schedule_.rows);
    results.push_back(AtColumn(AtRow(batch_, row), Mod(place, schedule_.Columns())));
  }
  return results;
}

// A warp's vectors are consecutive.
std::vector<Expr> GpuTile::VectorsOf(Expr step) const {
  const Expr warp = (step * schedule_.warps) + FloorDiv(builder_.thread(), Gpu::kWarp);
  std::vector<Expr> vectors;
  for (int u = 0; u < schedule_.unroll; ++u) {
    const Expr vector = (((warp * schedule_.unroll) + u) * schedule_.Sharers()) + sharer_;
    vectors.push_back((vector * schedule_.vector) + pool_.Lane(schedule_.vector));
  }
  return vectors;
}

Expr GpuTile::TotalOfWarps(int array, Expr place) {
  std::vector<Expr> parts;
  for (int warp = 0; warp < schedule_.warps; ++warp)
    parts.push_back(builder_.Read(array, place + (warp * TileSize()), pool_.Bool(true)));
  return FoldPairwise(Reducer::kSum, parts);
}

Lowered Gpu::Lower(const Kernel& kernel, const Target& /*target*/) const {
  return along_columns ? LowerAlongColumns(kernel, *this) : LowerAlongTerms(kernel, *this);
}

}  // namespace kiln::product
