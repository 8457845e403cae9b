// What ATen's graphs need of a builder beyond tracing: layouts, opaque values, no promotion, and
// the composites that training uses.
#include "pybind/builder/builder.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <tuple>

#include "backends/support/targets.h"
#include "ir/expr/build.h"
#include "ir/expr/status.h"
#include "ops/arrange.h"
#include "ops/aten_top_k.h"
#include "ops/batch_norm.h"
#include "ops/elementwise.h"
#include "ops/gradients.h"
#include "ops/loss.h"
#include "ops/normalize.h"
#include "ops/products.h"
#include "ops/window.h"
#include "passes/graph/padding.h"
#include "pybind/torch/bindings.h"
#include "runtime/products/cublas_lt.h"

namespace kiln::python {
namespace {

struct TorchBuilder : PyBuilder {
  using PyBuilder::PyBuilder;

  std::optional<TensorId> Maybe(nb::handle id) const {
    return id.is_none() ? std::nullopt : std::optional(Id(nb::cast<TensorId>(id)));
  }
};

using Axes = std::vector<int64_t>;
using Self = const TorchBuilder&;
using Bound = nb::class_<TorchBuilder, PyBuilder>;

Tensor Opaque(std::string name = {}) { return {.opaque = true, .name = std::move(name)}; }

// A result is a new symbol, None for an opaque value, or (dtype, shape, strides).
std::vector<std::optional<TensorId>> CallOut(Self self, std::string callee, nb::handle arguments,
                                             nb::handle results, std::vector<TensorId> writes) {
  std::vector<CallResult> types;
  for (const nb::handle result : results) {
    if (result.is_none()) {
      types.emplace_back(Opaque());
    } else if (nb::isinstance<PyScalar>(result)) {
      types.emplace_back(self.Size(result));
    } else {
      types.emplace_back(Tensor{.dtype = ElementTypeNamed(nb::cast<std::string>(result[0])),
                                .shape = self.Sizes(result[1]),
                                .strides = self.Sizes(result[2])});
    }
  }
  std::vector<std::optional<TensorId>> ids;
  for (const Operand& result :
       ValueOrRaise(self->AddCall(std::move(callee), self.OperandsOf(arguments), std::move(types),
                                  self.Ids(std::move(writes))))) {
    const auto* id = std::get_if<TensorId>(&result);
    ids.push_back(id != nullptr ? std::optional(*id) : std::nullopt);
  }
  return ids;
}

void BindStatements(Bound& builder) {
  builder
      .def(
          "bounded_symbol",
          [](Self self, std::string name, std::optional<int64_t> hint, int64_t min, int64_t max) {
            return self.Own(self->pool().NewSymbol(DType::kIndex, {std::move(name), hint},
                                                   {.min = min, .max = max}));
          },
          nb::arg(), nb::arg().none(), nb::arg(), nb::arg())
      .def("opaque_parameter",
           [](Self self, std::string name) {
             return ValueOrRaise(self->AddParameter(Opaque(std::move(name))));
           })
      .def("set_strides",
           [](Self self, TensorId x, nb::handle strides) {
             RaiseIfError(self->SetStrides(self.Id(x), self.Sizes(strides)));
           })
      .def("call_out", CallOut)
      .def("apply", [](Self self, std::string_view name, nb::handle operands) {
        const ElementwiseFunction* function = ValueOrRaise(ElementwiseNamed(name));
        return ValueOrRaise(Elementwise(*self, *function, self.OperandsOf(operands)));
      });
}

// From (axis, start, step, count).
Run RunOf(Self self, const nb::tuple& run) {
  const auto [axis, start, step, count] =
      nb::cast<std::tuple<int64_t, nb::object, nb::object, nb::object>>(run);
  const Indices sizes = self.Sizes(nb::make_tuple(start, step, count));
  return {axis, sizes[0], sizes[1], sizes[2]};
}

void BindArrangements(Bound& builder) {
  builder
      .def("read_run",
           [](Self self, TensorId x, const nb::tuple& run) {
             return ValueOrRaise(ReadRun(*self, self.Id(x), RunOf(self, run)));
           })
      .def("replace_run",
           [](Self self, TensorId x, const nb::tuple& run, TensorId part) {
             return ValueOrRaise(ReplaceRun(*self, self.Id(x), RunOf(self, run), self.Id(part)));
           })
      .def("windows",
           [](Self self, TensorId x, const nb::tuple& run, nb::handle width) {
             return ValueOrRaise(Windows(*self, self.Id(x), RunOf(self, run), self.Size(width)));
           })
      .def("read_strided",
           [](Self self, TensorId x, nb::handle shape, nb::handle strides, nb::handle offset) {
             return ValueOrRaise(ReadStrided(*self, self.Id(x), self.Sizes(shape),
                                             self.Sizes(strides), self.Size(offset)));
           })
      // In these two, a negative index is an error.
      .def("index_select",
           [](Self self, TensorId x, int64_t axis, TensorId indices) {
             self.Ids({x, indices});
             return ValueOrRaise(Gather(*self, x, {&axis, 1}, {&indices, 1}, axis, /*wrap=*/false));
           })
      .def("select_along", [](Self self, TensorId x, int64_t axis, TensorId indices) {
        self.Ids({x, indices});
        return ValueOrRaise(TakeAlongAxis(*self, x, indices, axis, /*wrap=*/false));
      });
}

// From (epsilon, weight, bias).
NormOptions OptionsOf(Self self, TensorId x, const nb::tuple& affine) {
  return {self->TypeOf(self.Id(x)), self.Open(nb::cast<const PyScalar&>(affine[0])),
          self.Maybe(affine[1]), self.Maybe(affine[2])};
}

auto PartsOf(absl::StatusOr<Norm> made) {
  const Norm norm = ValueOrRaise(std::move(made));
  return std::tuple(norm.output, norm.mean, norm.reciprocal_deviation);
}

void BindNorms(Bound& builder) {
  builder
      .def("normalize",
           [](Self self, TensorId x, const Axes& axes, bool centered, const nb::tuple& affine) {
             const NormOptions options = OptionsOf(self, x, affine);
             return PartsOf((centered ? LayerNorm : RmsNorm)(*self, x, axes, options));
           })
      .def("normalize_by",
           [](Self self, TensorId x, TensorId mean, TensorId variance, const nb::tuple& affine) {
             const NormOptions options = OptionsOf(self, x, affine);
             return PartsOf(NormalizeBy(*self, x, {self.Id(mean), self.Id(variance)}, options));
           })
      .def("updated_statistics",
           [](Self self, TensorId x, const Axes& axes, TensorId mean, TensorId variance,
              const PyScalar& momentum) {
             self.Ids({x, mean, variance});
             const Statistics updated = ValueOrRaise(
                 UpdatedStatistics(*self, x, axes, {mean, variance}, self.Open(momentum)));
             return std::pair(updated.mean, updated.variance);
           })
      .def(
          "norm_gradient",
          // `saved` is (mean, reciprocal deviation, weight).
          [](Self self, TensorId gradient, TensorId x, const nb::tuple& saved,
             std::optional<Axes> axes, Axes shared_axes) {
            const NormInputs inputs = {
                self.Id(x),           self.Maybe(saved[0]), self.Id(nb::cast<TensorId>(saved[1])),
                self.Maybe(saved[2]), std::move(axes),      std::move(shared_axes)};
            const NormGradients made = ValueOrRaise(NormGradient(*self, self.Id(gradient), inputs));
            return std::tuple(made.x, made.weight, made.bias);
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg());
}

// From (classes, axis, weights, ignored).
Labels LabelsOf(Self self, const nb::tuple& labels) {
  return {self.Id(nb::cast<TensorId>(labels[0])), nb::cast<int64_t>(labels[1]),
          self.Maybe(labels[2]), self.Sizes(nb::make_tuple(labels[3]))[0]};
}

void BindGradients(Bound& builder) {
  builder
      .def("activation_gradient",
           [](Self self, std::string_view name, TensorId gradient, TensorId saved,
              std::string_view type) {
             return ValueOrRaise(ActivationGradient(*self, name, self.Id(gradient), self.Id(saved),
                                                    ElementTypeNamed(type)));
           })
      .def("softmax_statistics",
           [](Self self, TensorId x, int64_t axis) {
             return ValueOrRaise(SoftmaxStatistics(*self, self.Id(x), axis));
           })
      .def("softmax_gradient",
           [](Self self, bool logarithmic, TensorId gradient, TensorId output, const Axes& axes,
              std::string_view type) {
             return ValueOrRaise((logarithmic ? LogSoftmaxGradient : SoftmaxGradient)(
                 *self, self.Id(gradient), self.Id(output), axes, ElementTypeNamed(type)));
           })
      .def("nll_loss",
           // LossReduction has ATen's numbers.
           [](Self self, TensorId scores, const nb::tuple& labels, uint8_t reduction) {
             const Loss made = ValueOrRaise(NllLoss(*self, self.Id(scores), LabelsOf(self, labels),
                                                    static_cast<LossReduction>(reduction)));
             return std::pair(made.loss, made.total_weight);
           })
      .def(
          "nll_loss_gradient",
          [](Self self, TensorId gradient, const nb::tuple& labels, nb::handle class_count,
             nb::handle total_weight) {
            return ValueOrRaise(NllLossGradient(*self, self.Id(gradient), LabelsOf(self, labels),
                                                self.Size(class_count), self.Maybe(total_weight)));
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
}

// The passes cannot know that a function will be replayed. So a 16-bit product of two matrices that
// then gains by padded rows gets them here, and its users read it through a copy that fuses away.
TensorId PadForReplay(Self self, TensorId product, TensorId left) {
  const Indices shape = self->ShapeOf(product);
  const int bytes = ByteSize(self->TypeOf(product));
  if (shape.size() != 2 || bytes != 2) return product;
  const std::optional<int64_t> rows = IntegerOf(shape[0]);
  const std::optional<int64_t> columns = IntegerOf(shape[1]);
  const std::optional<int64_t> terms = IntegerOf(self->ShapeOf(left).back());
  if (!rows || !columns || !terms || IsAlignedStep(*columns, bytes)) return product;
  const ProductSizes sizes = {.rows = static_cast<double>(*rows),
                              .columns = static_cast<double>(*columns),
                              .terms = static_cast<double>(*terms)};
  if (ChoosePadding(sizes, /*replayed=*/true) == Padding::kNone) return product;
  const int unit = PaddingUnit(*columns, bytes);
  RaiseIfError(self->SetStrides(product, {CeilDiv(shape[1], unit) * unit, self->pool().Index(1)}));
  return ValueOrRaise(self->Copy(product));
}

void BindProducts(Bound& builder) {
  builder
      .def(
          "linear",
          [](Self self, TensorId a, TensorId b, nb::handle bias, bool coarse, bool for_library,
             bool replayed, bool specializes) {
            const TensorId product =
                ValueOrRaise(MatMul(*self, self.Id(a), self.Id(b),
                                    {self.Maybe(bias), coarse, for_library, specializes}));
            return replayed ? PadForReplay(self, product, a) : product;
          },
          nb::arg(), nb::arg(), nb::arg("bias").none() = nb::none(), nb::arg("coarse") = false,
          nb::arg("for_library") = false, nb::arg("replayed") = false,
          nb::arg("specializes") = false)
      .def("aten_top_k",
           [](Self self, TensorId x, int k, bool largest, bool sorted) {
             const Sorted top = ValueOrRaise(AtenTopK(*self, self.Id(x), k, largest, sorted));
             return nb::make_tuple(top.values, top.positions);
           })
      .def_ro_static("MOST_TOP_K", &kMostAtenTopK)
      .def_static("has_cublas_lt", [] {
        bool found = false;
        std::string description;
        RaiseIfError(ToStatus(runtime::FindCublasLt(&found, &description)));
        return found;
      });
}

}  // namespace

void BindTorchBuilder(nb::module_& module) {
  Bound builder(module, "TorchBuilder");
  builder.def(nb::init<std::string, bool>());
  BindStatements(builder);
  BindArrangements(builder);
  BindNorms(builder);
  BindGradients(builder);
  BindProducts(builder);
}

}  // namespace kiln::python
