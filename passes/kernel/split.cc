#include "passes/kernel/split.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "ir/expr/build.h"
#include "ir/expr/traverse.h"
#include "passes/analysis/estimate.h"
#include "passes/analysis/strides.h"
#include "passes/kernel/arrange_axes.h"
#include "passes/kernel/flatten.h"
#include "passes/kernel/inner_loops.h"

namespace kiln {
namespace {

// Parts of a row start on multiples of this, which keeps their vectors aligned and whole.
constexpr int64_t kRowGranule = 256;
constexpr int64_t kColumnGranule = 8;

class Splitter {
 public:
  Splitter(const Kernel& kernel, const ReductionSplit& split)
      : kernel_(kernel),
        pool_(*kernel.pool),
        by_rows_(split.cut != ReductionSplit::Cut::kColumns),
        by_position_(split.cut == ReductionSplit::Cut::kPositions),
        sequence_(DistributeLoops(kernel, Rereading::kCostly)),
        buffers_(kernel.buffers),
        row_(Offset(pool_, kernel.KeptAxes(), RowMajorStrides(pool_, kernel.kept))) {
    if (by_position_) {
      parts_ = kernel.reduced.back();
    } else {
      ChooseCut(split.parts);
    }
  }

  SplitKernel Run() {
    for (size_t s = 0; s < sequence_.loops.size(); ++s) {
      if (sequence_.loops[s].reductions.empty()) {
        AddPointwise(sequence_.loops[s]);
      } else {
        AddReduction(s);
      }
    }
    // What is stored for each row goes with the last reduction, but all may have been overwritten.
    const bool reduces = !sequence_.loops.empty() && !sequence_.loops[0].reductions.empty();
    if (!reduces && !sequence_.row_outputs.empty()) AddRows();
    for (SplitKernel::Part& part : split_.parts) {
      part.kernel.buffers = buffers_;
      if (!part.kernel.length) ArrangeAxes(part.kernel);
    }
    return std::move(split_);
  }

 private:
  // Reduced axes before the one that is cut become axes of parts as they are.
  void ChooseCut(Expr wanted) {
    const std::span<const Expr> reduced = kernel_.reduced;
    while (cut_ + 1 < reduced.size() &&
           LikelyProduct(reduced.first(cut_ + 1)) < static_cast<double>(Likely(wanted))) {
      part_extents_.push_back(reduced[cut_++]);
    }
    const Expr pieces = Max(CeilDiv(wanted, Max(Product(pool_, part_extents_), 1)), 1);
    int64_t granule = 1;
    if (cut_ + 1 == reduced.size()) granule = by_rows_ ? kRowGranule : kColumnGranule;
    piece_length_ = Max(CeilDiv(CeilDiv(reduced[cut_], pieces), granule), 1) * granule;
    part_extents_.push_back(CeilDiv(reduced[cut_], piece_length_));
    parts_ = Product(pool_, part_extents_);
  }

  int AddScratch(DType type, Expr elements) {
    split_.scratch.push_back({type, elements});
    buffers_.push_back({.dtype = type, .alignment = kAlignment});
    return static_cast<int>(buffers_.size()) - 1;
  }

  Expr LoadOf(int buffer, Expr offset) const {
    return Load(buffers_[buffer].dtype, buffer, pool_.Bool(true), {&offset, 1});
  }

  // Partial results lie so that combining them reads as the whole reduction did.
  Expr PartialOffset(Expr row, Expr part) const {
    return by_rows_ ? (row * parts_) + part : (part * kernel_.Rows()) + row;
  }

  Kernel WithOutputs(std::vector<Output> outputs, ExprMap results) const {
    Kernel kernel = kernel_;
    kernel.outputs = std::move(outputs);
    RewriteOutputs(kernel, [&](Expr root) { return Substitute(root, results); });
    return kernel;
  }

  void AddPointwise(const InnerLoop& loop) {
    Kernel kernel = WithOutputs(loop.outputs, at_elements_);
    kernel.kept.insert(kernel.kept.end(), kernel.reduced.begin(), kernel.reduced.end());
    kernel.reduced.clear();
    split_.parts.push_back({std::move(kernel)});
  }

  void AddRows() {
    Kernel kernel = WithOutputs(sequence_.row_outputs, {});
    kernel.reduced.clear();
    for (Output& output : kernel.outputs) output.per_row = false;
    split_.parts.push_back({std::move(kernel)});
  }

  void AddReduction(size_t s) {
    const InnerLoop& loop = sequence_.loops[s];
    const auto rank = static_cast<int>(kernel_.kept.size());
    // Stands for the part until the kernel of parts has its axes.
    const Expr part = pool_.NewVariable(DType::kIndex, 1, Facts::Size());
    std::vector<Output> partial_outputs = loop.outputs;
    ExprMap combined = at_rows_;
    for (const Reduction& reduction : loop.reductions) {
      State partials;
      for (size_t p = 0; p < reduction.element.size(); ++p) {
        const int buffer = AddScratch(reduction.element[p]->dtype, kernel_.Rows() * parts_);
        partial_outputs.push_back(
            {buffer, PartialOffset(row_, part),
             Reduce(reduction.reducer, reduction.element, static_cast<int>(p), reduction.accuracy),
             true});
        partials.push_back(LoadOf(buffer, PartialOffset(row_, Axis(rank, parts_))));
      }
      for (size_t p = 0; p < partials.size(); ++p) {
        combined[reduction.result[p]] =
            Reduce(reduction.reducer, partials, static_cast<int>(p), reduction.accuracy);
      }
    }
    Kernel partial = WithOutputs(partial_outputs, at_elements_);
    if (by_position_) {
      // The columns that the rows become may be too few in their turn.
      split_.parts.push_back(
          {OverPositions(std::move(partial), part), SplitKernel::Scheduling::kMaySplit});
    } else {
      split_.parts.push_back({OverParts(std::move(partial), part)});
    }

    ReloadOutputs(s);

    const bool is_last =
        s + 1 == sequence_.loops.size() || sequence_.loops[s + 1].reductions.empty();
    std::vector<Output> outputs = is_last ? sequence_.row_outputs : std::vector<Output>();
    for (Expr value : NeededAfter(s, is_last)) outputs.push_back(Keep(value));
    Kernel combining = WithOutputs(outputs, combined);
    combining.reduced = {parts_};
    split_.parts.push_back({std::move(combining)});
  }

  // Lets later loops read what loop `s` has stored, where that is less than they would compute it
  // from.
  void ReloadOutputs(size_t s) {
    std::vector<Expr> later;
    for (size_t l = s + 1; l < sequence_.loops.size(); ++l) {
      for (Expr root : sequence_.loops[l].Roots()) later.push_back(root);
    }
    const uint32_t all_axes = AxisBitsOf(kernel_.Axes());
    const auto bytes_read = [&](ExprMap done) {
      std::vector<Expr> roots;
      for (Expr root : later) roots.push_back(Substitute(root, done));
      int bytes = 0;
      for (Expr load : WorkOf(roots).loads) {
        if (load->axes == all_axes) bytes += ByteSize(load->dtype);
      }
      return bytes;
    };
    for (const Output& output : sequence_.loops[s].outputs) {
      if (output.guard || buffers_[output.buffer].space != Space::kParameter) continue;
      ExprMap reloading = at_elements_;
      reloading[output.value] = LoadOf(output.buffer, output.offset);
      if (bytes_read(reloading) < bytes_read(at_elements_)) at_elements_ = std::move(reloading);
    }
  }

  // Stores a result for later kernels. With a copy for each position, they can read it as vectors.
  Output Keep(Expr result) {
    const Expr copies = by_position_ ? parts_ : pool_.Index(1);
    const int buffer = AddScratch(result->dtype, kernel_.Rows() * copies);
    const Expr first = row_ * copies;
    at_rows_[result] = LoadOf(buffer, first);
    at_elements_[result] =
        LoadOf(buffer, by_position_ ? first + kernel_.ReducedAxes().back() : first);
    return {buffer, first + Axis(static_cast<int>(kernel_.kept.size()), copies), result,
            !by_position_};
  }

  // What later kernels need of the results of loop `s`, finished as far as a row's own values
  // allow: the reciprocal of a deviation, say, and not the sum of squares.
  std::vector<Expr> NeededAfter(size_t s, bool row_outputs_done) const {
    std::vector<Expr> roots;
    for (size_t later = s + 1; later < sequence_.loops.size(); ++later) {
      for (Expr root : sequence_.loops[later].Roots()) roots.push_back(root);
    }
    if (!row_outputs_done) {
      for (Expr root : RootsOf(sequence_.row_outputs)) roots.push_back(root);
    }
    absl::flat_hash_map<Expr, size_t> loops_awaited;
    for (size_t l = 0; l < sequence_.loops.size(); ++l) {
      for (const Reduction& reduction : sequence_.loops[l].reductions) {
        for (Expr result : reduction.result) loops_awaited[result] = l + 1;
      }
    }
    for (Expr node : PostOrder(roots)) {
      size_t count = loops_awaited[node];
      for (Expr operand : node->operands) count = std::max(count, loops_awaited[operand]);
      loops_awaited[node] = count;
    }
    std::vector<Expr> needed;
    PostOrder(roots, [&](Expr node) {
      const bool is_finished = loops_awaited[node] == s + 1 && !node->reads_memory &&
                               node->axes == 0 && node->dtype != DType::kIndex;
      if (is_finished && std::ranges::count(needed, node) == 0) needed.push_back(node);
      return is_finished;
    });
    return needed;
  }

  // The axes of parts go next to the reduced ones for rows, and outermost for columns, so that the
  // axis along which the lanes run stays where it was.
  Kernel OverParts(Kernel kernel, Expr part) const {
    const auto rank = static_cast<int>(kernel_.kept.size());
    const auto part_rank = static_cast<int>(part_extents_.size());
    Indices kept = kernel_.kept;
    kept.insert(by_rows_ ? kept.end() : kept.begin(), part_extents_.begin(), part_extents_.end());
    Indices reduced(kernel_.reduced.begin() + static_cast<ptrdiff_t>(cut_), kernel_.reduced.end());
    const Expr whole_length = std::exchange(reduced[0], piece_length_);

    const Indices part_axes = AxesOf(part_extents_, by_rows_ ? rank : 0);
    const Expr start = part_axes.back() * piece_length_;
    Indices indices = AxesOf(kernel_.kept, by_rows_ ? 0 : part_rank);
    indices.insert(indices.end(), part_axes.begin(), part_axes.end() - 1);
    for (Expr axis : AxesOf(reduced, rank + part_rank)) indices.push_back(axis);
    indices[rank + cut_] = indices[rank + cut_] + start;
    ReplaceAxes(kernel, kept, reduced, indices);

    ExprMap done = {{part, Offset(pool_, part_axes, RowMajorStrides(pool_, part_extents_))}};
    RewriteOutputs(kernel, [&](Expr root) { return Substitute(root, done); });
    kernel.length = Min(piece_length_, whole_length - start);
    return kernel;
  }

  // The last reduced axis becomes the last kept one.
  Kernel OverPositions(Kernel kernel, Expr part) const {
    const auto rank = static_cast<int>(kernel_.kept.size());
    Indices kept = kernel_.kept;
    kept.push_back(parts_);
    const Indices reduced(kernel_.reduced.begin(), kernel_.reduced.end() - 1);
    Indices indices = kernel_.KeptAxes();
    for (Expr axis : AxesOf(reduced, rank + 1)) indices.push_back(axis);
    indices.push_back(Axis(rank, parts_));
    ReplaceAxes(kernel, kept, reduced, indices);
    ExprMap done = {{part, indices.back()}};
    RewriteOutputs(kernel, [&](Expr root) { return Substitute(root, done); });
    return kernel;
  }

  const Kernel& kernel_;
  ExprPool& pool_;
  bool by_rows_;
  bool by_position_;
  LoopSequence sequence_;
  std::vector<Buffer> buffers_;
  Expr row_;
  size_t cut_ = 0;
  Indices part_extents_;
  Expr piece_length_;
  Expr parts_;
  // The results of earlier loops, as loads for the combining kernels and for the others.
  ExprMap at_rows_;
  ExprMap at_elements_;
  SplitKernel split_;
};

}  // namespace

SplitKernel ReductionSplit::Split(const Kernel& kernel) const {
  return Splitter(kernel, *this).Run();
}

}  // namespace kiln
