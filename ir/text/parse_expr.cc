#include "ir/text/parse_expr.h"

#include <algorithm>
#include <optional>
#include <string>
#include <utility>

#include "ir/expr/attention.h"
#include "ir/expr/build.h"
#include "ir/expr/reducer.h"
#include "ir/expr/status.h"
#include "ir/expr/typing.h"
#include "ir/text/numbers.h"
#include "ir/text/parse.h"

namespace kiln {
namespace {

using Kind = Token::Kind;

// Splits the next part off "reduce.sum.relaxed".
std::string_view TakePart(std::string_view& word) {
  const std::string_view part = word.substr(0, word.find('.'));
  word.remove_prefix(std::min(part.size() + 1, word.size()));
  return part;
}

}  // namespace

absl::Status ExprParser::CheckSize(size_t more_operations) const {
  ModuleSize size = size_;
  size.operations += static_cast<int64_t>(more_operations);
  size.expressions += static_cast<int64_t>(std::max(function_.pool->size(), labels_.size()));
  const absl::Status status = size.Check();
  return status.ok() ? status : lexer_.ErrorAt(lexer_.Peek().text, std::string(status.message()));
}

absl::Status ExprParser::ParseItems(std::string_view close,
                                    absl::FunctionRef<absl::Status()> item) {
  for (size_t count = 0; !lexer_.Accept(close); ++count) {
    KILN_RETURN_IF_ERROR(CheckSize(count));
    KILN_RETURN_IF_ERROR(item());
    if (!lexer_.Sees(close) && !lexer_.Accept(",")) {
      return lexer_.Expected("',' or '" + std::string(close) + "'");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Indices> ExprParser::ParseBracketed() {
  KILN_RETURN_IF_ERROR(lexer_.Expect("["));
  Indices items;
  KILN_RETURN_IF_ERROR(ParseItems("]", [&] {
    KILN_ASSIGN_OR_RETURN(items.emplace_back(), Parse());
    return absl::OkStatus();
  }));
  return items;
}

absl::StatusOr<int64_t> ExprParser::ParseInteger() {
  const std::string sign = lexer_.Accept("-") ? "-" : "";
  const std::optional<int64_t> value = ParseNumber<int64_t>(sign + std::string(lexer_.Peek().text));
  if (!value) return lexer_.Expected("a 64-bit integer");
  lexer_.Take();
  return *value;
}

absl::StatusOr<DType> ExprParser::ParseType() {
  const std::optional<DType> type = DTypeNamed(lexer_.Peek().text);
  if (!type) return lexer_.Expected("a type such as float32");
  lexer_.Take();
  return *type;
}

absl::StatusOr<Operand> ExprParser::TakeLabel() {
  const std::string_view label = lexer_.Take().text;
  const auto found = labels_.find(label);
  if (found == labels_.end()) return lexer_.ErrorAt(label, std::string(label) + " is not defined");
  return found->second;
}

absl::StatusOr<TensorId> ExprParser::ParseTensor() {
  if (lexer_.Peek().kind != Kind::kTensor) return lexer_.Expected("a tensor such as @x");
  KILN_ASSIGN_OR_RETURN(const Operand tensor, TakeLabel());
  return std::get<TensorId>(tensor);
}

absl::Status ExprParser::ParseNamedValue() {
  const std::string_view label = lexer_.Take().text;
  KILN_RETURN_IF_ERROR(lexer_.Expect("="));
  KILN_ASSIGN_OR_RETURN(const Expr value, Parse());
  KILN_RETURN_IF_ERROR(CheckSize());
  local_labels_.push_back(label);
  return Declare(label, value);
}

absl::Status ExprParser::Declare(std::string_view label, Operand meaning) {
  if (labels_.emplace(label, meaning).second) return absl::OkStatus();
  return lexer_.ErrorAt(label, std::string(label) + " is defined twice");
}

void ExprParser::Enter(Indices domain) {
  domain_ = std::move(domain);
  local_labels_.clear();
}

void ExprParser::Leave() {
  domain_.clear();
  for (const std::string_view label : local_labels_) labels_.erase(label);
}

absl::StatusOr<Expr> ExprParser::Make(std::string_view place, Op op, DType type,
                                      const Indices& operands, int64_t payload, Accuracy accuracy) {
  if (const absl::Status status = VerifyTyping(op, type, operands, payload); !status.ok()) {
    const auto is_bare = [](Expr e) { return e->dtype == DType::kIndex && IntegerOf(e); };
    const char* advice = std::ranges::any_of(operands, is_bare)
                             ? "; a bare number is an index, and others are written as 2:float32"
                             : "";
    return lexer_.ErrorAt(place, absl::StrCat(status.message(), advice));
  }
  KILN_RETURN_IF_ERROR(CheckSize());
  return function_.pool->Intern(op, type, operands, payload, accuracy);
}

// Operators wait on a list of their own, so that each level of nesting takes little of the stack.
absl::StatusOr<Expr> ExprParser::Parse() {
  if (depth_ == kMaxTextNesting) return TooDeep();
  std::vector<Pending> pending;
  while (true) {
    ++depth_;
    absl::StatusOr<Expr> right = ParseAtom();
    --depth_;
    const Infix* next = InfixNamed(lexer_.Peek().text);
    while (right.ok() && !pending.empty() &&
           (next == nullptr || pending.back().infix->precedence >= next->precedence)) {
      right = Finish(pending.back(), *right);
      pending.pop_back();
    }
    if (!right.ok() || next == nullptr) return right;
    pending.push_back({*right, next, lexer_.Take().text});
  }
}

absl::StatusOr<Expr> ExprParser::Finish(const Pending& pending, Expr right) {
  const Indices operands = {pending.left, right};
  const Op op = pending.infix->op;
  return Make(pending.place, op, ResultType(op, operands).value_or(pending.left->dtype), operands);
}

absl::Status ExprParser::TooDeep() const {
  return lexer_.ErrorAt(lexer_.Peek().text,
                        absl::StrCat("expressions nest at most ", kMaxTextNesting,
                                     " deep; name the parts, as in %0 = ..."));
}

absl::StatusOr<Expr> ExprParser::ParseAtom() {
  const Kind kind = lexer_.Peek().kind;
  if (kind == Kind::kNumber || lexer_.Sees("-") || lexer_.Sees("inf") || lexer_.Sees("nan")) {
    return ParseConstant();
  }
  if (kind == Kind::kTensor) return ParseLoad();
  if (kind == Kind::kWord) return ParseWord();
  if (kind == Kind::kSymbol || kind == Kind::kValue) {
    KILN_ASSIGN_OR_RETURN(const Operand value, TakeLabel());
    return std::get<Expr>(value);
  }
  if (!lexer_.Accept("(")) return lexer_.Expected("an expression");
  KILN_ASSIGN_OR_RETURN(const Expr inner, Parse());
  KILN_RETURN_IF_ERROR(lexer_.Expect(")"));
  return inner;
}

absl::StatusOr<Expr> ExprParser::ParseConstant() {
  const std::string_view place = lexer_.Peek().text;
  std::string text = lexer_.Accept("-") ? "-" : "";
  if (lexer_.Peek().kind != Kind::kNumber && !lexer_.Sees("inf") && !lexer_.Sees("nan")) {
    return lexer_.Expected("a number (negation is written neg(x))");
  }
  text += lexer_.Take().text;
  DType type = DType::kIndex;
  if (lexer_.Accept(":")) {
    KILN_ASSIGN_OR_RETURN(type, ParseType());
  }
  if (IsFloat(type)) {
    if (const auto value = ReadFloat(text)) return function_.pool->Float(type, *value);
  } else if (const auto value = ReadInteger(type, text)) {
    return function_.pool->Integer(type, *value);
  }
  return lexer_.ErrorAt(
      place, absl::StrCat(text, " is not a value of type ", std::string(Name(type)),
                          type == DType::kIndex ? "; give it a type, as in 0.5:float32" : ""));
}

absl::StatusOr<Expr> ExprParser::ParseLoad() {
  const std::string_view place = lexer_.Peek().text;
  KILN_ASSIGN_OR_RETURN(const TensorId source, ParseTensor());
  KILN_ASSIGN_OR_RETURN(const Indices operands, ParseGuardedIndices());
  return Make(place, Op::kLoad, function_.tensors[source].dtype, operands, source);
}

absl::StatusOr<Indices> ExprParser::ParseGuardedIndices() {
  const std::string_view place = lexer_.Peek().text;
  KILN_RETURN_IF_ERROR(lexer_.Expect("["));
  Indices operands = {function_.pool->Bool(true)};
  while (!lexer_.Sees("]") && !lexer_.Sees("if")) {
    if (operands.size() > 1 && !lexer_.Accept(",")) return lexer_.Expected("',' or ']'");
    if (operands.size() > kMaxRank) {
      return lexer_.ErrorAt(place, absl::StrCat("an access has more than ", kMaxRank,
                                                " indices, which is the limit of a rank"));
    }
    KILN_ASSIGN_OR_RETURN(operands.emplace_back(), Parse());
  }
  if (lexer_.Accept("if")) {
    KILN_ASSIGN_OR_RETURN(operands.front(), Parse());
  }
  KILN_RETURN_IF_ERROR(lexer_.Expect("]"));
  return operands;
}

absl::StatusOr<Expr> ExprParser::ParseWord() {
  const std::string_view word = lexer_.Take().text;
  if (word == "true" || word == "false") return function_.pool->Bool(word == "true");
  const auto position = word.starts_with('i') ? ParseNumber<size_t>(word.substr(1)) : std::nullopt;
  if (!position) return ParseOperation(word);
  if (*position >= domain_.size()) {
    return lexer_.ErrorAt(word, absl::StrCat("there is no axis ", std::string(word),
                                             ": the number of axes here is ", domain_.size()));
  }
  return Axis(static_cast<int>(*position), domain_[*position]);
}

absl::StatusOr<Expr> ExprParser::ParseOperation(std::string_view word) {
  std::string_view rest = word;
  const std::string_view head = TakePart(rest);
  std::optional<DType> type = DTypeNamed(head);
  const std::optional<Op> op = type ? Op::kCast : OpNamed(head);
  if (op == Op::kBitcast) type = DTypeNamed(TakePart(rest));
  if (op == Op::kCheckIndex) type = DType::kIndex;
  std::optional<int64_t> variety;  // a reducer, or the bits of a sort's keys
  if (op == Op::kSort) variety = ParseNumber<uint8_t>(TakePart(rest));
  if (op == Op::kAttend) {
    std::string_view after = rest;
    const bool is_linear = TakePart(after) == "linear";
    if (is_linear) rest = after;
    variety = is_linear ? kLinearAttention >> 8 : 0;
  }
  const bool takes_second_depth = op == Op::kDot && rest == "1";
  if (takes_second_depth) rest = {};
  if (op == Op::kReduce || op == Op::kScan) {
    if (const auto reducer = ReducerNamed(TakePart(rest))) variety = static_cast<int64_t>(*reducer);
  }
  const auto accuracy = rest.empty() ? Accuracy::kExact : AccuracyNamed(rest);
  if (!op || !accuracy ||
      (Info(*op).typing == OpTyping::kSpecial && op != Op::kSelect && op != Op::kDot && !type &&
       !variety)) {
    return lexer_.ErrorAt(word, "there is no operation " + std::string(word));
  }
  KILN_RETURN_IF_ERROR(lexer_.Expect("("));
  Indices operands;
  KILN_RETURN_IF_ERROR(ParseItems(")", [&] {
    KILN_ASSIGN_OR_RETURN(operands.emplace_back(), Parse());
    return absl::OkStatus();
  }));
  int64_t payload = takes_second_depth ? 1 : 0;
  const size_t before_state = op == Op::kScan ? 2 : 0;
  if (variety && operands.size() > before_state) {
    const std::span<const Expr> state = std::span(operands).subspan(before_state);
    int64_t part = 0;
    if (state.size() > 1) {
      KILN_RETURN_IF_ERROR(lexer_.Expect("["));
      KILN_ASSIGN_OR_RETURN(part, ParseInteger());
      KILN_RETURN_IF_ERROR(lexer_.Expect("]"));
    }
    if (part < 0 || std::cmp_greater_equal(part, state.size())) {
      return lexer_.ErrorAt(word, absl::StrCat("the state has no part ", part));
    }
    // A sort takes a rank and a key, and gives a key and a position.
    type = state[op == Op::kSort ? state.size() - 1 - part : part]->dtype;
    if (op == Op::kAttend) type = state[0]->dtype;
    payload = *variety << 8 | part;
  }
  if (op == Op::kDot && !operands.empty()) type = operands[0]->dtype;
  if (!type && std::cmp_equal(Info(*op).arity, operands.size())) type = ResultType(*op, operands);
  return Make(word, *op, type.value_or(DType::kBool), operands, payload, *accuracy);
}

}  // namespace kiln
