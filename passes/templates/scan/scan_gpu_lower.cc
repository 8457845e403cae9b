// Lowers scans on a GPU.
#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "ir/expr/build.h"
#include "passes/lower/accesses.h"
#include "passes/lower/gpu_threads.h"
#include "passes/lower/prefetch.h"
#include "passes/templates/scan/scan.h"
#include "passes/templates/scan/scan_look_back.h"
#include "passes/templates/scan/scan_loop.h"
#include "passes/templates/scan/scan_team.h"

namespace kiln::scan {
namespace {

// A block has a strip of the sequences, and takes a tile of it in each step.
struct Tiling {
  Team team;
  int64_t threads;
  Expr strips;
  Expr steps;
  bool looks_back;
  int64_t tiles_ahead;

  Expr Tiles() const { return strips * steps; }
};

Tiling TilingOf(const Kernel& kernel, const RowsGpu& schedule) {
  const int64_t along = schedule.threads_per_row;
  return {{.along = along, .across = 1, .lanes = 1},
          along * schedule.rows_per_block,
          CeilDiv(kernel.Rows(), schedule.rows_per_block),
          CeilDiv(FloorDiv(kernel.RowLength(), schedule.vector), along * schedule.unroll),
          schedule.looks_back,
          schedule.tiles_ahead};
}

Tiling TilingOf(const Kernel& kernel, const ColumnsGpu& schedule) {
  return {
      {.along = schedule.threads_down, .across = schedule.threads_across, .lanes = schedule.vector},
      schedule.threads_down * schedule.threads_across,
      CeilDiv(FloorDiv(kernel.Rows(), schedule.vector), schedule.threads_across),
      CeilDiv(kernel.RowLength(), schedule.threads_down * schedule.unroll),
      schedule.looks_back,
      schedule.tiles_ahead};
}

// What lies past the end of a sequence comes after every result, so no element needs a mask.
class GpuEmitter {
 public:
  GpuEmitter(const Kernel& kernel, const Target& target, const Tiling& tiling)
      : kernel_(kernel),
        pool_(*kernel.pool),
        warp_(target.warp_lanes),
        tiling_(tiling),
        team_(tiling.team),
        loop_(kernel),
        builder_(kernel, tiling.looks_back ? tiling.Tiles() : tiling.strips,
                 pool_.Index(tiling.threads)),
        rank_(team_.Rank(builder_)) {}
  GpuEmitter(const GpuEmitter&) = delete;
  GpuEmitter& operator=(const GpuEmitter&) = delete;
  virtual ~GpuEmitter() = default;

  Lowered Run() && {
    if (tiling_.looks_back) {
      // It need not wait for its own number to prefetch, since the blocks take all tiles anyway.
      const Expr later = builder_.block() + tiling_.tiles_ahead;
      Prefetch(SequencesOf(Mod(later, tiling_.strips)), FloorDiv(later, tiling_.strips));
      const Expr number = look_back_.emplace(builder_, kernel_, team_, tiling_.strips).number();
      Step(SequencesOf(Mod(number, tiling_.strips)), FloorDiv(number, tiling_.strips), {});
    } else {
      AxisBinding outer = SequencesOf(builder_.block());
      Reduce(outer);
      HoistInvariants(builder_, outer, loop_.scans.Roots(), kernel_.ReducedAxes());
      builder_.For(tiling_.steps, Identities(loop_.scans), team_.lanes,
                   [&](Expr step, const States& running) { return Step(outer, step, running); });
    }
    return std::move(builder_).Finish();
  }

 protected:
  // One vector of a thread's tile. Its results are those of `stretch` after `own`.
  struct Piece {
    States own;
    Stretch stretch;
  };

  // Binds the kept axes.
  virtual AxisBinding SequencesOf(Expr strip) = 0;
  // The positions of this thread's vectors in a step.
  virtual std::vector<Chunk> ChunksOf(Expr step) = 0;
  // Scans a warp's part of a tile, and leaves its total in `total`.
  virtual std::vector<Piece> ScanInWarp(const std::vector<States>& elements, States& total) = 0;

  const Kernel& kernel_;
  ExprPool& pool_;
  int warp_;
  Tiling tiling_;
  Team team_;
  ScanLoop loop_;
  LoopBuilder builder_;
  Expr rank_;

 private:
  std::vector<AxisBinding> VectorsOf(const AxisBinding& outer, Expr step) {
    std::vector<AxisBinding> bindings;
    for (const Chunk& chunk : ChunksOf(step))
      bindings.push_back(outer.With(kernel_.ReducedAxes(), {chunk.position}, chunk.mask));
    return bindings;
  }

  void Prefetch(const AxisBinding& outer, Expr step) {
    if (tiling_.tiles_ahead == 0) return;
    std::vector<AxisBinding> bindings = VectorsOf(outer, step);
    Prefetcher(kernel_, builder_).At(bindings);
  }

  // Runs the plain reductions that the scans wait for.
  void Reduce(AxisBinding& row) {
    for (const InnerLoop& loop : loop_.reductions.loops) {
      HoistInvariants(builder_, row, loop.Roots(), kernel_.ReducedAxes());
      const bool is_first_and_last = IntegerOf(tiling_.steps) == 1;
      const States own =
          builder_.For(tiling_.steps, Identities(loop), 1, [&](Expr step, const States& carried) {
            const std::vector<Chunk> chunks = ChunksOf(step);
            std::vector<States> states = EmitChunks(builder_, kernel_, loop, row, chunks);
            if (!is_first_and_last) states.push_back(carried);
            return FoldLanes(loop, states, chunks.size(), chunks[0].position->lanes);
          });
      const auto across_team = [&](Reducer plain, std::span<const Expr> values) {
        return ReduceInBlock(builder_, warp_, plain, values[0], pool_.Index(team_.along));
      };
      BindResults(loop, CombineStates(loop, {&own, 1}, across_team), row);
    }
    EmitRowOutputs(builder_, loop_.reductions, row, Equal(rank_, 0));
  }

  // `running` has the states of the block's earlier steps. Returns those after this one.
  States Step(const AxisBinding& outer, Expr step, States running) {
    std::vector<AxisBinding> bindings = VectorsOf(outer, step);
    loop_.Load(builder_, bindings);
    if (!look_back_) Prefetch(outer, step + tiling_.tiles_ahead);
    std::vector<States> elements;
    for (AxisBinding& binding : bindings)
      elements.push_back(loop_.ElementAt(binding, pool_.Bool(true)));
    if (team_.along == 1 && team_.across > 1) {  // each thread has whole columns
      for (size_t u = 0; u < bindings.size(); ++u)
        loop_.Store(builder_, bindings[u], running = loop_.Joined(running, elements[u]));
      return running;
    }

    States total;
    std::vector<Piece> pieces = ScanInWarp(elements, total);
    if (look_back_) running = loop_.Where(pool_.Bool(false), total);
    const Expr turn = look_back_ ? pool_.Index(0) : step;
    std::vector<States> levels = {JoinWarps(builder_, loop_, team_, warp_, turn, total, running)};
    if (look_back_)
      std::ranges::move(look_back_->Before(loop_, running), std::back_inserter(levels));
    for (size_t u = 0; u < bindings.size(); ++u) {
      for (const States& level : levels) pieces[u].stretch.Follow(level);
      loop_.Store(builder_, bindings[u], pieces[u].stretch.Results(pieces[u].own));
    }
    return running;
  }

  std::optional<LookBack> look_back_;
};

// The threads of a warp have neighbouring vectors, and then the next ones.
class RowsEmitter : public GpuEmitter {
 public:
  RowsEmitter(const Kernel& kernel, const Target& target, const RowsGpu& schedule)
      : GpuEmitter(kernel, target, TilingOf(kernel, schedule)),
        schedule_(schedule),
        abreast_(team_.InWarp(warp_)) {}

 private:
  AxisBinding SequencesOf(Expr strip) override {
    const Expr row = (strip * schedule_.rows_per_block) + FloorDiv(builder_.thread(), team_.along);
    return AxisBinding(pool_).WithFlat(kernel_.KeptAxes(), row, Less(row, kernel_.Rows()));
  }

  std::vector<Chunk> ChunksOf(Expr step) override {
    const int lanes = schedule_.vector;
    const Expr warp = (step * (team_.along / abreast_)) + FloorDiv(rank_, abreast_);
    std::vector<Chunk> chunks;
    for (int u = 0; u < schedule_.unroll; ++u) {
      const Expr vector = (((warp * schedule_.unroll) + u) * abreast_) + Mod(rank_, abreast_);
      chunks.push_back({(vector * lanes) + pool_.Lane(lanes),
                        Less(vector, FloorDiv(kernel_.RowLength(), lanes))});
    }
    return chunks;
  }

  std::vector<Piece> ScanInWarp(const std::vector<States>& elements, States& total) override {
    std::vector<Piece> pieces;
    for (const States& element : elements) {
      Stretch stretch(loop_, element);
      stretch.JoinLanes(pool_, schedule_.vector);
      stretch.JoinThreads(builder_, rank_, abreast_, 1);
      if (!pieces.empty()) stretch.Follow(total);
      total = pieces.empty() ? stretch.total() : loop_.Joined(total, stretch.total());
      pieces.push_back({element, stretch});
    }
    return pieces;
  }

  const RowsGpu& schedule_;
  int64_t abreast_;
};

// A thread has consecutive positions of its columns.
class ColumnsEmitter : public GpuEmitter {
 public:
  ColumnsEmitter(const Kernel& kernel, const Target& target, const ColumnsGpu& schedule)
      : GpuEmitter(kernel, target, TilingOf(kernel, schedule)), unroll_(schedule.unroll) {}

 private:
  AxisBinding SequencesOf(Expr strip) override {
    const Expr vector = (strip * team_.across) + team_.Place(builder_);
    return AxisBinding(pool_).WithFlat(kernel_.KeptAxes(),
                                       (vector * team_.lanes) + pool_.Lane(team_.lanes),
                                       Less(vector, FloorDiv(kernel_.Rows(), team_.lanes)));
  }

  std::vector<Chunk> ChunksOf(Expr step) override {
    std::vector<Chunk> chunks;
    for (int u = 0; u < unroll_; ++u) {
      const Expr position = (((step * team_.along) + rank_) * unroll_) + u;
      chunks.push_back({position, Less(position, kernel_.RowLength())});
    }
    return chunks;
  }

  std::vector<Piece> ScanInWarp(const std::vector<States>& elements, States& total) override {
    std::vector<States> own = elements;
    for (size_t u = 1; u < own.size(); ++u) own[u] = loop_.Joined(own[u - 1], own[u]);
    Stretch stretch(loop_, own.back());
    stretch.JoinThreads(builder_, rank_, team_.InWarp(warp_), team_.across);
    total = stretch.total();
    std::vector<Piece> pieces;
    for (const States& states : own) pieces.push_back({states, stretch});
    return pieces;
  }

  int unroll_;
};

std::optional<SplitKernel> SplitFor(const Kernel& kernel, const auto& schedule) {
  if (!schedule.looks_back) return std::nullopt;
  const Tiling tiling = TilingOf(kernel, schedule);
  return WithLookBack(kernel, tiling.team, tiling.Tiles());
}

}  // namespace

std::optional<SplitKernel> RowsGpu::Split(const Kernel& kernel) const {
  return SplitFor(kernel, *this);
}

std::optional<SplitKernel> ColumnsGpu::Split(const Kernel& kernel) const {
  return SplitFor(kernel, *this);
}

Lowered RowsGpu::Lower(const Kernel& kernel, const Target& target) const {
  return RowsEmitter(kernel, target, *this).Run();
}

Lowered ColumnsGpu::Lower(const Kernel& kernel, const Target& target) const {
  return ColumnsEmitter(kernel, target, *this).Run();
}

}  // namespace kiln::scan
