// The loops of a product on a CPU.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "ir/expr/build.h"
#include "passes/analysis/estimate.h"
#include "passes/lower/accesses.h"
#include "passes/lower/cpu_tasks.h"
#include "passes/templates/product/cpu.h"
#include "passes/templates/product/cpu_form.h"

namespace kiln::product {
namespace {

// The sums of more chunks are added up in float64, which keeps a long sum's error near a short
// one's.
constexpr int64_t kMaxFloat32Chunks = 2048;
constexpr int kCacheLineBytes = 64;
// In a run of this length, a core that does little else fetches ahead best by itself.
constexpr int kPageBytes = 4096;
// Along the columns, weights are asked for this many bands early. They share a few of the cache's
// sets, where they cannot wait long.
constexpr int kBandsAhead = 4;

// Lane l of the result is the sum of the lanes of vectors[l]. Each level halves the vectors, and
// with them the lanes that one of the first still takes.
Expr SumsOfLanes(std::vector<Expr> vectors) {
  const auto lanes = static_cast<int>(vectors.size());
  for (int bit = 1; bit < lanes; bit *= 2) {
    const Expr is_first = Less(Mod(vectors[0]->pool->Lane(lanes), int64_t{2} * bit), bit);
    std::vector<Expr> merged;
    for (size_t v = 0; v < vectors.size(); v += 2) {
      const Expr a = vectors[v];
      const Expr b = vectors[v + 1];
      merged.push_back(Select(is_first, a, b) + SwapLanes(Select(is_first, b, a), bit));
    }
    vectors = std::move(merged);
  }
  return vectors[0];
}

class BlockEmitter {
 public:
  // `place` is in the batch, then among the blocks of columns and of rows.
  BlockEmitter(const Kernel& kernel, const CpuForm& form, const Cpu& schedule, LoopBuilder& builder,
               const Indices& place)
      : kernel_(kernel),
        form_(form),
        schedule_(schedule),
        builder_(builder),
        pool_(*kernel.pool),
        always_(pool_.Bool(true)),
        lane_(pool_.Lane(schedule.vector)),
        type_(form.sums[0][0].weight->dtype),
        term_lanes_(schedule.along_columns ? 1 : schedule.vector),
        chunk_terms_(int64_t{schedule.run} * schedule.runs_per_chunk),
        block_(AxisBinding(pool_).With(form.batch, place)),
        all_rows_(Product(pool_, ExtentsOf(form.rows))),
        all_columns_(Product(pool_, ExtentsOf(form.columns))),
        first_row_(place.back() * schedule.block_rows),
        first_column_(place[place.size() - 2] * schedule.block_columns),
        rows_(Min(all_rows_ - first_row_, schedule.block_rows)),
        columns_(Min(all_columns_ - first_column_, schedule.block_columns)),
        tiles_(CeilDiv(rows_, schedule.tile_rows)),
        run_grid_(kernel.RealReduced()) {
    for (Expr& extent : run_grid_) extent = block_(extent);
    line_ = run_grid_.back();
    run_grid_.back() = CeilDiv(line_, schedule.run);
    runs_ = Product(pool_, run_grid_);
    chunks_ = CeilDiv(runs_, schedule.runs_per_chunk);
    total_type_ = chunks_->facts.max > kMaxFloat32Chunks ? DType::kFloat64 : type_;
  }

  void Emit() {
    const int64_t products = std::ssize(std::ranges::max(form_.sums, {}, std::ranges::size));
    const int64_t results = int64_t{schedule_.block_rows} * schedule_.block_columns;
    activations_ = builder_.AddLocal(type_, products * schedule_.block_rows * chunk_terms_);
    if (schedule_.stages_weights) {
      weights_ = builder_.AddLocal(
          type_, products * schedule_.tile_columns * chunk_terms_ * schedule_.vector / term_lanes_);
    }
    const int by_lane = term_lanes_ > 1 ? builder_.AddLocal(total_type_, results * term_lanes_) : 0;
    std::vector<int> totals;
    for (const Sum& sum : form_.sums) {
      totals.push_back(builder_.AddLocal(total_type_, results));
      EmitSum(sum, term_lanes_ > 1 ? by_lane : totals.back());
      if (term_lanes_ > 1) EmitSumsOfLanes(by_lane, totals.back());
    }
    EmitResults(totals);
  }

 private:
  using Sum = std::vector<Pair>;
  // Adds the terms at `bindings` to `sums`. The first of them is number `slot` of its chunk.
  using Step = absl::FunctionRef<States(std::span<AxisBinding> bindings, Expr slot, Expr mask,
                                        const States& sums)>;

  // The columns of one tile. They start at `first` in the block.
  struct Band {
    std::vector<AxisBinding> columns;
    Expr first;
  };

  // Weights to ask for, at a distance from those of a band's first column.
  struct Request {
    Expr load;
    Expr distance;
  };

  static std::vector<Expr> Side(const Sum& sum, Expr Pair::* side) {
    std::vector<Expr> values;
    for (const Pair& factors : sum) values.push_back(factors.*side);
    return values;
  }

  // Rows and columns past the last one repeat it, which spares their loads a mask.
  AxisBinding RowAt(Expr row) const {
    return block_.WithFlat(form_.rows, Min(first_row_ + row, all_rows_ - 1));
  }
  AxisBinding ColumnAt(Expr column) const {
    return block_.WithFlat(form_.columns, Min(first_column_ + column, all_columns_ - 1));
  }

  Expr ActivationAt(size_t product, Expr row, Expr slot) const {
    return ((row + (static_cast<int64_t>(product) * schedule_.block_rows)) * chunk_terms_) + slot +
           pool_.Lane(term_lanes_);
  }
  Expr WeightAt(size_t product, size_t column, Expr slot) const {
    const auto line = static_cast<int64_t>((product * schedule_.tile_columns) + column);
    return ((slot + (line * chunk_terms_)) * (schedule_.vector / term_lanes_)) + lane_;
  }
  Expr ResultAt(Expr row, Expr column) const { return (row * schedule_.block_columns) + column; }

  void EmitSum(const Sum& sum, int partial) {
    const int64_t row_vectors = int64_t{schedule_.block_columns} * term_lanes_ / schedule_.vector;
    builder_.For(tiles_ * (schedule_.tile_rows * row_vectors), [&](Expr vector) {
      builder_.Store(partial, (vector * schedule_.vector) + lane_, pool_.Float(total_type_, 0),
                     always_);
    });
    builder_.For(chunks_, [&](Expr chunk) {
      StageActivations(sum, chunk);
      ForEachBand([&](Band band) {
        for (AxisBinding& column : band.columns) {
          HoistInvariants(builder_, column, Side(sum, &Pair::weight), kernel_.ReducedAxes());
        }
        if (schedule_.stages_weights) StageWeights(sum, chunk, band);
        builder_.For(tiles_, [&](Expr tile) { EmitTile(sum, chunk, band, tile, partial); });
      });
    });
  }

  void ForEachBand(absl::FunctionRef<void(Band)> visit) {
    const int width = schedule_.tile_columns;
    if (!schedule_.along_columns) {
      builder_.For(CeilDiv(columns_, width), [&](Expr number) {
        Band band = {.first = number * width};
        for (int c = 0; c < width; ++c) band.columns.push_back(ColumnAt(band.first + c));
        visit(std::move(band));
      });
      return;
    }
    VectorLoop(
        builder_, columns_, all_columns_, schedule_.vector, width, {},
        [&](const Indices& positions, Expr mask, const States&) {
          Band band = {.first = positions[0] - lane_};
          for (const Expr position : positions) {
            band.columns.push_back(block_.With(form_.columns, {first_column_ + position}, mask));
          }
          visit(std::move(band));
          return States();
        });
  }

  // Goes through the terms of a chunk, and loads what `values` need at each of `bindings`.
  States WalkChunk(Expr chunk, std::span<const AxisBinding> bindings,
                   const std::vector<Expr>& values, const States& initial, Step step) {
    Indices outer = kernel_.ReducedAxes();
    const Expr inner = outer.back();
    outer.pop_back();
    const Expr first = chunk * schedule_.runs_per_chunk;
    const auto along_run = [&](Expr number, const States& before) {
      const Indices place = Unflatten(first + number, run_grid_);
      std::vector<AxisBinding> lines;
      for (const AxisBinding& binding : bindings) {
        lines.push_back(binding.With(outer, place));
        HoistInvariants(builder_, lines.back(), values, {inner});
      }
      const Expr start = place.back() * schedule_.run;
      const auto at = [&](Expr position, Expr mask, const States& sums) {
        std::vector<AxisBinding> here;
        for (const AxisBinding& line : lines) {
          here.push_back(line.With({inner}, {start + position}, mask));
        }
        return step(here, (number * schedule_.run) + position - pool_.Lane(term_lanes_), mask,
                    sums);
      };
      const Expr count = Min(line_ - start, schedule_.run);
      if (term_lanes_ == 1) {
        return builder_.For(count, before, schedule_.vector,
                            [&](Expr term, const States& sums) { return at(term, always_, sums); });
      }
      return VectorLoop(builder_, count, line_, term_lanes_, 1, before,
                        [&](const Indices& positions, Expr mask, const States& sums) {
                          return at(positions[0], mask, sums);
                        });
    };
    const Expr runs = schedule_.runs_per_chunk == 1 ? pool_.Index(1)
                                                    : Min(runs_ - first, schedule_.runs_per_chunk);
    return builder_.For(runs, initial, schedule_.vector, along_run);
  }

  // Both factors are zero past the last term, since either might be infinite there.
  std::vector<Expr> ValuesAt(const std::vector<Expr>& values, AxisBinding& binding, Expr mask) {
    EmitLoads(builder_, WorkOf(values).loads, {&binding, 1});
    std::vector<Expr> bound;
    for (const Expr value : values) {
      bound.push_back(Select(mask, binding(value), pool_.Float(type_, 0)));
    }
    return bound;
  }

  void StageActivations(const Sum& sum, Expr chunk) {
    const std::vector<Expr> values = Side(sum, &Pair::activation);
    builder_.For(tiles_ * schedule_.tile_rows, [&](Expr row) {
      const AxisBinding binding = RowAt(row);
      WalkChunk(chunk, {&binding, 1}, values, {},
                [&](std::span<AxisBinding> at, Expr slot, Expr mask, const States&) {
                  const std::vector<Expr> bound = ValuesAt(values, at[0], mask);
                  for (size_t p = 0; p < bound.size(); ++p) {
                    builder_.Store(activations_, ActivationAt(p, row, slot), bound[p], always_);
                  }
                  return States();
                });
    });
  }

  void StageWeights(const Sum& sum, Expr chunk, const Band& band) {
    const std::vector<Expr> values = Side(sum, &Pair::weight);
    const std::vector<Request> requests =
        Requests(sum, chunk, band, pool_.Index(0), pool_.Index(1));
    WalkChunk(chunk, band.columns, values, {},
              [&](std::span<AxisBinding> at, Expr slot, Expr mask, const States&) {
                Prefetch(requests, at[0]);
                for (size_t c = 0; c < at.size(); ++c) {
                  const std::vector<Expr> bound = ValuesAt(values, at[c], mask);
                  for (size_t p = 0; p < bound.size(); ++p) {
                    builder_.Store(weights_, WeightAt(p, c, slot), bound[p], always_);
                  }
                }
                return States();
              });
  }

  void EmitTile(const Sum& sum, Expr chunk, const Band& band, Expr tile, int partial) {
    const bool is_staged = schedule_.stages_weights;
    const std::vector<Expr> values = is_staged ? std::vector<Expr>() : Side(sum, &Pair::weight);
    const std::vector<Request> requests =
        is_staged ? std::vector<Request>() : Requests(sum, chunk, band, tile, tiles_);
    const size_t width = band.columns.size();
    const Expr top = tile * schedule_.tile_rows;
    const auto step = [&](std::span<AxisBinding> at, Expr slot, Expr mask, States sums) {
      Prefetch(requests, at[0]);
      std::vector<Expr> activations(sum.size() * schedule_.tile_rows);
      std::vector<std::vector<Expr>> weights(width);
      const auto add = [&](int r, size_t c) {
        if (weights[c].empty() && !is_staged) weights[c] = ValuesAt(values, at[c], mask);
        Expr& total = sums[(r * width) + c];
        for (size_t p = 0; p < sum.size(); ++p) {
          if (weights[c].size() == p) {
            weights[c].push_back(builder_.Read(weights_, WeightAt(p, c, slot), always_));
          }
          Expr& x = activations[(r * sum.size()) + p];
          if (!x) x = builder_.Read(activations_, ActivationAt(p, top + r, slot), always_);
          total = Apply(Op::kFma, {x, weights[c][p], total}, Accuracy::kRelaxed);
          builder_.Evaluate(total);
        }
      };
      // The factors of the shorter side stay in registers, and the others pass through one.
      const int height = schedule_.tile_rows;
      for (size_t n = 0; n < sums.size(); ++n) {
        if (std::cmp_less(height, width)) {
          add(static_cast<int>(n % height), n / height);
        } else {
          add(static_cast<int>(n / width), n % width);
        }
      }
      return sums;
    };
    const States sums = WalkChunk(chunk, band.columns, values,
                                  States(schedule_.tile_rows * width, pool_.Float(type_, 0)), step);
    for (size_t n = 0; n < sums.size(); ++n) {
      const Expr offset =
          (ResultAt(top + static_cast<int64_t>(n / width), band.first) * term_lanes_) +
          static_cast<int64_t>(n % width * schedule_.vector) + lane_;
      builder_.Store(partial, offset, Cast(total_type_, sums[n]), always_, Combiner::kSum);
    }
  }

  // The offset of a load at the start of a chunk.
  Expr OffsetAt(Expr load, Expr column, Expr chunk) const {
    Indices place = Unflatten(chunk * schedule_.runs_per_chunk, run_grid_);
    place.back() = place.back() * schedule_.run;
    return ColumnAt(column).With(kernel_.ReducedAxes(), place)(load[1]);
  }

  // The weights of a later band. Each of this one's `tiles` asks for its share of them, so that
  // memory is busy while they compute.
  std::vector<Request> Requests(const Sum& sum, Expr chunk, const Band& band, Expr tile,
                                Expr tiles) const {
    const int width = static_cast<int>(band.columns.size());
    const bool has_one_row = schedule_.block_rows == 1;
    std::vector<Request> requests;
    if (schedule_.along_columns) {
      const int columns = width * schedule_.vector;
      for (const Expr load : form_.Streams(sum)) {
        for (int c = 0; c < columns && !has_one_row; c += kCacheLineBytes / ByteSize(load->dtype)) {
          requests.push_back({load, pool_.Index((kBandsAhead * columns) + c)});
        }
      }
      return requests;
    }
    // After the block's last band comes its first in the next chunk, or else the next block.
    const Expr zero = pool_.Index(0);
    const Expr after = band.first + width;
    const Expr wraps = And(LessEqual(columns_, after), Less(chunk + 1, chunks_));
    const Expr next_band = Select(wraps, zero, after);
    const Expr next_chunk = Select(Less(after, columns_), chunk, Select(wraps, chunk + 1, zero));
    for (const Expr load : form_.Streams(sum)) {
      const int bytes = ByteSize(load->dtype);
      if (has_one_row && bytes >= 4 && schedule_.run * bytes >= kPageBytes) continue;
      for (int64_t c = 0; c < width; c += std::max<int64_t>(tiles->facts.min, 1)) {
        const Expr next = next_band + FloorDiv((tile * width) + c, tiles);
        requests.push_back(
            {load, OffsetAt(load, next, next_chunk) - OffsetAt(load, band.first, chunk)});
      }
    }
    return requests;
  }

  void Prefetch(const std::vector<Request>& requests, AxisBinding& first_column) {
    if (!IsTrue(first_column.mask())) return;
    for (const auto& [load, distance] : requests) {
      if (const Expr here = ContiguousBase(first_column(load[1]))) {
        builder_.Prefetch(static_cast<int>(load->payload), here + distance);
      }
    }
  }

  void EmitSumsOfLanes(int by_lane, int totals) {
    builder_.For(rows_, [&](Expr row) {
      builder_.For(CeilDiv(columns_, schedule_.vector), [&](Expr number) {
        const Expr first = ResultAt(row, number * schedule_.vector);
        std::vector<Expr> vectors;
        for (int c = 0; c < schedule_.vector; ++c) {
          vectors.push_back(
              builder_.Read(by_lane, ((first + c) * schedule_.vector) + lane_, always_));
        }
        builder_.Store(totals, first + lane_, SumsOfLanes(std::move(vectors)), always_);
      });
    });
  }

  void EmitResults(const std::vector<int>& totals) {
    builder_.For(rows_, [&](Expr row) {
      const AxisBinding line = block_.WithFlat(form_.rows, first_row_ + row);
      VectorLoop(builder_, columns_, all_columns_, schedule_.vector, [&](Expr column, Expr mask) {
        AxisBinding binding = line.WithFlat(form_.columns, first_column_ + column, mask);
        States sums;
        for (const int local : totals) {
          sums.push_back(builder_.Read(local, ResultAt(row, column), always_));
        }
        BindResults(form_.sequence.loops[0], sums, binding);
        EmitRowOutputs(builder_, form_.sequence, binding, always_);
      });
    });
  }

  const Kernel& kernel_;
  const CpuForm& form_;
  const Cpu& schedule_;
  LoopBuilder& builder_;
  ExprPool& pool_;
  const Expr always_;
  const Expr lane_;
  const DType type_;
  const int term_lanes_;  // the terms of one sum in a vector
  const int64_t chunk_terms_;
  AxisBinding block_;
  const Expr all_rows_;
  const Expr all_columns_;
  const Expr first_row_;  // these five are of the block
  const Expr first_column_;
  const Expr rows_;
  const Expr columns_;
  const Expr tiles_;  // in a band
  Indices run_grid_;  // the reduced extents, the last one in runs
  Expr line_;         // the last one in terms
  Expr runs_;
  Expr chunks_;
  DType total_type_;
  int activations_ = 0;  // local buffers
  int weights_ = 0;
};

}  // namespace

Lowered Cpu::Lower(const Kernel& kernel, const Target& /*target*/) const {
  const CpuForm form = CpuFormOf(kernel).value();
  Indices grid = ExtentsOf(form.batch);
  grid.push_back(CeilDiv(Product(*kernel.pool, ExtentsOf(form.columns)), block_columns));
  grid.push_back(CeilDiv(Product(*kernel.pool, ExtentsOf(form.rows)), block_rows));
  return LowerAsTasks(kernel, grid, blocks_per_task,
                      [&](LoopBuilder& builder, const Indices& place) {
                        BlockEmitter(kernel, form, *this, builder, place).Emit();
                      });
}

}  // namespace kiln::product
