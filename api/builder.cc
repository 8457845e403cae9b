#include "kiln/builder.h"

#include <algorithm>
#include <map>

#include "api/internal.h"
#include "ir/expr/overloaded.h"
#include "ir/expr/status.h"
#include "ir/text/print.h"
#include "ops/arrange.h"
#include "ops/named.h"
#include "ops/normalize.h"
#include "ops/products.h"
#include "ops/promotion.h"
#include "ops/view.h"

namespace kiln::v1 {

struct Value::Graph : std::enable_shared_from_this<Graph> {
  explicit Graph(std::string name) : builder(std::move(name)) {}

  Value Wrap(Operand operand) {
    operands.push_back(operand);
    return {shared_from_this(), operands.size() - 1};
  }
  Value Wrap(absl::StatusOr<TensorId> result) { return Wrap(Operand(Checked(std::move(result)))); }

  Operand Unwrap(const Value& value) {
    if (value.graph_.get() == this) return operands[value.place_];
    if (value.graph_ != nullptr) Throw(ValueError("this value belongs to another Builder"));
    ExprPool& pool = builder.pool();
    return std::visit(Overloaded{[&](bool truth) { return pool.Bool(truth); },
                                 [&](int64_t integer) { return pool.Index(integer); },
                                 [&](double real) { return pool.Float(DType::kFloat64, real); }},
                      value.constant_);
  }

  std::vector<Operand> UnwrapAll(const std::vector<Value>& values) {
    std::vector<Operand> unwrapped;
    for (const Value& value : values) unwrapped.push_back(Unwrap(value));
    return unwrapped;
  }

  TensorId TensorIn(const Value& value, const char* operation) {
    const Operand operand = Unwrap(value);
    if (const auto* id = std::get_if<TensorId>(&operand)) return *id;
    Throw(TypeError(operation, " takes a tensor, not a scalar"));
  }

  // Only a declaration may bring new names.
  Indices ShapeFrom(const std::vector<Size>& shape, bool declares) {
    Indices extents;
    for (const Size& size : shape) {
      if (const auto* number = std::get_if<int64_t>(&size.value)) {
        extents.push_back(builder.pool().Index(*number));
        continue;
      }
      const auto& name = std::get<std::string>(size.value);
      if (!sizes.contains(name)) {
        if (!declares) Throw(ValueError("no parameter or call binds the size ", Quoted(name)));
        sizes[name] = builder.pool().NewSymbol(DType::kIndex, {name}, Facts::Size());
      }
      extents.push_back(sizes[name]);
    }
    return builder.assumptions().Resolve(extents);
  }

  Tensor TensorFrom(const Spec& spec, std::string name) {
    // Before any name is declared, so that a bad Spec leaves none behind.
    for (const Size& size : spec.shape) {
      const auto* number = std::get_if<int64_t>(&size.value);
      if (number != nullptr && *number < 0) Throw(ValueError("a Spec has the size ", *number));
    }
    return {.dtype = Checked(ElementTypeOfName(spec.dtype)),
            .shape = ShapeFrom(spec.shape, /*declares=*/true),
            .name = std::move(name)};
  }

  Value NewScalar(DType type, std::string name) {
    const Expr symbol = builder.pool().NewSymbol(type, {std::move(name)});
    builder.AddParameter(symbol);
    return Wrap(symbol);
  }

  // Reads the view that `rearrange` makes of the whole of `x`.
  Value Viewed(const Value& x, const char* operation, const auto& rearrange) {
    const TensorId base = TensorIn(x, operation);
    return Wrap(ReadView(builder, base, Checked(rearrange(WholeOf(builder, base)))));
  }

  FunctionBuilder builder;
  std::vector<Operand> operands;
  std::map<std::string, Expr> sizes;
  std::vector<TensorId> parameters;
};

Value Value::Apply(std::string_view function, const std::vector<Value>& operands) {
  for (const Value& operand : operands) {
    if (operand.graph_ != nullptr) return Builder(operand.graph_).Apply(function, operands);
  }
  Throw(TypeError(std::string(function), " needs a value from a Builder, not only constants"));
}

Builder::Builder(std::string name) : graph_(std::make_shared<Value::Graph>(std::move(name))) {}

Value Builder::Parameter(std::string name, const Spec& spec) {
  const TensorId id =
      Checked(graph_->builder.AddParameter(graph_->TensorFrom(spec, std::move(name))));
  graph_->parameters.push_back(id);
  return graph_->Wrap(Operand(id));
}

Value Builder::IntParameter(std::string name) {
  return graph_->NewScalar(DType::kIndex, std::move(name));
}

Value Builder::FloatParameter(std::string name) {
  return graph_->NewScalar(DType::kFloat64, std::move(name));
}

Value Builder::Apply(std::string_view function, const std::vector<Value>& operands) {
  const ElementwiseFunction& elementwise = *Checked(ElementwiseNamed(function));
  return graph_->Wrap(
      PromotedElementwise(graph_->builder, elementwise, graph_->UnwrapAll(operands)));
}

Value Builder::Where(const Value& condition, const Value& a, const Value& b) {
  FunctionBuilder& builder = graph_->builder;
  const std::vector<Operand> choices = graph_->UnwrapAll({a, b});
  const DType type = Checked(CommonType(builder, choices));
  const Operand first = Checked(Convert(builder, "where", choices[0], type));
  const Operand second = Checked(Convert(builder, "where", choices[1], type));
  return graph_->Wrap(kiln::Where(builder, graph_->Unwrap(condition), first, second));
}

Value Builder::AsType(const Value& x, std::string_view dtype) {
  return graph_->Wrap(
      kiln::AsType(graph_->builder, graph_->Unwrap(x), Checked(ElementTypeOfName(dtype))));
}

Value Builder::Reduce(std::string_view reduction, const Value& x, const std::vector<int64_t>& axes,
                      bool keepdims) {
  return graph_->Wrap(
      ReduceByName(graph_->builder, reduction, graph_->TensorIn(x, "Reduce"), axes, keepdims));
}

Value Builder::Softmax(const Value& x, int64_t axis) {
  return graph_->Wrap(kiln::Softmax(graph_->builder, graph_->TensorIn(x, "Softmax"), {&axis, 1}));
}

Value Builder::LogSoftmax(const Value& x, int64_t axis) {
  return graph_->Wrap(
      kiln::LogSoftmax(graph_->builder, graph_->TensorIn(x, "LogSoftmax"), {&axis, 1}));
}

Value Builder::MatMul(const Value& a, const Value& b) {
  return graph_->Wrap(
      kiln::MatMul(graph_->builder, graph_->TensorIn(a, "MatMul"), graph_->TensorIn(b, "MatMul")));
}

Value Builder::Reshape(const Value& x, const std::vector<Size>& shape) {
  return graph_->Viewed(x, "Reshape", [&](const TensorView& whole) {
    return ReshapedTo(graph_->builder, whole, graph_->ShapeFrom(shape, /*declares=*/false));
  });
}

Value Builder::BroadcastTo(const Value& x, const std::vector<Size>& shape) {
  return graph_->Viewed(x, "BroadcastTo", [&](const TensorView& whole) {
    return kiln::BroadcastTo(graph_->builder, whole, graph_->ShapeFrom(shape, /*declares=*/false));
  });
}

Value Builder::Permute(const Value& x, const std::vector<int64_t>& axes) {
  return graph_->Viewed(x, "Permute", [&](const TensorView& whole) {
    return Permuted(graph_->builder, whole, axes);
  });
}

Value Builder::Slice(const Value& x, int64_t axis, std::optional<int64_t> start,
                     std::optional<int64_t> stop, int64_t step) {
  const auto bound = [&](std::optional<int64_t> number) {
    return number ? graph_->builder.pool().Index(*number) : Expr();
  };
  return graph_->Viewed(x, "Slice", [&](const TensorView& whole) {
    return Sliced(graph_->builder, whole, axis, {bound(start), bound(stop), step});
  });
}

Value Builder::Concat(const std::vector<Value>& parts, int64_t axis) {
  std::vector<TensorId> tensors;
  for (const Value& part : parts) tensors.push_back(graph_->TensorIn(part, "Concat"));
  return graph_->Wrap(kiln::Concat(graph_->builder, tensors, axis));
}

Value Builder::Take(const Value& x, const Value& indices, int64_t axis) {
  const TensorId source = graph_->TensorIn(x, "Take");
  const TensorId positions = graph_->TensorIn(indices, "Take");
  const int64_t place = Checked(CheckAxis("Take", axis, graph_->builder.ShapeOf(source).size()));
  return graph_->Wrap(Gather(graph_->builder, source, {&place, 1}, {&positions, 1}, place));
}

void Builder::Assign(const Value& parameter, const Value& value) {
  const TensorId target = graph_->TensorIn(parameter, "Assign");
  if (std::ranges::count(graph_->parameters, target) == 0) {
    Throw(ValueError("Assign writes only into a parameter"));
  }
  FunctionBuilder& builder = graph_->builder;
  Check(WriteView(builder, target, WholeOf(builder, target), graph_->Unwrap(value)));
}

std::vector<Value> Builder::Call(std::string callee, const std::vector<Value>& arguments,
                                 const std::vector<Spec>& results,
                                 const std::vector<Value>& writes) {
  std::vector<Operand> operands = graph_->UnwrapAll(arguments);
  std::vector<TensorId> written;
  for (const Value& value : writes) written.push_back(graph_->TensorIn(value, "Call's `writes`"));
  std::vector<CallResult> declared;
  for (const Spec& spec : results) declared.emplace_back(graph_->TensorFrom(spec, ""));
  std::vector<Value> values;
  for (const Operand& result : Checked(graph_->builder.AddCall(
           std::move(callee), std::move(operands), std::move(declared), std::move(written)))) {
    values.push_back(graph_->Wrap(result));
  }
  return values;
}

Module Builder::Finish(const std::vector<Value>& results) const {
  // In a pool of its own, so that other threads may read it while this Builder goes on.
  kiln::Function function = Clone(Checked(graph_->builder.Finish(graph_->UnwrapAll(results))));
  return Module(std::make_shared<Module::State>(Module::State{{{std::move(function)}}}));
}

}  // namespace kiln::v1
