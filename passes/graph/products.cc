#include "passes/graph/products.h"

#include <algorithm>
#include <array>
#include <tuple>
#include <utility>

#include "ir/expr/build.h"
#include "ir/expr/reducer.h"
#include "ir/expr/traverse.h"
#include "passes/analysis/estimate.h"
#include "passes/analysis/few_rows.h"
#include "passes/analysis/strides.h"
#include "passes/graph/padding.h"
#include "passes/graph/product_form.h"

namespace kiln {
namespace {

// Up to any of these sizes, a library's call and the fusion that it prevents cost more than its
// arithmetic saves. A BLAS also pays for packing a skinny product's large factor.
struct SmallProduct {
  double side;   // rows or columns
  double terms;  // of each sum
  double work;   // multiplications for each matrix
};
constexpr SmallProduct kSmallOnCpu = {.side = 4, .terms = 8, .work = 512};
constexpr SmallProduct kSmallOnGpu = {.side = 1, .terms = 4, .work = 4096};

// Without tensor cores, arithmetic limits a kernel with more rows.
constexpr double kFewRowsOfPlainArithmetic = 4;
// Weights are packed this many to an integer at most.
constexpr double kMostUnpacking = 16;

// Positions among a node's axes, outermost in memory first.
using Positions = std::vector<int>;

Positions PositionsIn(uint32_t mask) {
  Positions positions;
  for (; mask != 0; mask &= mask - 1) positions.push_back(std::countr_zero(mask));
  return positions;
}

uint32_t MaskOf(std::span<const Expr> axes) {
  uint32_t mask = 0;
  for (const Expr axis : axes) mask |= axis->axes;
  return mask;
}

// For each stage, whether it unpacks: it is computed from narrower or fewer elements, as quantised
// weights are.
using Stages = absl::flat_hash_map<TensorId, bool>;

bool Unpacks(const Graph& graph, const ComputeNode& stage, const Stages& earlier) {
  const auto is_packed = [&](Expr load) {
    const auto known = earlier.find(SourceOf(load));
    if (known != earlier.end() && known->second) return true;
    const Tensor& source = graph.tensor(SourceOf(load));
    const bool is_large = kMostUnpacking * LikelyProduct(source.shape) >= LikelyProduct(stage.kept);
    return is_large && source.dtype != DType::kBool &&
           (ByteSize(source.dtype) < ByteSize(stage.value->dtype) || IsInteger(source.dtype));
  };
  return !stage.value->has_reduce &&
         std::ranges::any_of(WorkOf({&stage.value, 1}).loads, is_packed);
}

// A factor or the result, seen as matrices.
struct Matrices {
  Expr value;
  Positions batch, outer, inner;
  std::optional<StridedAccess> access;  // if a library can use it where it lies
};

// Rewrites one node. Strides and sizes are likely ones: the runtime looks at the real ones.
class Isolator {
 public:
  // The nodes that lay out operands, by shape, strides and value.
  using Copies = absl::flat_hash_map<std::tuple<Indices, Indices, Expr>, TensorId>;

  Isolator(Graph& graph, const Target& target, const Stages& stages, Copies& copies,
           std::vector<GraphNode>& nodes, const ComputeNode& compute, Expr sum)
      : graph_(graph),
        on_gpu_(target.is_gpu()),
        has_tensor_cores_(target.generation >= 80),
        stages_(stages),
        copies_(copies),
        nodes_(nodes),
        compute_(compute),
        sum_(sum),
        extents_(compute.kept) {
    extents_.insert(extents_.end(), compute.reduced.begin(), compute.reduced.end());
    axes_ = AxesOf(extents_);
    const uint32_t kept = MaskOf(std::span(axes_).first(compute.kept.size()));
    const uint32_t left = sum[0][0]->axes & kept;
    const uint32_t right = sum[0][1]->axes & kept;
    batch_ = PositionsIn(left & right);
    free_ = {PositionsIn(left & ~right), PositionsIn(right & ~left)};
    summed_ = PositionsIn(MaskOf(axes_) & ~kept);
    is_repeated_ = (left | right) != kept;
  }

  void Run() {
    if (IsSmall() || (on_gpu_ ? HasFewRows() : HasFewRowsOnCpu(0) || HasFewRowsOnCpu(1))) {
      // An expanded factor would have each sum computed many times over.
      if (is_repeated_) {
        Finish(sum_, Store({sum_, batch_, free_[0], free_[1]}, compute_.reduced, false));
      } else {
        nodes_.emplace_back(compute_);
      }
      return;
    }
    std::array factors = Factors();
    const bool pads = Pads(factors);
    const Expr direct =
        pads && SumsInTwoParts(factors) ? sum_ : DirectPart(factors[0].value->dtype);
    Matrices result = Result(direct);
    std::array<Expr, 2> loads;
    for (size_t i = 0; i < factors.size(); ++i) {
      const bool stays = factors[i].access && (!pads || IsAligned(factors[i]));
      loads[i] = Cast(sum_->dtype, stays ? factors[i].value : Store(factors[i], {}, pads));
    }
    ExprMap done = {{sum_[0], Apply(Op::kMul, loads, sum_[0]->accuracy)}};
    result.value = Substitute(direct, done);
    if (result.access && (!pads || IsAligned(result))) {
      std::get<ComputeNode>(nodes_.emplace_back(compute_)).value = result.value;
      graph_.products.insert(compute_.target);
    } else {
      const Expr load = Store(result, compute_.reduced, pads);
      graph_.products.insert(SourceOf(load));
      Finish(direct, load);
    }
  }

 private:
  double Most(const Positions& positions) const {
    double count = 1;
    for (const int p : positions) count *= static_cast<double>(extents_[p]->facts.max);
    return count;
  }

  bool IsSmall() const {
    const auto& [side, terms, work] = on_gpu_ ? kSmallOnGpu : kSmallOnCpu;
    return std::min(Most(free_[0]), Most(free_[1])) <= side || Most(summed_) <= terms ||
           Most(free_[0]) * Most(free_[1]) * Most(summed_) <= work;
  }

  double Count(const Positions& positions) const {
    double count = 1;
    for (const int p : positions) count *= static_cast<double>(Likely(extents_[p]));
    return count;
  }

  // The likely count if the function requires that it be few, and otherwise the greatest.
  double Rows(const Positions& positions) const {
    Expr count = graph_.pool().Index(1);
    for (const int p : positions) count = count * extents_[p];
    return graph_.required.contains(LessEqual(count, kFewRows)) ? Count(positions)
                                                                : Most(positions);
  }

  // Whether a generated kernel reads the larger factor once, and as fast as memory gives it.
  bool HasFewRows() const {
    const size_t side = Rows(free_[0]) <= Rows(free_[1]) ? 1 : 0;
    const double rows = Rows(free_[1 - side]);
    const Expr weight = Uncast(sum_[0][side]);
    const std::optional<StridedAccess> access =
        AccessOf(graph_, weight, axes_, /*as_declared=*/true);
    if (rows > kFewRows || !access ||
        !SuitsProductOfFewRows(Count(batch_), Count(free_[side]), Count(summed_)))
      return false;
    const auto stage = stages_.find(access->tensor);
    const bool unpacks = stage != stages_.end() && stage->second;
    if (!SuitsTemplate({weight, batch_, free_[side], summed_, access}))
      return unpacks && rows <= kFewRowsOfPlainArithmetic;
    return unpacks || rows <= kFewRowsOfPlainArithmetic ||
           (has_tensor_cores_ && IsHalf(weight->dtype));
  }

  // Whether weights with the outputs as `outer` lie in a way that the GPU's template takes.
  bool SuitsTemplate(Matrices weights) const {
    const auto last = [&] { return InMemoryOrder(weights.inner, *weights.access).back(); };
    if (Likely(weights.access->strides[last()]) != 1) {
      if (!SuitsProductAlongColumns(Count(batch_) * Count(weights.outer), Count(summed_)))
        return false;
      std::swap(weights.outer, weights.inner);
    } else if (summed_.size() == 1 && IntegerOf(extents_[last()])) {
      return true;
    }
    return Likely(weights.access->strides[last()]) == 1 && Likely(extents_[last()]) % 8 == 0 &&
           IsAligned(weights);
  }

  // The same on a CPU, with factor `side` as the weights. Where the rows are only likely to be few,
  // each call chooses, unless the library would need a wide copy of the weights.
  bool HasFewRowsOnCpu(size_t side) const {
    if (!SuitsFewRowsOnCpu(Count(free_[side]), Count(summed_))) return false;
    const Expr weight = sum_[0][side];
    const auto stage = weight->op == Op::kLoad ? stages_.find(SourceOf(weight)) : stages_.end();
    const bool is_narrow = weight->op == Op::kCast || (stage != stages_.end() && stage->second);
    return (is_narrow ? Count(free_[1 - side]) : Rows(free_[1 - side])) <= kFewRows;
  }

  // It must be strided whatever the tensor's real layout is. The strides are the expected ones.
  std::optional<StridedAccess> Strided(Expr load) const {
    const bool is_known = graph_.function->exact_layouts ||
                          (load->op == Op::kLoad && (stages_.contains(SourceOf(load)) ||
                                                     graph_.tensor(SourceOf(load)).exact));
    if (!is_known && !AccessOf(graph_, load, axes_, /*as_declared=*/false)) return std::nullopt;
    return AccessOf(graph_, load, axes_, /*as_declared=*/true);
  }

  static Positions InMemoryOrder(Positions positions, const StridedAccess& access) {
    std::ranges::sort(positions, {},
                      [&](int p) { return std::pair(-Likely(access.strides[p]), p); });
    return positions;
  }

  // Whether these axes step through memory as one would.
  bool AreOneRun(const Positions& positions, const StridedAccess& access) const {
    return std::ranges::adjacent_find(positions, [&](int outer, int inner) {
             return Likely(access.strides[outer]) !=
                    Likely(access.strides[inner] * extents_[inner]);
           }) == positions.end();
  }

  // Whether `inner` are contiguous rows, which `outer` steps over.
  bool AreRows(int outer, const Positions& inner, const StridedAccess& access) const {
    return Likely(access.strides[inner.back()]) == 1 &&
           static_cast<double>(Likely(access.strides[outer])) >= Count(inner);
  }

  std::array<Matrices, 2> Factors() {
    std::array values = {sum_[0][0], sum_[0][1]};
    const DType narrow = Uncast(values[0])->dtype;
    // A CPU's BLAS has no 16-bit types.
    if (on_gpu_ && IsFloat(narrow) && ByteSize(narrow) == 2 && sum_->dtype == DType::kFloat32 &&
        Uncast(values[1])->dtype == narrow) {
      values = {Uncast(values[0]), Uncast(values[1])};
    }
    const std::array accesses = {Strided(values[0]), Strided(values[1])};
    for (const std::optional<StridedAccess>& access : accesses) {
      if (!access || !AreOneRun(InMemoryOrder(summed_, *access), *access)) continue;
      summed_ = InMemoryOrder(summed_, *access);
    }
    return {Factor(values[0], free_[0], accesses[0]), Factor(values[1], free_[1], accesses[1])};
  }

  Matrices Factor(Expr value, const Positions& free,
                  const std::optional<StridedAccess>& access) const {
    Matrices factor = {value, batch_, free, summed_};
    if (!access) return factor;
    const int last = InMemoryOrder(free, *access).back();
    const bool by_rows = AreRows(last, summed_, *access);
    const bool by_columns = !by_rows && AreRows(summed_.back(), {last}, *access);
    if (by_columns) std::swap(factor.outer, factor.inner);
    if ((by_rows || by_columns) && AreOneRun(summed_, *access)) factor.access = access;
    return factor;
  }

  // The part of the node's value that the library computes: the sum, and on a GPU its bias and its
  // rounding to the factors' type.
  Expr DirectPart(DType type) {
    const Expr value = compute_.value;
    if (value->dtype != type && value->dtype != sum_->dtype) return sum_;
    if (Uncast(value) == sum_) return value;
    const Expr bias = BiasIn(value, sum_);
    if (!on_gpu_ || !bias || bias->dtype != type || value->dtype != type) return sum_;
    const std::optional<StridedAccess> access = Strided(bias);
    for (size_t side = 0; side < free_.size(); ++side) {
      if (!access || PositionsIn(bias->axes) != free_[side] || free_[side].size() != 1 ||
          Likely(access->strides[free_[side][0]]) != 1) {
        continue;
      }
      bias_side_ = side;
      return value;
    }
    return sum_;
  }

  Matrices Result(Expr direct) const {
    const Expr load =
        Load(direct->dtype, compute_.target, graph_.pool().Bool(true), compute_.indices);
    const std::optional<StridedAccess> access = AccessOf(graph_, load, axes_, /*as_declared=*/true);
    const auto is_contiguous = [&](size_t side) {
      return access && Likely(access->strides[InMemoryOrder(free_[side], *access).back()]) == 1;
    };
    // A bias runs along the contiguous axis.
    const size_t side = bias_side_.value_or(is_contiguous(0) && !is_contiguous(1) ? 0 : 1);
    const bool fits = direct == compute_.value && !is_repeated_ && is_contiguous(side);
    return {direct, batch_, free_[1 - side], free_[side], fits ? access : std::nullopt};
  }

  bool IsAligned(const Matrices& x) const {
    const auto is_aligned = [&](Expr step) {
      return IsAlignedStep(Likely(step), ByteSize(x.value->dtype));
    };
    if (!x.access) return is_aligned(RowOf(x));
    return is_aligned(x.access->offset) &&
           std::ranges::all_of(x.outer, [&](int p) { return is_aligned(x.access->strides[p]); }) &&
           std::ranges::all_of(x.batch, [&](int p) { return is_aligned(x.access->strides[p]); });
  }

  bool Pads(const std::array<Matrices, 2>& factors) const {
    const bool gains = ByteSize(factors[0].value->dtype) == 2 ||
                       (sum_->dtype == DType::kFloat32 && sum_[0]->accuracy == Accuracy::kCoarse);
    const ProductSizes sizes = {Count(batch_), Count(free_[0]), Count(free_[1]), Count(summed_)};
    return on_gpu_ && gains && ChoosePadding(sizes, /*replayed=*/false) == Padding::kAll;
  }

  // The runtime cuts off terms that fill no vector only if it may store a partial sum.
  bool SumsInTwoParts(const std::array<Matrices, 2>& factors) const {
    return sum_->accuracy != Accuracy::kCoarse &&
           std::ranges::any_of(factors, [&](const Matrices& x) {
             return x.inner == summed_ &&
                    !IsAlignedStep(Likely(RowOf(x)), ByteSize(x.value->dtype));
           });
  }

  Expr RowOf(const Matrices& x) const {
    Expr row = graph_.pool().Index(1);
    for (const int p : x.inner) row = row * extents_[p];
    return row;
  }

  // Adds a node that stores `x` densely, or in aligned rows. Returns the load of it.
  Expr Store(const Matrices& x, const Indices& reduced, bool pads) {
    ExprPool& pool = graph_.pool();
    Tensor tensor = {.dtype = x.value->dtype};
    Indices indices;
    ExprMap renamed;
    for (const Positions* part : {&x.batch, &x.outer, &x.inner}) {
      for (const int p : *part) {
        renamed[axes_[p]] = Axis(static_cast<int>(indices.size()), extents_[p]);
        indices.push_back(axes_[p]);
        tensor.shape.push_back(extents_[p]);
      }
    }
    for (size_t r = 0; r < reduced.size(); ++r) {
      renamed[axes_[compute_.kept.size() + r]] =
          Axis(static_cast<int>(indices.size() + r), reduced[r]);
    }
    if (pads) tensor.strides = PaddedStrides(x, tensor.shape);
    const Expr value = Substitute(x.value, renamed);

    // A gradient is a factor of two products, once transposed.
    const bool is_shared =
        reduced.empty() && std::ranges::none_of(WorkOf({&value, 1}).loads, [&](Expr load) {
          return graph_.AliasSetOf(SourceOf(load)).has_value();
        });
    const std::tuple key(tensor.shape, tensor.strides, value);
    const auto found = is_shared ? copies_.find(key) : copies_.end();
    if (found != copies_.end()) return Load(tensor.dtype, found->second, pool.Bool(true), indices);
    const TensorId id = graph_.AddTensor(tensor);
    if (is_shared) copies_[key] = id;
    nodes_.emplace_back(ComputeNode{tensor.shape, reduced, id, AxesOf(tensor.shape), value});
    return Load(tensor.dtype, id, pool.Bool(true), indices);
  }

  Indices PaddedStrides(const Matrices& x, const Indices& shape) const {
    const Expr row = RowOf(x);
    const int unit = PaddingUnit(Likely(row), ByteSize(x.value->dtype));
    Indices outer(shape.begin(), shape.end() - std::ssize(x.inner));
    outer.push_back(CeilDiv(row, unit) * unit);
    Indices strides = RowMajorStrides(graph_.pool(), outer);
    strides.pop_back();
    for (const Expr stride :
         RowMajorStrides(graph_.pool(), std::span(shape).last(x.inner.size()))) {
      strides.push_back(stride);
    }
    return strides;
  }

  // Adds what is left of the node once `part` of its value is stored. Its users may inline it.
  void Finish(Expr part, Expr load) {
    ExprMap done = {{part, load}};
    nodes_.emplace_back(ComputeNode{
        compute_.kept, {}, compute_.target, compute_.indices, Substitute(compute_.value, done)});
  }

  Graph& graph_;
  const bool on_gpu_;
  const bool has_tensor_cores_;
  const Stages& stages_;
  Copies& copies_;
  std::vector<GraphNode>& nodes_;
  const ComputeNode& compute_;
  const Expr sum_;
  Indices extents_;
  Indices axes_;
  Positions batch_;
  std::array<Positions, 2> free_;  // the kept axes that only this factor has
  Positions summed_;
  bool is_repeated_;  // along a kept axis that neither factor has
  std::optional<size_t> bias_side_;
};

}  // namespace

void IsolateProducts(Graph& graph, const Target& target) {
  if (target.kind == DeviceKind::kHip) return;
  Stages stages;
  Isolator::Copies copies;
  std::vector<GraphNode> nodes;
  for (GraphNode& node : graph.nodes) {
    const auto* compute = std::get_if<ComputeNode>(&node);
    if (compute != nullptr && !compute->overwrites)
      stages.emplace(compute->target, Unpacks(graph, *compute, stages));
    const Expr sum = compute != nullptr ? SumOfProductsIn(compute->value) : Expr();
    if (sum && compute->target != graph.sink &&
        compute->kept.size() + compute->reduced.size() <= kMaxRank) {
      Isolator(graph, target, stages, copies, nodes, *compute, sum).Run();
    } else {
      nodes.push_back(std::move(node));
    }
  }
  graph.nodes = std::move(nodes);
}

bool IsProduct(const Graph& graph, const Group& group) {
  return group.members.size() == 1 && !group.members[0].overwrites &&
         graph.products.contains(group.members[0].target);
}

}  // namespace kiln
