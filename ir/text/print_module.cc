// Functions and modules as .kir text.
#include <algorithm>
#include <string>
#include <utility>
#include <variant>

#include "absl/container/flat_hash_set.h"
#include "absl/functional/function_ref.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "ir/expr/reducer.h"
#include "ir/expr/traverse.h"
#include "ir/text/numbers.h"
#include "ir/text/print.h"

namespace kiln {
namespace {

// Gives labels to tensors or to symbols: the user's name where it is short, plain and not yet
// taken, else a number.
class Labeller {
 public:
  explicit Labeller(char sigil) : sigil_(sigil) {}

  std::string Next(const std::string& name) {
    constexpr size_t kLongestLabel = 24;
    const auto plain = [](char c) { return absl::ascii_isalnum(c) || c == '_'; };
    const int number = count_++;
    const bool usable = !name.empty() && name.size() <= kLongestLabel &&
                        !absl::ascii_isdigit(name.front()) && std::ranges::all_of(name, plain) &&
                        taken_.insert(name).second;
    return sigil_ + (usable ? name : absl::StrCat(number));
  }

 private:
  char sigil_;
  int count_ = 0;
  absl::flat_hash_set<std::string> taken_;
};

std::string Declared(const std::string& label, const std::string& name) {
  const bool numbered = absl::ascii_isdigit(label[1]);
  return numbered && !name.empty() ? absl::StrCat(label, " ", Quoted(name)) : label;
}

class FunctionPrinter {
 public:
  FunctionPrinter(const Function& function, std::string* out)
      : function_(function), out_(out), printer_(out, [this](int id) { return Label(id); }) {}

  void Print() {
    printer_.Open(absl::StrCat("function ", Quoted(function_.name),
                               function_.exact_layouts ? " exact_layouts" : ""));
    DeclareSymbols();
    for (const Operand& parameter : function_.parameters) {
      const auto* id = std::get_if<TensorId>(&parameter);
      const bool is_exact = id != nullptr && function_.tensors[*id].exact;
      printer_.Line("parameter " + Definition(parameter) + (is_exact ? " exact" : ""));
    }
    for (const ConstantTensor& constant : function_.constants) Print(constant);
    for (const Statement& statement : function_.body) {
      std::visit([&](const auto& typed) { Print(typed); }, statement);
    }
    printer_.Line(function_.results.empty() ? "return" : "return " + Uses(function_.results));
    printer_.Close();
  }

 private:
  std::string Label(TensorId id) {
    auto [entry, fresh] = labels_.try_emplace(id);
    if (fresh) entry->second = tensor_labels_.Next(function_.tensors[id].name);
    return entry->second;
  }

  std::vector<Expr> AllRoots() const {
    std::vector<Expr> roots;
    const auto add = [&](const Indices& more) {
      roots.insert(roots.end(), more.begin(), more.end());
    };
    const auto add_operands = [&](std::span<const Operand> operands) {
      for (const Operand& operand : operands) {
        if (const auto* id = std::get_if<TensorId>(&operand)) {
          add(function_.tensors[*id].shape);
          add(function_.tensors[*id].strides);
        } else {
          roots.push_back(std::get<Expr>(operand));
        }
      }
    };
    add_operands(function_.parameters);
    for (const Statement& statement : function_.body) {
      if (const auto* stage = std::get_if<Stage>(&statement)) {
        add_operands(std::vector<Operand>{stage->result, stage->value});
        add(stage->reduced);
      } else if (const auto* write = std::get_if<Write>(&statement)) {
        add(write->indices);
        if (write->scatter) roots.push_back(write->scatter->guard);
      } else if (const auto* call = std::get_if<Call>(&statement)) {
        add_operands(call->arguments);
        add_operands(call->results);
      } else if (const auto* require = std::get_if<Require>(&statement)) {
        roots.push_back(require->condition);
      }
    }
    add_operands(function_.results);
    return roots;
  }

  void DeclareSymbols() {
    Labeller labels('$');
    for (const Expr node : PostOrder(AllRoots())) {
      if (node->op != Op::kSymbol) continue;
      const SymbolInfo& info = node->pool->InfoOf(node);
      const std::string label = labels.Next(info.name);
      printer_.SetName(node, label);
      printer_.Line(absl::StrCat("symbol ", Declared(label, info.name), ": ", TypeToString(node),
                                 info.hint ? absl::StrCat(" hint ", *info.hint) : ""));
    }
  }

  std::string Definition(const Operand& operand) {
    if (const auto* scalar = std::get_if<Expr>(&operand)) return printer_.Text(*scalar);
    const TensorId id = std::get<TensorId>(operand);
    const Tensor& tensor = function_.tensors[id];
    std::string text = Declared(Label(id), tensor.name) + ": ";
    if (tensor.opaque) return text + "opaque";
    absl::StrAppend(&text, std::string(Name(tensor.dtype)), "[", printer_.List(tensor.shape), "]");
    if (!tensor.strides.empty()) {
      absl::StrAppend(&text, " strides [", printer_.List(tensor.strides), "]");
    }
    return text;
  }

  template <typename Operands>
  std::string Uses(const Operands& operands) {
    return absl::StrJoin(operands, ", ", [&](std::string* out, const Operand& operand) {
      const auto* id = std::get_if<TensorId>(&operand);
      *out += id != nullptr ? Label(*id) : printer_.Text(std::get<Expr>(operand));
    });
  }

  // Uniform parts may be shared by many statements, so their lines stand outside the braces.
  void HoistUniformParts(std::span<const Expr> roots) {
    std::vector<Expr> parts;
    absl::flat_hash_set<Expr> seen;
    PostOrder(roots, [&](Expr node) {
      if (node->uniform && seen.insert(node).second) parts.push_back(node);
      return node->uniform || node->op == Op::kAxis;
    });
    printer_.Texts(parts);
  }

  // "header value" on one line, or in braces if the value needs lines of its own.
  void PrintWithValue(const std::string& header, std::span<const Expr> roots,
                      absl::FunctionRef<std::string(std::vector<std::string>)> spell) {
    HoistUniformParts(roots);
    const size_t start = out_->size();
    printer_.Open(header);
    const size_t opened = out_->size();
    const std::string value = spell(printer_.Texts(roots));
    const bool one_line = out_->size() == opened;
    printer_.Line(value);
    printer_.Close();
    if (one_line) {
      out_->resize(start);
      printer_.Line(header + " " + value);
    }
  }

  void Print(const ConstantTensor& constant) {
    constexpr size_t kLineLength = 96;
    const DType type = function_.tensors[constant.tensor].dtype;
    const std::string_view bytes = *constant.bytes;
    std::string line = "constant " + Definition(constant.tensor) + " = [";
    for (size_t at = 0; at < bytes.size(); at += ByteSize(type)) {
      const std::string element = ElementText(type, bytes.substr(at, ByteSize(type)));
      if (at > 0) line += ',';
      if (line.size() + element.size() >= kLineLength) {
        printer_.Line(std::exchange(line, "  "));
      } else if (at > 0) {
        line += ' ';
      }
      line += element;
    }
    printer_.Line(line + "]");
  }

  void Print(const Stage& stage) {
    std::string header = Definition(stage.result);
    if (!stage.reduced.empty()) {
      absl::StrAppend(&header, " over [", printer_.List(stage.reduced), "]");
    }
    PrintWithValue(header + " =", {&stage.value, 1},
                   [](const std::vector<std::string>& texts) { return texts[0]; });
  }

  void Print(const Write& write) {
    std::string header = "write";
    Indices roots = write.indices;
    if (const std::optional<Scatter>& scatter = write.scatter) {
      header = absl::StrCat(scatter->repeatable ? "scatter " : "scatter unordered ",
                            std::string(Name(scatter->combiner)));
      if (!IsTrue(scatter->guard)) roots.push_back(scatter->guard);
    }
    absl::StrAppend(&header, " ", Label(write.source), " into ");
    absl::StrAppend(&header, Label(write.target), " at");
    PrintWithValue(header, roots, [&](std::vector<std::string> texts) {
      const std::string guard = texts.size() > write.indices.size() ? " if " + texts.back() : "";
      texts.resize(write.indices.size());
      return absl::StrCat("[", absl::StrJoin(texts, ", "), guard, "]");
    });
  }

  void Print(const Call& call) {
    std::string text = absl::StrCat("call ", Quoted(call.callee), "(", Uses(call.arguments), ")");
    if (!call.writes.empty()) absl::StrAppend(&text, " writes (", Uses(call.writes), ")");
    const auto define = [&](std::string* out, const Operand& result) {
      *out += Definition(result);
    };
    absl::StrAppend(&text, " -> (", absl::StrJoin(call.results, ", ", define), ")");
    printer_.Line(text);
  }

  void Print(const Require& require) {
    printer_.Line(
        absl::StrCat("require ", printer_.Text(require.condition), " ", Quoted(require.message)));
  }

  void Print(const Assertion& assertion) {
    printer_.Line(
        absl::StrCat("check ", Label(assertion.condition), " ", ToString(assertion.failure)));
  }

  const Function& function_;
  std::string* out_;
  ExprPrinter printer_;
  Labeller tensor_labels_{'@'};
  absl::flat_hash_map<TensorId, std::string> labels_;
};

}  // namespace

std::string ToString(const Failure& failure) {
  return std::string(Name(failure.kind)) + " " + Quoted(failure.message);
}

std::string ToString(const Function& function) {
  std::string text;
  FunctionPrinter(function, &text).Print();
  return text;
}

std::string ToString(const Module& module) {
  std::string text = absl::StrCat("kir ", kTextVersion, "\n");
  for (const Function& function : module.functions) {
    text += "\n";
    FunctionPrinter(function, &text).Print();
  }
  return text;
}

}  // namespace kiln
