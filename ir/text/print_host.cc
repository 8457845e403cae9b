// ToString() of host functions, and StepPrinter.
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "ir/text/print_lowered.h"
#include "ir/text/step_printer.h"

namespace kiln {
namespace {

std::string TensorName(TensorId tensor) { return absl::StrCat("@", tensor); }

}  // namespace

std::string StepPrinter::Declared(TensorId id) {
  const Tensor& tensor = function_.tensors[id];
  if (tensor.opaque) return absl::StrCat(TensorName(id), ": object");
  std::string text = absl::StrCat(TensorName(id), ": ", std::string(Name(tensor.dtype)), "[",
                                  printer_.List(tensor.shape), "]");
  if (!tensor.strides.empty()) {
    absl::StrAppend(&text, " strides [", printer_.List(tensor.strides), "]");
  }
  return text;
}

std::string StepPrinter::List(const std::vector<Operand>& operands) {
  return absl::StrJoin(operands, ", ", [&](std::string* out, const Operand& operand) {
    const auto* tensor = std::get_if<TensorId>(&operand);
    out->append(tensor ? TensorName(*tensor) : printer_.Text(std::get<Expr>(operand)));
  });
}

void StepPrinter::PrintParameters() {
  for (const Operand& parameter : function_.parameters) {
    const auto* tensor = std::get_if<TensorId>(&parameter);
    printer_.Line(absl::StrCat("parameter ", tensor ? Declared(*tensor) : List({parameter})));
  }
  for (const ConstantTensor& constant : function_.constants) {
    printer_.Line("constant " + Declared(constant.tensor));
  }
}

void StepPrinter::PrintResults() {
  printer_.Line(function_.results.empty() ? "return" : "return " + List(function_.results));
}

void StepPrinter::Print(const Steps& steps) {
  for (const Step& step : steps) std::visit([&](const auto& kind) { Print(kind); }, step);
}

void StepPrinter::Print(const Allocate& step) {
  printer_.Line(absl::StrCat("allocate ", Declared(step.tensor), step.scratch ? " scratch" : ""));
}

void StepPrinter::Print(const Reuse& step) {
  printer_.Line(absl::StrCat("reuse ", TensorName(step.from), " as ", Declared(step.tensor)));
}

void StepPrinter::Print(const Free& step) {
  printer_.Line(absl::StrCat("free ", TensorName(step.tensor)));
}

void StepPrinter::Print(const Launch& step) {
  std::vector<Operand> arguments(step.buffers.begin(), step.buffers.end());
  arguments.insert(arguments.end(), step.scalars.begin(), step.scalars.end());
  const std::string list = List(arguments);
  const std::vector<std::string> grid = printer_.Texts(std::vector{step.blocks, step.threads});
  printer_.Line(absl::StrCat("launch ", step.dependent ? "dependent " : "", step.kernel->name, "(",
                             list, ") blocks ", grid[0], " threads ", grid[1], "  # ",
                             step.kernel->schedule));
}

void StepPrinter::Print(const View& step) {
  const std::string offset = printer_.Text(step.offset);
  printer_.Line(absl::StrCat("view ", Declared(step.tensor), " of ", TensorName(step.base),
                             " from ", offset));
}

void StepPrinter::Print(const Choose& step) {
  std::string_view keyword = "if ";
  for (const Choose::Case& option : step.cases) {
    printer_.Open(
        IsTrue(option.condition) ? "else" : std::string(keyword) + printer_.Text(option.condition));
    Print(option.steps);
    printer_.Close();
    keyword = "else if ";
  }
}

void StepPrinter::Print(const Call& step) {
  std::string text = absl::StrCat("call ", Quoted(step.callee), "(", List(step.arguments), ")");
  if (!step.results.empty()) absl::StrAppend(&text, " -> ", List(step.results));
  printer_.Line(text);
}

void StepPrinter::Print(const Require& step) {
  printer_.Line(absl::StrCat("require ", printer_.Text(step.condition), " ", Quoted(step.message)));
}

std::string ToString(const HostFunction& function) {
  std::string text;
  ExprPrinter printer(&text);
  StepPrinter steps(function.interface, printer);
  printer.Open(absl::StrCat("host ", Quoted(function.interface.name)));
  steps.PrintParameters();
  for (const Require& require : function.requirements) steps.Print(require);
  steps.Print(function.steps);
  if (function.overlapping_steps) {
    printer.Open("instead, if arguments overlap");
    steps.Print(*function.overlapping_steps);
    printer.Close();
  }
  steps.PrintResults();
  printer.Close();
  return text;
}

}  // namespace kiln
