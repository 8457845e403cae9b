// The operations of ops/ as methods of the builder, with NumPy's promotion.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <optional>

#include "ir/expr/status.h"
#include "ops/arrange.h"
#include "ops/broadcast.h"
#include "ops/elementwise.h"
#include "ops/memory_order.h"
#include "ops/named.h"
#include "ops/normalize.h"
#include "ops/products.h"
#include "ops/promotion.h"
#include "ops/random.h"
#include "ops/reduction.h"
#include "ops/scan.h"
#include "ops/sort.h"
#include "pybind/builder/attention.h"
#include "pybind/builder/builder.h"
#include "pybind/builder/windows.h"
#include "pybind/support/hooks.h"

namespace kiln {
namespace {

using Axes = std::vector<int64_t>;
using Self = const PyBuilder&;
using Of = const PyView&;

template <typename T>
T ValueOrOverflow(absl::StatusOr<T> result) {
  if (!IsOverflow(result.status())) return ValueOrRaise(std::move(result));
  const nb::object type = python::PythonHooks().errors.attr("KilnOverflowError");
  PyErr_SetString(type.ptr(), std::string(result.status().message()).c_str());
  throw nb::python_error();
}

Operand Converted(Self self, const std::string& operation, nb::handle operand, DType type) {
  return ValueOrOverflow(Convert(*self, operation.c_str(), self.OperandOf(operand), type));
}

void BindElementwise(nb::class_<PyBuilder>& builder) {
  builder
      .def("common_type",
           [](Self self, nb::handle operands) {
             return Name(ValueOrRaise(CommonType(*self, self.OperandsOf(operands))));
           })
      .def("elementwise",
           [](Self self, std::string_view name, nb::handle operands) {
             return ValueOrOverflow(PromotedElementwise(
                 *self, *ValueOrRaise(ElementwiseNamed(name)), self.OperandsOf(operands)));
           })
      .def("where",
           [](Self self, nb::handle condition, nb::handle a, nb::handle b) {
             const DType type =
                 ValueOrRaise(CommonType(*self, std::array{self.OperandOf(a), self.OperandOf(b)}));
             const Operand if_true = Converted(self, "where", a, type);
             const Operand if_false = Converted(self, "where", b, type);
             return ValueOrRaise(Where(*self, self.OperandOf(condition), if_true, if_false));
           })
      .def("astype",
           [](Self self, nb::handle x, std::string_view type) {
             return ValueOrRaise(AsType(*self, self.OperandOf(x), ElementTypeNamed(type)));
           })
      .def("reinterpret",
           [](Self self, TensorId x, std::string_view type) {
             return ValueOrRaise(Reinterpret(*self, self.Id(x), ElementTypeNamed(type)));
           })
      .def("broadcast_shapes",
           [](Self self, const std::string& operation, nb::handle shapes) {
             std::vector<Indices> all;
             for (const nb::handle shape : shapes) all.push_back(self.Sizes(shape));
             return self.FromSizes(ValueOrRaise(BroadcastShapes(*self, operation.c_str(), all)));
           })
      .def("filled",
           [](Self self, const std::string& operation, nb::handle shape, std::string_view dtype,
              nb::handle value) {
             const DType type = ElementTypeNamed(dtype);
             return ValueOrRaise(Filled(*self, operation.c_str(), self.Sizes(shape), type,
                                        Converted(self, operation, value, type)));
           })
      .def_static("promote_types", [](std::string_view a, std::string_view b) {
        return Name(ValueOrRaise(PromoteTypes(ElementTypeNamed(a), ElementTypeNamed(b))));
      });
}

void BindViews(nb::class_<PyBuilder>& builder) {
  const nb::class_<Owned<ChosenPosition>> choice(builder, "Choice");
  builder.def("whole", [](Self self, TensorId x) { return self.Own(WholeOf(*self, self.Id(x))); })
      .def("view_shape", [](Self self, Of view) { return self.FromSizes(self.Open(view).shape); })
      .def("permuted",
           [](Self self, Of view, const Axes& order) {
             return self.Own(ValueOrRaise(Permuted(*self, self.Open(view), order)));
           })
      .def("reshaped",
           [](Self self, Of view, nb::handle shape) {
             return self.Own(ValueOrRaise(ReshapedTo(*self, self.Open(view), self.Sizes(shape))));
           })
      .def("broadcast",
           [](Self self, Of view, nb::handle shape) {
             return self.Own(ValueOrRaise(BroadcastTo(*self, self.Open(view), self.Sizes(shape))));
           })
      .def(
          "sliced",
          [](Self self, Of view, int64_t axis, nb::handle start, nb::handle stop, int64_t step) {
            const Slice slice{self.Size(start), self.Size(stop), step};
            return self.Own(ValueOrRaise(Sliced(*self, self.Open(view), axis, slice)));
          },
          nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg())
      .def(
          "selected",
          [](Self self, Of view, int64_t axis, nb::handle index) {
            return self.Own(ValueOrRaise(Selected(*self, self.Open(view), axis, self.Size(index))));
          })
      .def("expanded",
           [](Self self, Of view, int64_t axis) {
             return self.Own(ValueOrRaise(Expanded(*self, self.Open(view), axis)));
           })
      .def("diagonal",
           [](Self self, Of view) {
             return self.Own(ValueOrRaise(Diagonal(*self, self.Open(view))));
           })
      .def(
          "choose",
          [](Self self, TensorId index, nb::handle extent) {
            return self.Own(ValueOrRaise(ChoosePosition(*self, self.Id(index), self.Size(extent))));
          })
      .def("chosen",
           [](Self self, Of view, int64_t axis, const Owned<ChosenPosition>& choice) {
             return self.Own(ValueOrRaise(Chosen(*self, self.Open(view), axis, self.Open(choice))));
           })
      .def("windowed",
           [](Self self, Of view, int64_t axis, nb::handle length) {
             return self.Own(
                 ValueOrRaise(Windowed(*self, self.Open(view), axis, self.Size(length))));
           })
      .def("same_view",
           [](Self self, Of a, Of b) { return SameView(*self, self.Open(a), self.Open(b)); })
      .def("read",
           [](Self self, TensorId base, Of view) {
             return ValueOrRaise(ReadView(*self, self.Id(base), self.Open(view)));
           })
      .def("scatter",
           // `key` is (axes, indices, position, whether negative indices count from the end).
           [](Self self, TensorId base, Of view, const nb::tuple& key, nb::handle value,
              std::string_view combiner, bool repeatable) {
             const Operand converted =
                 Converted(self, "assignment", value, self->TypeOf(self.Id(base)));
             const TensorView& target = self.Open(view);
             const Indexing chosen = ValueOrRaise(IndexWithArrays(
                 *self, self->assumptions().Resolve(target.shape), nb::cast<Axes>(key[0]),
                 self.Ids(nb::cast<std::vector<TensorId>>(key[1])), nb::cast<int64_t>(key[2]),
                 nb::cast<bool>(key[3])));
             const std::optional<Combiner> how = CombinerNamed(combiner);
             if (!how) Raise(ValueError("unknown combiner ", std::string(combiner)));
             RaiseIfError(ScatterIntoView(*self, base, target, chosen, converted,
                                          how.value_or(Combiner::kReplace), repeatable));
           })
      .def("write", [](Self self, TensorId base, Of view, nb::handle value) {
        const Operand converted = Converted(self, "assignment", value, self->TypeOf(self.Id(base)));
        RaiseIfError(WriteView(*self, base, self.Open(view), converted));
      });
}

// (the positions of its choices, and of the widened view: its shape, then the indices in the base
// of its first element and of the next one along each axis)
nb::tuple Geometry(Self self, Of given) {
  const TensorView view = ValueOrRaise(Widened(*self, self.Open(given)));
  nb::list positions;
  for (const ChosenPosition& choice : self.Open(given).choices) positions.append(choice.position);
  const Indices first(view.shape.size(), self->pool().Index(0));
  nb::list elements;
  elements.append(self.FromSizes(IndicesAt(view, first)));
  for (size_t axis = 0; axis < first.size(); ++axis) {
    Indices next = first;
    next[axis] = self->pool().Index(1);
    elements.append(self.FromSizes(IndicesAt(view, next)));
  }
  return nb::make_tuple(positions, self.FromSizes(view.shape), elements);
}

void BindLayouts(nb::class_<PyBuilder>& builder) {
  builder
      .def("strides",
           [](Self self, TensorId x) {
             return self.FromSizes(StridesOf(self->pool(), self->TensorOf(self.Id(x))));
           })
      .def("dense_strides",
           [](Self self, nb::handle shape, const Axes& order) {
             return self.FromSizes(ValueOrRaise(DenseStrides(*self, self.Sizes(shape), order)));
           })
      .def("with_strides",
           [](Self self, TensorId x, nb::handle strides) {
             if (self->SetStrides(self.Id(x), self.Sizes(strides)).ok()) return x;
             const TensorId copy = ValueOrRaise(self->Copy(x));
             RaiseIfError(self->SetStrides(copy, self.Sizes(strides)));
             return copy;
           })
      .def("distances",
           [](Self self, nb::handle strides, Of view) {
             return Distances(*self, self.Sizes(strides), self.Open(view));
           })
      .def("shares_memory",
           [](Self self, nb::handle strides, Of view, Of reshaped) {
             const LayoutFact fact = ReshapeSharesMemory(
                 *self, self.Sizes(strides), self.Open(view), self.Open(reshaped).shape);
             return nb::make_tuple(fact.holds, self.Own(fact.condition));
           })
      .def("is_row_major",
           [](Self self, nb::handle strides, Of view) {
             const LayoutFact fact = IsRowMajor(*self, self.Sizes(strides), self.Open(view));
             return nb::make_tuple(fact.holds, self.Own(fact.condition));
           })
      .def("geometry", Geometry);
}

PadMode PadModeNamed(std::string_view name) {
  constexpr auto kNames =
      std::to_array<std::string_view>({"constant", "edge", "reflect", "symmetric", "wrap"});
  const auto* found = std::ranges::find(kNames, name);
  if (found == kNames.end()) {
    Raise(ValueError("pad: the modes are constant, edge, reflect, symmetric and wrap, not ",
                     std::string(name)));
  }
  return static_cast<PadMode>(found - kNames.begin());
}

void BindArrangements(nb::class_<PyBuilder>& builder) {
  builder
      .def("iota",
           [](Self self, nb::handle count) { return ValueOrRaise(Iota(*self, self.Size(count))); })
      .def("random",
           [](Self self, std::string_view name, nb::handle seed, nb::handle shape,
              std::string_view type) {
             const auto draw = name == "normal" ? RandomNormal : RandomUniform;
             return ValueOrRaise(
                 draw(*self, self.OperandOf(seed), self.Sizes(shape), ElementTypeNamed(type)));
           })
      .def("concat",
           [](Self self, std::vector<TensorId> parts, int64_t axis) {
             return ValueOrRaise(Concat(*self, self.Ids(std::move(parts)), axis));
           })
      .def("roll",
           [](Self self, TensorId x, nb::handle shift, int64_t axis) {
             return ValueOrRaise(Roll(*self, self.Id(x), self.Size(shift), axis));
           })
      .def("pad",
           [](Self self, TensorId x, nb::handle before, nb::handle after, std::string_view mode,
              const PyScalar& fill) {
             return ValueOrRaise(Pad(*self, self.Id(x), self.Sizes(before), self.Sizes(after),
                                     PadModeNamed(mode), self.Open(fill)));
           })
      .def("gather",
           [](Self self, TensorId x, const Axes& axes, std::vector<TensorId> indices, int64_t at) {
             return ValueOrRaise(Gather(*self, self.Id(x), axes, self.Ids(std::move(indices)), at));
           })
      .def("take_along_axis", [](Self self, TensorId x, TensorId indices, int64_t axis) {
        return ValueOrRaise(TakeAlongAxis(*self, self.Id(x), self.Id(indices), axis));
      });
}

absl::StatusOr<TensorId> ReduceNamed(FunctionBuilder& builder, std::string_view name, TensorId x,
                                     const Axes& axes, bool keepdims) {
  if (name == "softmax") return Softmax(builder, x, axes);
  if (name == "log_softmax") return LogSoftmax(builder, x, axes);
  return ReduceByName(builder, name, x, axes, keepdims);
}

// `over` is the axes, or for group_norm the count of groups.
TensorId NormNamed(Self self, std::string_view name, TensorId x, nb::handle over,
                   std::string_view dtype, const PyScalar& epsilon, std::optional<TensorId> weight,
                   std::optional<TensorId> bias) {
  self.Ids({x, weight.value_or(x), bias.value_or(x)});
  const NormOptions options{ElementTypeNamed(dtype), self.Open(epsilon), weight, bias};
  if (name == "group_norm") {
    return ValueOrRaise(GroupNorm(*self, x, self.Size(over), options)).output;
  }
  const auto norm = name == "rms_norm" ? RmsNorm : LayerNorm;
  return ValueOrRaise(norm(*self, x, nb::cast<Axes>(over), options)).output;
}

void BindReductions(nb::class_<PyBuilder>& builder) {
  builder
      .def("reduce",
           [](Self self, std::string_view name, TensorId x, const Axes& axes, bool keepdims) {
             return ValueOrRaise(ReduceNamed(*self, name, self.Id(x), axes, keepdims));
           })
      .def(
          "scan",
          [](Self self, std::string_view name, TensorId x, int64_t axis) {
            const std::optional<Reducer> reducer = ReducerNamed(name);
            if (!reducer || reducer == Reducer::kMoments)
              Raise(ValueError("unknown scan ", std::string(name)));
            return ValueOrRaise(ScanAxis(*self, reducer.value_or(Reducer::kSum), self.Id(x), axis));
          })
      .def("variance",
           [](Self self, TensorId x, const Axes& axes, bool keepdims, const PyScalar& correction,
              bool root) {
             return ValueOrRaise(
                 Variance(*self, self.Id(x), axes, keepdims, self.Open(correction), root));
           })
      .def("matmul",
           [](Self self, TensorId a, TensorId b) {
             return ValueOrRaise(MatMul(*self, self.Id(a), self.Id(b), {.specializes = true}));
           })
      .def("sum_products",
           [](Self self, TensorId a, TensorId b, const Axes& axes, bool keepdims,
              std::string_view type) {
             return ValueOrRaise(SumProducts(*self, self.Id(a), self.Id(b), axes, keepdims,
                                             ElementTypeNamed(type)));
           })
      .def("norm", NormNamed, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg().none(), nb::arg().none());
}

void BindSorting(nb::class_<PyBuilder>& builder) {
  builder
      .def(
          "sort",
          [](Self self, TensorId x, int64_t axis, bool descending, bool stable, nb::handle count) {
            const Sorted sorted =
                ValueOrRaise(Sort(*self, self.Id(x), axis, {descending, stable, self.Size(count)}));
            return nb::make_tuple(sorted.values, sorted.positions);
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("at_ranks",
           [](Self self, TensorId x, int64_t axis, TensorId ranks) {
             return ValueOrRaise(AtRanks(*self, self.Id(x), axis, self.Id(ranks)));
           })
      .def("search_sorted",
           [](Self self, TensorId sorted, TensorId values, bool right, bool orders_nan) {
             return ValueOrRaise(
                 SearchSorted(*self, self.Id(sorted), self.Id(values), {right, orders_nan}));
           })
      .def("is_in", [](Self self, TensorId values, TensorId set) {
        return ValueOrRaise(IsIn(*self, self.Id(values), self.Id(set)));
      });
}

}  // namespace

void BindOperations(nb::class_<PyBuilder>& builder) {
  BindElementwise(builder);
  BindViews(builder);
  BindLayouts(builder);
  BindArrangements(builder);
  BindWindows(builder);
  BindAttention(builder);
  BindReductions(builder);
  BindSorting(builder);
}

}  // namespace kiln
