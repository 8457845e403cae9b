#include "ops/reduction.h"

#include <algorithm>
#include <string>

#include "absl/strings/str_join.h"
#include "ir/expr/build.h"
#include "ir/expr/status.h"
#include "ir/text/print.h"
#include "ops/elementwise.h"

namespace kiln {
namespace {

Expr SumOf(Expr element) { return Reduce(Reducer::kSum, {&element, 1}); }

}  // namespace

absl::StatusOr<SplitAxes> SplitForReduction(ExprPool& pool, const char* operation,
                                            const Indices& from, std::span<const int64_t> axes,
                                            bool keepdims) {
  KILN_ASSIGN_OR_RETURN(const std::vector<int> reduced, CheckAxes(operation, axes, from.size()));
  const auto rank = static_cast<int>(from.size() - (keepdims ? 0 : reduced.size()));
  SplitAxes domain;
  for (int k = 0; k < std::ssize(from); ++k) {
    if (std::ranges::count(reduced, k) == 0) {
      domain.position.push_back(Axis(static_cast<int>(domain.shape.size()), from[k]));
      domain.shape.push_back(from[k]);
    } else {
      domain.position.push_back(Axis(rank + static_cast<int>(domain.reduced.size()), from[k]));
      domain.reduced.push_back(from[k]);
      if (keepdims) domain.shape.push_back(pool.Index(1));
    }
  }
  if (domain.reduced.empty()) domain.reduced.push_back(pool.Index(1));
  return domain;
}

absl::StatusOr<ReductionDomain> DomainOf(FunctionBuilder& builder, const char* operation,
                                         TensorId x, std::span<const int64_t> axes, bool keepdims) {
  KILN_RETURN_IF_ERROR(CheckArithmetic(operation, builder.TypeOf(x)));
  KILN_ASSIGN_OR_RETURN(
      const SplitAxes split,
      SplitForReduction(builder.pool(), operation, builder.ShapeOf(x), axes, keepdims));
  return ReductionDomain{split, Product(builder.pool(), split.reduced),
                         Cast(WorkingType(builder.TypeOf(x)), builder.Read(x, split.position))};
}

absl::Status CheckFloat(const FunctionBuilder& builder, const char* operation, TensorId x) {
  if (IsFloat(builder.TypeOf(x))) return CheckArithmetic(operation, builder.TypeOf(x));
  return TypeError(operation, " is not defined for ", TypeName(builder.TypeOf(x)),
                   "; convert to a float with astype");
}

absl::StatusOr<TensorId> ReduceAxes(FunctionBuilder& builder, Reducer reducer, TensorId x,
                                    std::span<const int64_t> axes, bool keepdims) {
  const std::string name(Name(reducer));
  const DType type = builder.TypeOf(x);
  KILN_ASSIGN_OR_RETURN(const ReductionDomain domain,
                        DomainOf(builder, name.c_str(), x, axes, keepdims));
  const bool finds = reducer == Reducer::kArgMin || reducer == Reducer::kArgMax;
  const bool extreme = reducer == Reducer::kMin || reducer == Reducer::kMax;
  if (finds || (extreme && type != DType::kBool)) {
    KILN_RETURN_IF_ERROR(builder.assumptions().Require(Less(0, domain.count), [&] {
      return absl::StrCat(name, ": axes (", absl::StrJoin(axes, ", "), ") of shape ",
                          ShapeToString(builder.ShapeOf(x)), " must not be empty");
    }));
  }
  State element = {domain.element};
  if (finds) {
    const Indices position = AxesOf(domain.reduced, static_cast<int>(domain.shape.size()));
    element.push_back(
        Offset(builder.pool(), position, RowMajorStrides(builder.pool(), domain.reduced)));
  }
  if (!AcceptsState(reducer, element)) {
    return TypeError(name, " is not a reduction of ", TypeName(type));
  }
  const Expr value = Reduce(reducer, element, finds ? 1 : 0);
  return builder.AddStage(domain.shape, Cast(finds ? DType::kInt64 : type, value), domain.reduced);
}

absl::StatusOr<TensorId> Mean(FunctionBuilder& builder, TensorId x, std::span<const int64_t> axes,
                              bool keepdims) {
  KILN_RETURN_IF_ERROR(CheckFloat(builder, "mean", x));
  KILN_ASSIGN_OR_RETURN(const ReductionDomain domain, DomainOf(builder, "mean", x, axes, keepdims));
  const Expr mean = SumOf(domain.element) / Cast(domain.element->dtype, domain.count);
  return builder.AddStage(domain.shape, Cast(builder.TypeOf(x), mean), domain.reduced);
}

absl::StatusOr<TensorId> Variance(FunctionBuilder& builder, TensorId x,
                                  std::span<const int64_t> axes, bool keepdims, Expr correction,
                                  bool root) {
  const char* name = root ? "std" : "var";
  KILN_RETURN_IF_ERROR(CheckFloat(builder, name, x));
  KILN_ASSIGN_OR_RETURN(const ReductionDomain domain, DomainOf(builder, name, x, axes, keepdims));
  const Expr element = domain.element;
  const Expr squares = Reduce(Reducer::kMoments,
                              State{IntegerLike(element, 1), element, IntegerLike(element, 0)}, 2);
  const DType exact = IsFloat(correction->dtype) ? DType::kFloat64 : DType::kIndex;
  const Expr freedom = Max(Cast(exact, domain.count) - Cast(exact, correction), 0);
  Expr value = squares / Cast(element->dtype, freedom);
  if (root) value = Apply(Op::kSqrt, {value});
  return builder.AddStage(domain.shape, Cast(builder.TypeOf(x), value), domain.reduced);
}

}  // namespace kiln
