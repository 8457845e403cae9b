#include "ir/text/print.h"

#include <bit>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "ir/expr/attention.h"
#include "ir/expr/build.h"
#include "ir/expr/reducer.h"
#include "ir/expr/traverse.h"
#include "ir/text/lex.h"
#include "ir/text/numbers.h"

namespace kiln {
namespace {

// Longer text gets a line of its own, which bounds both the size of the output and its nesting.
constexpr size_t kLongestInline = 64;
// Indices and loads up to this length read better repeated than named.
constexpr size_t kLongestRepeated = 20;

std::string ConstantText(Expr constant, bool typed) {
  const DType type = constant->dtype;
  if (type == DType::kBool) return constant->payload != 0 ? "true" : "false";
  std::string text = IsFloat(type)      ? FloatText(type, std::bit_cast<double>(constant->payload))
                     : IsUnsigned(type) ? absl::StrCat(static_cast<uint64_t>(constant->payload))
                                        : absl::StrCat(constant->payload);
  if (typed && type != DType::kIndex) absl::StrAppend(&text, ":", std::string(Name(type)));
  return text;
}

std::string CallName(Expr node) {
  std::string name(node->op == Op::kCast ? Name(node->dtype) : Info(node->op).name);
  if (node->op == Op::kBitcast) name.append(".").append(Name(node->dtype));
  if (node->op == Op::kCheck) absl::StrAppend(&name, ".", node->payload);
  if (node->op == Op::kReduce || node->op == Op::kScan)
    name.append(".").append(Name(ReducerOf(node)));
  if (node->op == Op::kSort) absl::StrAppend(&name, ".", KeyBitsOf(node));
  if (node->op == Op::kAttend && node->payload == kLinearAttention) name.append(".linear");
  if (node->op == Op::kDot && node->payload != 0) absl::StrAppend(&name, ".", node->payload);
  if (node->op == Op::kUpdate) name.append(".").append(Name(CombinerOf(node)));
  if (node->accuracy != Accuracy::kExact) name.append(".").append(Name(node->accuracy));
  return name;
}

}  // namespace

std::string Quoted(std::string_view text) {
  std::string quoted = "\"";
  while (!text.empty()) {
    const size_t length = Utf8Length(text);
    const auto byte = static_cast<unsigned char>(text.front());
    if (length == 0 || byte < 0x20 || byte == 0x7f) {
      absl::StrAppendFormat(&quoted, "\\x%02x", byte);
    } else {
      if (byte == '"' || byte == '\\') quoted += '\\';
      quoted += text.substr(0, length);
    }
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return quoted + '"';
}

std::string ToString(Expr expr) { return ExprPrinter(nullptr).Text(expr); }

std::string ShapeToString(std::span<const Expr> shape) {
  return absl::StrCat("(", ExprPrinter(nullptr).List(shape), shape.size() == 1 ? ",)" : ")");
}

std::string TypeToString(Expr leaf) {
  std::string text(Name(leaf->dtype));
  if (leaf->lanes > 1) absl::StrAppend(&text, " x", int{leaf->lanes});
  if (leaf->dtype != DType::kIndex) return text;
  const Facts& facts = leaf->facts;
  const bool is_size = leaf->lanes == 1 && facts.min >= 0 && facts.max == Facts::kMaxSize;
  const Facts implied = is_size ? Facts::Size() : Facts();
  if (is_size) text = "size";
  if (facts.min != implied.min) absl::StrAppend(&text, " min ", facts.min);
  if (facts.max != implied.max) absl::StrAppend(&text, " max ", facts.max);
  if (facts.divisor != 1) absl::StrAppend(&text, " multiple ", facts.divisor);
  return text;
}

ExprPrinter::ExprPrinter(std::string* out, std::function<std::string(int)> source_name)
    : out_(out), source_name_(std::move(source_name)), scopes_(1) {
  if (!source_name_) source_name_ = [](int source) { return absl::StrCat("@", source); };
}

std::string ExprPrinter::Text(Expr root) { return std::move(Texts({&root, 1}).front()); }

std::vector<std::string> ExprPrinter::Texts(std::span<const Expr> roots) {
  // An axis is printed without its extent.
  const std::vector<Expr> nodes =
      PostOrder(roots, [&](Expr node) { return node->op == Op::kAxis || known_.contains(node); });
  absl::flat_hash_map<Expr, int> uses;
  for (const Expr root : roots) ++uses[root];
  for (const Expr node : nodes) {
    for (const Expr operand : node->operands) ++uses[operand];
  }
  for (const Expr node : nodes) {
    Known known = Format(node);
    if (!node->operands.empty()) {
      const bool is_access = node->dtype == DType::kIndex || node->op == Op::kLoad;
      const bool repeatable =
          out_ == nullptr || (is_access && known.text.size() <= kLongestRepeated);
      if (known.text.size() > kLongestInline || (uses[node] > 1 && !repeatable)) {
        known = NewLine(known.text);
      }
    }
    Remember(node, std::move(known));
  }
  std::vector<std::string> texts;
  texts.reserve(roots.size());
  for (const Expr root : roots) texts.push_back(TextOf(root, 0));
  return texts;
}

std::string ExprPrinter::List(std::span<const Expr> roots) {
  return absl::StrJoin(Texts(roots), ", ");
}

std::string ExprPrinter::Define(Expr root) {
  const std::string text = Text(root);
  const bool named = text.find_first_of(" ([") == std::string::npos;
  if (!named) Remember(root, NewLine(text));
  return TextOf(root, 0);
}

void ExprPrinter::SetName(Expr expr, std::string name) {
  Remember(expr, {std::move(name), kAtomPrecedence});
}

void ExprPrinter::Line(std::string_view text) {
  out_->append(2 * (scopes_.size() - 1), ' ').append(text).append("\n");
}

void ExprPrinter::Open(std::string_view header) {
  Line(std::string(header) + " {");
  scopes_.emplace_back();
}

void ExprPrinter::Close() {
  for (const Expr node : scopes_.back()) known_.erase(node);
  scopes_.pop_back();
  Line("}");
}

void ExprPrinter::Remember(Expr node, Known known) {
  known_[node] = std::move(known);
  if (!node->operands.empty()) scopes_.back().push_back(node);
}

std::string ExprPrinter::TextOf(Expr node, int precedence) const {
  const auto found = known_.find(node);
  if (found == known_.end()) return absl::StrCat("i", node->payload);
  const Known& known = found->second;
  return known.precedence < precedence ? absl::StrCat("(", known.text, ")") : known.text;
}

ExprPrinter::Known ExprPrinter::NewLine(std::string_view text) {
  if (out_ == nullptr) return {"...", kAtomPrecedence};
  std::string name = absl::StrCat("%", lines_++);
  Line(absl::StrCat(name, " = ", std::string(text)));
  return {std::move(name), kAtomPrecedence};
}

ExprPrinter::Known ExprPrinter::Format(Expr node) {
  const Infix* infix = node->accuracy == Accuracy::kExact ? InfixFor(node->op) : nullptr;
  if (infix == nullptr) return {FormatAtom(node), kAtomPrecedence};
  const int left = infix->precedence + (node->dtype == DType::kBool ? 1 : 0);
  return {absl::StrCat(TextOf(node[0], left), " ", std::string(infix->text), " ",
                       TextOf(node[1], infix->precedence + 1)),
          infix->precedence};
}

std::string ExprPrinter::FormatAtom(Expr node) {
  const auto join = [&](std::span<const Expr> operands) {
    return absl::StrJoin(operands, ", ",
                         [&](std::string* out, Expr operand) { *out += TextOf(operand, 0); });
  };
  const auto source = static_cast<int>(node->payload);
  switch (node->op) {
    case Op::kConstant:
      return ConstantText(node, /*typed=*/out_ != nullptr);
    case Op::kSymbol:
      if (out_ == nullptr && !node->pool->InfoOf(node).name.empty()) {
        return node->pool->InfoOf(node).name;
      }
      return absl::StrCat("$", symbols_++);
    case Op::kVariable:
      return absl::StrCat("v", variables_++);
    case Op::kLoad:
      return absl::StrCat(source_name_(source), "[", join(node->operands.subspan(1)),
                          IsTrue(node[0]) ? "" : " if " + TextOf(node[0], 0), "]");
    case Op::kReduce:
    case Op::kScan:
    case Op::kSort:
    case Op::kAttend:
      return absl::StrCat(CallName(node), "(", join(node->operands), ")",
                          ElementOf(node).size() > 1 ? absl::StrCat("[", PartOf(node), "]") : "");
    case Op::kLane:
      return absl::StrCat("lane(", int{node->lanes}, ")");
    case Op::kExtractLane:
    case Op::kSwapLanes:
    case Op::kShiftLanes:
    case Op::kTranspose:
    case Op::kShuffle:
    case Op::kMatch:
    case Op::kTileProduct:
    case Op::kWidenBytes:
      return absl::StrCat(CallName(node), "(", join(node->operands), ", ", node->payload, ")");
    case Op::kStride:
      return absl::StrCat("stride(", source_name_(StrideTensor(node)), ", ", StrideDimension(node),
                          ")");
    case Op::kAddress:
      return absl::StrCat("address(", source_name_(source), ")");
    default:
      return absl::StrCat(CallName(node), "(", join(node->operands), ")");
  }
}

}  // namespace kiln
