#include "ir/text/parse.h"

#include <algorithm>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "ir/expr/reducer.h"
#include "ir/expr/status.h"
#include "ir/text/lex.h"
#include "ir/text/numbers.h"
#include "ir/text/parse_expr.h"
#include "ir/text/print.h"

namespace kiln {
namespace {

using Kind = Token::Kind;

void SkipBlankLines(Lexer& lexer) {
  while (lexer.Peek().kind == Kind::kNewline) lexer.Take();
}

absl::Status EndLine(Lexer& lexer) {
  const Kind kind = lexer.Peek().kind;
  if (kind != Kind::kNewline && kind != Kind::kEnd) return lexer.Expected("the end of the line");
  SkipBlankLines(lexer);
  return absl::OkStatus();
}

class FunctionParser {
 public:
  FunctionParser(Lexer& lexer, ModuleSize before)
      : lexer_(lexer), size_(before), exprs_(lexer, function_, size_) {}

  absl::StatusOr<Function> Parse(FunctionCheck check) {
    places_.push_back(lexer_.Peek().text);
    ++size_.operations;
    KILN_RETURN_IF_ERROR(exprs_.CheckSize());
    KILN_RETURN_IF_ERROR(lexer_.Expect("function"));
    KILN_ASSIGN_OR_RETURN(function_.name, ParseString("the function's name in double quotes"));
    function_.exact_layouts = lexer_.Accept("exact_layouts");
    SkipBlankLines(lexer_);
    KILN_RETURN_IF_ERROR(lexer_.Expect("{"));
    SkipBlankLines(lexer_);
    while (!lexer_.Sees("return")) {
      const size_t statements = function_.body.size();
      KILN_RETURN_IF_ERROR(ParseLine());
      if (function_.body.size() > statements) size_.Add(function_.body.back());
      KILN_RETURN_IF_ERROR(exprs_.CheckSize());
      KILN_RETURN_IF_ERROR(EndLine(lexer_));
    }
    KILN_RETURN_IF_ERROR(ParseReturn());
    KILN_RETURN_IF_ERROR(lexer_.Expect("}"));
    int culprit = -1;
    const absl::Status status = check(function_, culprit);
    if (!status.ok()) return lexer_.ErrorAt(places_[culprit + 1], std::string(status.message()));
    return std::move(function_);
  }

 private:
  absl::StatusOr<std::string> ParseString(std::string_view what) {
    if (lexer_.Peek().kind != Kind::kString) return lexer_.Expected(what);
    return lexer_.Take().value;
  }

  // What follows a label: the user's name if it is not the label's own, and a colon.
  absl::StatusOr<std::string> ParseName(std::string_view label) {
    std::string name(absl::ascii_isdigit(label[1]) ? "" : label.substr(1));
    if (lexer_.Peek().kind == Kind::kString) name = lexer_.Take().value;
    KILN_RETURN_IF_ERROR(lexer_.Expect(":"));
    return name;
  }

  absl::Status ParseLine() {
    const std::string_view place = lexer_.Peek().text;
    if (lexer_.Peek().kind == Kind::kValue) return exprs_.ParseNamedValue();
    if (lexer_.Accept("symbol")) return ParseSymbol();
    if (lexer_.Sees("parameter") || lexer_.Sees("constant")) {
      const std::string word(lexer_.Take().text);
      if (!function_.body.empty()) return lexer_.ErrorAt(place, word + "s come before statements");
      ++size_.operations;
      return word == "constant" ? ParseConstant() : ParseParameter();
    }
    places_.push_back(place);
    if (lexer_.Peek().kind == Kind::kTensor) return ParseStage();
    if (lexer_.Accept("write")) return ParseWrite(std::nullopt);
    if (lexer_.Accept("scatter")) return ParseScatter();
    if (lexer_.Accept("call")) return ParseCall();
    if (lexer_.Accept("require")) return ParseRequire();
    if (lexer_.Accept("check")) return ParseAssertion();
    return lexer_.Expected(
        "symbol, parameter, constant, a stage, write, scatter, call, require, check or return");
  }

  absl::Status ParseSymbol() {
    if (lexer_.Peek().kind != Kind::kSymbol) return lexer_.Expected("a symbol such as $n");
    const std::string_view label = lexer_.Take().text;
    SymbolInfo info;
    KILN_ASSIGN_OR_RETURN(info.name, ParseName(label));
    DType type = DType::kIndex;
    Facts facts;
    if (lexer_.Accept("size")) {
      facts = Facts::Size();
    } else {
      KILN_ASSIGN_OR_RETURN(type, exprs_.ParseType());
    }
    for (const auto& [word, field] : {std::pair("min", &facts.min), std::pair("max", &facts.max),
                                      std::pair("multiple", &facts.divisor)}) {
      if (type == DType::kIndex && lexer_.Accept(word)) {
        KILN_ASSIGN_OR_RETURN(*field, exprs_.ParseInteger());
      }
    }
    if (facts.min < -Facts::kUnbounded || facts.min > facts.max || facts.divisor < 1) {
      return lexer_.ErrorAt(label, "no value fits this min, max and multiple");
    }
    if (lexer_.Accept("hint")) {
      KILN_ASSIGN_OR_RETURN(info.hint, exprs_.ParseInteger());
    }
    return exprs_.Declare(label, function_.pool->NewSymbol(type, std::move(info), facts));
  }

  // Expressions are built on extents before the verifier sees them, so these rules come early.
  absl::StatusOr<Indices> ParseExtents() {
    const std::string_view place = lexer_.Peek().text;
    KILN_ASSIGN_OR_RETURN(Indices extents, exprs_.ParseBracketed());
    if (extents.size() > kMaxRank) {
      return lexer_.ErrorAt(
          place, absl::StrCat("rank ", extents.size(), " is above the limit of ", kMaxRank));
    }
    if (!std::ranges::all_of(extents,
                             [](Expr e) { return e->dtype == DType::kIndex && e->uniform; })) {
      return lexer_.ErrorAt(place, "extents and strides are indices made of constants and symbols");
    }
    return extents;
  }

  // @x "name": float32[...] strides [...]
  absl::StatusOr<TensorId> ParseTensorType(std::string_view label) {
    Tensor tensor;
    KILN_ASSIGN_OR_RETURN(tensor.name, ParseName(label));
    tensor.opaque = lexer_.Accept("opaque");
    if (!tensor.opaque) {
      KILN_ASSIGN_OR_RETURN(tensor.dtype, exprs_.ParseType());
      KILN_ASSIGN_OR_RETURN(tensor.shape, ParseExtents());
      if (lexer_.Accept("strides")) {
        KILN_ASSIGN_OR_RETURN(tensor.strides, ParseExtents());
      }
    }
    function_.tensors.push_back(std::move(tensor));
    return static_cast<TensorId>(function_.tensors.size() - 1);
  }

  absl::Status ParseDefinition(std::vector<Operand>& list) {
    if (lexer_.Peek().kind != Kind::kTensor) return ParseUse(list);
    const std::string_view label = lexer_.Take().text;
    KILN_ASSIGN_OR_RETURN(list.emplace_back(), ParseTensorType(label));
    return exprs_.Declare(label, list.back());
  }

  absl::Status ParseParameter() {
    KILN_RETURN_IF_ERROR(ParseDefinition(function_.parameters));
    if (const auto* id = std::get_if<TensorId>(&function_.parameters.back())) {
      function_.tensors[*id].exact = lexer_.Accept("exact");
    }
    return absl::OkStatus();
  }

  absl::Status ParseConstant() {
    if (lexer_.Peek().kind != Kind::kTensor) return lexer_.Expected("a tensor such as @x");
    const std::string_view label = lexer_.Take().text;
    KILN_ASSIGN_OR_RETURN(const TensorId id, ParseTensorType(label));
    const DType type = function_.tensors[id].dtype;
    KILN_RETURN_IF_ERROR(lexer_.Expect("="));
    KILN_RETURN_IF_ERROR(lexer_.Expect("["));
    std::string bytes;
    while (!lexer_.Accept("]")) {
      std::string text = lexer_.Accept("-") ? "-" : "";
      const std::optional<std::string> element = ReadElement(type, text.append(lexer_.Peek().text));
      if (!element) return lexer_.Expected("a value of type " + std::string(Name(type)));
      bytes += *element;
      lexer_.Take();
      if (!lexer_.Sees("]") && !lexer_.Accept(",")) return lexer_.Expected("',' or ']'");
    }
    function_.constants.push_back({id, std::make_shared<const std::string>(std::move(bytes))});
    return exprs_.Declare(label, id);
  }

  absl::Status ParseUse(std::vector<Operand>& list) {
    if (lexer_.Peek().kind == Kind::kTensor) {
      KILN_ASSIGN_OR_RETURN(list.emplace_back(), exprs_.ParseTensor());
    } else {
      KILN_ASSIGN_OR_RETURN(list.emplace_back(), exprs_.Parse());
    }
    return absl::OkStatus();
  }

  // A value over the axes of `domain`: alone, or in braces after lines that name its parts.
  absl::Status ParseOver(Indices domain, absl::FunctionRef<absl::Status()> value) {
    exprs_.Enter(std::move(domain));
    const bool braced = lexer_.Accept("{");
    if (braced) SkipBlankLines(lexer_);
    while (braced && NamesValue()) {
      KILN_RETURN_IF_ERROR(exprs_.ParseNamedValue());
      KILN_RETURN_IF_ERROR(EndLine(lexer_));
    }
    KILN_RETURN_IF_ERROR(value());
    exprs_.Leave();
    if (!braced) return absl::OkStatus();
    SkipBlankLines(lexer_);
    return lexer_.Expect("}");
  }

  bool NamesValue() const {
    Lexer ahead = lexer_;
    return ahead.Take().kind == Kind::kValue && ahead.Sees("=");
  }

  absl::Status ParseStage() {
    const std::string_view label = lexer_.Take().text;
    Stage stage{};
    KILN_ASSIGN_OR_RETURN(stage.result, ParseTensorType(label));
    if (lexer_.Accept("over")) {
      KILN_ASSIGN_OR_RETURN(stage.reduced, ParseExtents());
    }
    KILN_RETURN_IF_ERROR(lexer_.Expect("="));
    Indices domain = function_.tensors[stage.result].shape;
    domain.insert(domain.end(), stage.reduced.begin(), stage.reduced.end());
    KILN_RETURN_IF_ERROR(ParseOver(std::move(domain), [&] {
      KILN_ASSIGN_OR_RETURN(stage.value, exprs_.Parse());
      return absl::OkStatus();
    }));
    function_.body.emplace_back(stage);
    return exprs_.Declare(label, stage.result);
  }

  absl::Status ParseScatter() {
    const bool repeatable = !lexer_.Accept("unordered");
    const std::optional<Combiner> combiner = CombinerNamed(lexer_.Peek().text);
    if (!combiner) return lexer_.Expected("a combiner: replace, sum, product, min or max");
    lexer_.Take();
    return ParseWrite(Scatter{.combiner = *combiner, .repeatable = repeatable});
  }

  absl::Status ParseWrite(std::optional<Scatter> scatter) {
    Write write{.scatter = scatter};
    KILN_ASSIGN_OR_RETURN(write.source, exprs_.ParseTensor());
    KILN_RETURN_IF_ERROR(lexer_.Expect("into"));
    KILN_ASSIGN_OR_RETURN(write.target, exprs_.ParseTensor());
    KILN_RETURN_IF_ERROR(lexer_.Expect("at"));
    KILN_RETURN_IF_ERROR(ParseOver(function_.tensors[write.source].shape, [&] {
      KILN_ASSIGN_OR_RETURN(write.indices,
                            scatter ? exprs_.ParseGuardedIndices() : exprs_.ParseBracketed());
      if (write.scatter) {
        write.scatter->guard = write.indices.front();
        write.indices.erase(write.indices.begin());
      }
      return absl::OkStatus();
    }));
    function_.body.emplace_back(std::move(write));
    return absl::OkStatus();
  }

  absl::Status ParseParenthesized(absl::FunctionRef<absl::Status()> item) {
    KILN_RETURN_IF_ERROR(lexer_.Expect("("));
    return exprs_.ParseItems(")", item);
  }

  absl::Status ParseCall() {
    Call call;
    KILN_ASSIGN_OR_RETURN(call.callee, ParseString("the callee's name in double quotes"));
    KILN_RETURN_IF_ERROR(ParseParenthesized([&] { return ParseUse(call.arguments); }));
    if (lexer_.Accept("writes")) {
      KILN_RETURN_IF_ERROR(ParseParenthesized([&] {
        KILN_ASSIGN_OR_RETURN(call.writes.emplace_back(), exprs_.ParseTensor());
        return absl::OkStatus();
      }));
    }
    if (lexer_.Accept("->")) {
      KILN_RETURN_IF_ERROR(ParseParenthesized([&] { return ParseDefinition(call.results); }));
    }
    function_.body.emplace_back(std::move(call));
    return absl::OkStatus();
  }

  absl::Status ParseRequire() {
    Require require;
    KILN_ASSIGN_OR_RETURN(require.condition, exprs_.Parse());
    KILN_ASSIGN_OR_RETURN(require.message, ParseString("a message in double quotes"));
    function_.body.emplace_back(std::move(require));
    return absl::OkStatus();
  }

  absl::Status ParseAssertion() {
    Assertion assertion{};
    KILN_ASSIGN_OR_RETURN(assertion.condition, exprs_.ParseTensor());
    const std::optional<ErrorKind> kind = ErrorKindNamed(lexer_.Peek().text);
    if (!kind) return lexer_.Expected("a kind of error: index, value or runtime");
    lexer_.Take();
    assertion.failure.kind = *kind;
    KILN_ASSIGN_OR_RETURN(assertion.failure.message, ParseString("a message in double quotes"));
    function_.body.emplace_back(std::move(assertion));
    return absl::OkStatus();
  }

  absl::Status ParseReturn() {
    places_.push_back(lexer_.Take().text);
    if (lexer_.Peek().kind != Kind::kNewline && !lexer_.Sees("}")) {
      do {
        ++size_.operations;
        KILN_RETURN_IF_ERROR(ParseUse(function_.results));
        KILN_RETURN_IF_ERROR(exprs_.CheckSize());
      } while (lexer_.Accept(","));
    }
    SkipBlankLines(lexer_);
    return absl::OkStatus();
  }

  Lexer& lexer_;
  Function function_;
  ModuleSize size_;
  ExprParser exprs_;
  std::vector<std::string_view> places_;  // of the header, each statement and the return
};

absl::Status ParseVersion(Lexer& lexer) {
  const std::string version = absl::StrCat(kTextVersion);
  SkipBlankLines(lexer);
  if (!lexer.Accept("kir")) return lexer.Expected("the format's version, 'kir " + version + "'");
  if (lexer.Peek().kind != Kind::kNumber) return lexer.Expected("a version number");
  const std::string_view found = lexer.Take().text;
  if (found != version) {
    return lexer.ErrorAt(found, absl::StrCat("this text has version ", std::string(found),
                                             ", but this Kiln reads version ", version));
  }
  return EndLine(lexer);
}

}  // namespace

absl::StatusOr<Module> ParseModule(std::string_view text, FunctionCheck check) {
  if (text.size() > kMaxTextBytes) {
    return ValueError("line 1, column 1: the text is above the limit of ", kMaxTextBytes >> 20,
                      " MiB");
  }
  Lexer lexer(text);
  KILN_RETURN_IF_ERROR(ParseVersion(lexer));
  Module module;
  ModuleSize size;
  absl::flat_hash_set<std::string> names;
  while (lexer.Peek().kind != Kind::kEnd) {
    const std::string_view place = lexer.Peek().text;
    KILN_ASSIGN_OR_RETURN(Function function, FunctionParser(lexer, size).Parse(check));
    size.Add(function);
    if (!names.insert(function.name).second) {
      return lexer.ErrorAt(place, "function " + Quoted(function.name) + " is defined twice");
    }
    module.functions.push_back(std::move(function));
    KILN_RETURN_IF_ERROR(EndLine(lexer));
  }
  return module;
}

}  // namespace kiln
