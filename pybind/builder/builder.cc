#include "pybind/builder/builder.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <optional>

#include "ir/expr/build.h"
#include "ir/expr/status.h"
#include "ir/expr/traverse.h"
#include "ir/text/print.h"
#include "ops/named.h"
#include "pybind/support/bindings.h"

namespace kiln {
namespace {

Tensor TensorType(const PyBuilder& self, std::string_view dtype, nb::handle shape) {
  Tensor tensor;
  tensor.dtype = ElementTypeNamed(dtype);
  tensor.shape = self.Sizes(shape);
  return tensor;
}

PyScalar NewSymbol(const PyBuilder& self, std::string_view kind, std::string name,
                   std::optional<int64_t> hint) {
  const DType type = kind == "float" ? DType::kFloat64 : DType::kIndex;
  return self.Own(self->pool().NewSymbol(type, {std::move(name), hint},
                                         kind == "size" ? Facts::Size() : Facts()));
}

PyScalar Constant(const PyBuilder& self, nb::handle number) {
  ExprPool& pool = self->pool();
  if (nb::isinstance<nb::bool_>(number)) return self.Own(pool.Bool(nb::cast<bool>(number)));
  if (nb::isinstance<nb::float_>(number)) {
    return self.Own(pool.Float(DType::kFloat64, nb::cast<double>(number)));
  }
  if (int64_t value = 0; nb::try_cast(number, value)) {
    return self.Own(pool.Integer(DType::kInt64, value));
  }
  return self.Own(pool.Integer(DType::kUInt64, static_cast<int64_t>(nb::cast<uint64_t>(number))));
}

PyScalar Compute(const PyBuilder& self, std::string_view name, nb::handle operands) {
  const Indices values = self->assumptions().Resolve(self.Sizes(operands));
  const std::optional<Op> op = OpNamed(name);
  if (!op || !ResultType(*op, values)) Raise(InternalError("ill-typed ", std::string(name)));
  return self.Own(Apply(*op, values));
}

nb::list Call(const PyBuilder& self, std::string callee, nb::handle arguments, nb::handle results,
              std::vector<TensorId> writes) {
  std::vector<CallResult> types;
  for (const nb::handle result : results) {
    if (nb::isinstance<PyScalar>(result)) {
      types.emplace_back(self.Size(result));
    } else {
      types.emplace_back(TensorType(self, nb::cast<std::string>(result[0]), result[1]));
    }
  }
  nb::list tensors;
  for (const Operand& result :
       ValueOrRaise(self->AddCall(std::move(callee), self.OperandsOf(arguments), std::move(types),
                                  self.Ids(std::move(writes))))) {
    if (const auto* id = std::get_if<TensorId>(&result)) tensors.append(*id);
  }
  return tensors;
}

void AddCheck(const PyBuilder& self, nb::handle ok, std::string_view error, std::string message) {
  const std::optional<ErrorKind> kind = ErrorKindNamed(error);
  if (!kind) Raise(ValueError("there is no kind of error ", Quoted(error)));
  Operand condition = self.OperandOf(ok);
  if (const auto* scalar = std::get_if<Expr>(&condition)) {
    condition = ValueOrRaise(self->AddStage({}, *scalar));
  }
  RaiseIfError(self->AddCheck(std::get<TensorId>(condition), {*kind, std::move(message)}));
}

void BindScalars(nb::class_<PyBuilder>& builder) {
  builder.def("symbol", NewSymbol, nb::arg(), nb::arg(), nb::arg().none())
      .def("constant", Constant)
      .def("compute", Compute)
      .def("cast",
           [](const PyBuilder& self, nb::handle scalar, std::string_view type) {
             const DType to = type == "index" ? DType::kIndex : ElementTypeNamed(type);
             return self.Own(Cast(to, self.Size(scalar)));
           })
      .def("resolve",
           [](const PyBuilder& self, nb::handle size) { return self.FromSize(self.Size(size)); })
      .def("hint",
           [](const PyBuilder& self, nb::handle size) { return EvaluateHints(self.Size(size)); })
      .def("decide",
           [](const PyBuilder& self, const PyScalar& condition) {
             return self->assumptions().Decide(self.Open(condition));
           })
      .def("fix", [](const PyBuilder& self,
                     nb::handle size) { return self->assumptions().Fix(self.Size(size)); })
      .def("require", [](const PyBuilder& self, const PyScalar& condition, std::string message) {
        RaiseIfError(self->assumptions().Require(self.Open(condition), [&] { return message; }));
      });
}

void BindStatements(nb::class_<PyBuilder>& builder) {
  builder
      .def("tensor_parameter",
           [](const PyBuilder& self, std::string name, std::string_view dtype, nb::handle shape,
              nb::handle strides) {
             Tensor tensor = TensorType(self, dtype, shape);
             tensor.name = std::move(name);
             tensor.strides = self.Sizes(strides);
             return ValueOrRaise(self->AddParameter(std::move(tensor)));
           })
      .def("scalar_parameter",
           [](const PyBuilder& self, const PyScalar& symbol) {
             self->AddParameter(self.Open(symbol));
           })
      .def("dtype",
           [](const PyBuilder& self, TensorId x) { return Name(self->TypeOf(self.Id(x))); })
      .def("shape", [](const PyBuilder& self,
                       TensorId x) { return self.FromSizes(self->ShapeOf(self.Id(x))); })
      .def("call", Call)
      .def("check", AddCheck)
      .def("finish", [](const PyBuilder& self, nb::handle results) {
        Module module;
        module.functions.push_back(ValueOrRaise(self->Finish(self.OperandsOf(results))));
        return module;
      });
}

// For each name: (NumPy's letter, bytes, bits of exponent, bits of fraction, greatest float).
nb::dict ElementTypes() {
  nb::dict types;
  for (size_t i = 0; i < kElementTypeCount; ++i) {
    const auto type = static_cast<DType>(i);
    const DTypeInfo& info = Info(type);
    types[nb::cast(info.name)] = nb::make_tuple(
        std::string(1, static_cast<char>(info.kind)), ByteSize(type), info.exponent_bits,
        info.fraction_bits, IsFloat(type) ? GreatestFinite(type) : 0.0);
  }
  return types;
}

}  // namespace

TensorId PyBuilder::Id(TensorId id) const {
  if (!builder_->Has(id)) Raise(ValueError("there is no tensor ", id));
  return id;
}

std::vector<TensorId> PyBuilder::Ids(std::vector<TensorId> ids) const {
  for (const TensorId id : ids) Id(id);
  return ids;
}

Expr PyBuilder::Size(nb::handle size) const {
  if (size.is_none()) return {};
  if (nb::isinstance<PyScalar>(size)) return Open(nb::cast<const PyScalar&>(size));
  return builder_->pool().Index(nb::cast<int64_t>(size));
}

Indices PyBuilder::Sizes(nb::handle sizes) const {
  Indices converted;
  for (const nb::handle size : sizes) {
    if (size.is_none()) Raise(TypeError("None is not a size"));
    converted.push_back(Size(size));
  }
  return converted;
}

Operand PyBuilder::OperandOf(nb::handle operand) const {
  if (nb::isinstance<PyScalar>(operand)) return Size(operand);
  return Id(nb::cast<TensorId>(operand));
}

std::vector<Operand> PyBuilder::OperandsOf(nb::handle operands) const {
  std::vector<Operand> converted;
  for (const nb::handle operand : operands) converted.push_back(OperandOf(operand));
  return converted;
}

nb::object PyBuilder::FromSize(Expr size) const {
  size = builder_->assumptions().Resolve(size);
  if (const std::optional<int64_t> value = IntegerOf(size)) return nb::int_(*value);
  return nb::cast(Own(size));
}

nb::tuple PyBuilder::FromSizes(const Indices& sizes) const {
  nb::list list;
  for (const Expr size : sizes) list.append(FromSize(size));
  return nb::tuple(list);
}

DType ElementTypeNamed(std::string_view name) { return ValueOrRaise(ElementTypeOfName(name)); }

void BindBuilder(nb::module_& module) {
  module.attr("ELEMENT_TYPES") = ElementTypes();
  BindModule(module);
  nb::class_<PyScalar>(module, "Scalar").def("__str__", [](const PyScalar& self) {
    return ToString(self.value);
  });
  const nb::class_<PyView> view(module, "View");
  nb::class_<PyBuilder> builder(module, "Builder");
  builder.def(nb::init<std::string, bool>());
  BindScalars(builder);
  BindStatements(builder);
  BindOperations(builder);
}

}  // namespace kiln
