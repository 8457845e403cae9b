#include "ir/text/lex.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <utility>

#include "absl/strings/ascii.h"
#include "ir/expr/status.h"
#include "ir/text/print.h"

namespace kiln {
namespace {

using Kind = Token::Kind;

constexpr auto kInfixes = std::to_array<Infix>({
    {"==", Op::kEqual, 1},
    {"!=", Op::kNotEqual, 1},
    {"<", Op::kLess, 1},
    {"<=", Op::kLessEqual, 1},
    {"+", Op::kAdd, 2},
    {"-", Op::kSub, 2},
    {"*", Op::kMul, 3},
    {"/", Op::kDiv, 3},
});

constexpr auto kAccuracies =
    std::to_array<std::string_view>({"exact", "relaxed", "coarse", "summed"});

constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
constexpr std::string_view kNoBreakSpace = "\xc2\xa0";

bool IsLabelCharacter(char c) { return absl::ascii_isalnum(c) || c == '_'; }
bool IsWordCharacter(char c) { return IsLabelCharacter(c) || c == '.'; }
bool IsLineBreak(char c) { return c == '\n' || c == '\r'; }
bool IsContinuation(char c) { return (static_cast<unsigned char>(c) & 0xc0) == 0x80; }

size_t Span(std::string_view text, size_t from, bool (*belongs)(char)) {
  while (from < text.size() && belongs(text[from])) ++from;
  return from;
}

size_t NumberLength(std::string_view text) {
  const size_t length = Span(text, 0, IsWordCharacter);
  const bool signed_exponent = !text.starts_with("0x") && length < text.size() &&
                               absl::ascii_tolower(text[length - 1]) == 'e' &&
                               (text[length] == '+' || text[length] == '-');
  return signed_exponent ? Span(text, length + 1, IsWordCharacter) : length;
}

}  // namespace

const Infix* InfixFor(Op op) {
  const auto* found = std::ranges::find(kInfixes, op, &Infix::op);
  return found == kInfixes.end() ? nullptr : found;
}

const Infix* InfixNamed(std::string_view text) {
  const auto* found = std::ranges::find(kInfixes, text, &Infix::text);
  return found == kInfixes.end() ? nullptr : found;
}

std::string_view Name(Accuracy accuracy) { return kAccuracies[static_cast<size_t>(accuracy)]; }

std::optional<Accuracy> AccuracyNamed(std::string_view name) {
  const auto* found = std::ranges::find(kAccuracies, name);
  if (found == kAccuracies.end()) return std::nullopt;
  return static_cast<Accuracy>(found - kAccuracies.begin());
}

size_t Utf8Length(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text.front());
  if (lead < 0x80) return 1;
  if (lead < 0xc2 || lead > 0xf4) return 0;
  const size_t length = 2 + (lead >= 0xe0 ? 1 : 0) + (lead >= 0xf0 ? 1 : 0);
  if (Span(text.substr(0, length), 1, IsContinuation) != length) return 0;
  const auto second = static_cast<unsigned char>(text[1]);
  const bool overlong = (lead == 0xe0 && second < 0xa0) || (lead == 0xf0 && second < 0x90);
  const bool no_character = (lead == 0xed && second >= 0xa0) || (lead == 0xf4 && second >= 0x90);
  return overlong || no_character ? 0 : length;
}

Lexer::Lexer(std::string_view text) : text_(text) {
  while (text_.starts_with(kByteOrderMark)) text_.remove_prefix(kByteOrderMark.size());
  rest_ = text_;
  const bool wide = text_.starts_with("\xff\xfe") || text_.starts_with("\xfe\xff") ||
                    text_.substr(0, 2).find('\0') != std::string_view::npos;
  token_ = wide ? Cut(Kind::kInvalid, 1, "the text looks like UTF-16; save it as UTF-8") : Scan();
}

Token Lexer::Take() { return std::exchange(token_, Scan()); }

bool Lexer::Accept(std::string_view text) {
  if (!Sees(text)) return false;
  Take();
  return true;
}

absl::Status Lexer::Expect(std::string_view text) {
  return Accept(text) ? absl::OkStatus() : Expected("'" + std::string(text) + "'");
}

absl::Status Lexer::ErrorAt(std::string_view place, std::string_view message) const {
  int line = 1;
  int column = 1;
  char previous = 0;
  for (const char c : text_.substr(0, place.data() - text_.data())) {
    if (IsLineBreak(c)) {
      line += previous == '\r' && c == '\n' ? 0 : 1;
      column = 1;
    } else if (!IsContinuation(c)) {
      ++column;
    }
    previous = c;
  }
  return ValueError("line ", line, ", column ", column, ": ", std::string(message));
}

absl::Status Lexer::Expected(std::string_view what) const {
  constexpr size_t kLongestShown = 40;
  if (token_.kind == Kind::kInvalid) return ErrorAt(token_.text, token_.value);
  std::string found = Quoted(token_.text.substr(0, kLongestShown));
  if (token_.kind == Kind::kEnd) found = "the end of the text";
  if (token_.kind == Kind::kNewline) found = "the end of the line";
  if (token_.kind == Kind::kString) found = "a string";
  return ErrorAt(token_.text, "expected " + std::string(what) + ", found " + found);
}

void Lexer::SkipSpace() {
  while (!rest_.empty()) {
    const char c = rest_.front();
    if (c == '#' || rest_.starts_with("//")) {
      rest_.remove_prefix(std::min(rest_.find_first_of("\r\n"), rest_.size()));
    } else if (rest_.starts_with(kNoBreakSpace)) {
      rest_.remove_prefix(kNoBreakSpace.size());
    } else if (absl::ascii_isspace(c) && (!IsLineBreak(c) || open_brackets_ > 0)) {
      rest_.remove_prefix(1);
    } else {
      return;
    }
  }
}

Token Lexer::Cut(Kind kind, size_t length, std::string value) {
  Token token{kind, rest_.substr(0, length), std::move(value)};
  rest_.remove_prefix(token.text.size());
  return token;
}

Token Lexer::Scan() {
  SkipSpace();
  if (rest_.empty()) return Cut(Kind::kEnd, 0);
  const char c = rest_.front();
  if (IsLineBreak(c)) return Cut(Kind::kNewline, Span(rest_, 0, IsLineBreak));
  if (c == '"') return ScanString();
  if (absl::ascii_isdigit(c)) return Cut(Kind::kNumber, NumberLength(rest_));
  if (IsLabelCharacter(c)) return Cut(Kind::kWord, Span(rest_, 0, IsWordCharacter));
  if (c == '@' || c == '$' || c == '%') {
    const size_t length = Span(rest_, 1, IsLabelCharacter);
    if (length == 1) {
      return Cut(Kind::kInvalid, 1, std::string("expected letters or digits after ") + c);
    }
    if (c == '%') return Cut(Kind::kValue, length);
    return Cut(c == '@' ? Kind::kTensor : Kind::kSymbol, length);
  }
  for (const std::string_view pair : {"->", "==", "!=", "<="}) {
    if (rest_.starts_with(pair)) return Cut(Kind::kPunctuation, pair.size());
  }
  if (std::string_view("()[]{},:=<+-*/").find(c) != std::string_view::npos) {
    if (c == '(' || c == '[') ++open_brackets_;
    if (c == ')' || c == ']') --open_brackets_;
    return Cut(Kind::kPunctuation, 1);
  }
  const size_t length = std::max<size_t>(Utf8Length(rest_), 1);
  return Cut(Kind::kInvalid, length, "unexpected character " + Quoted(rest_.substr(0, length)));
}

Token Lexer::ScanString() {
  std::string value;
  for (size_t at = 1; at < rest_.size() && !IsLineBreak(rest_[at]);) {
    const char c = rest_[at++];
    if (c == '"') return Cut(Kind::kString, at, std::move(value));
    if (c != '\\') {
      value += c;
      continue;
    }
    const std::string_view escape = rest_.substr(at, 3);
    const char* end = escape.data() + escape.size();
    unsigned char byte = 0;
    if (escape.starts_with('"') || escape.starts_with('\\')) {
      value += rest_[at++];
    } else if (escape.size() == 3 && escape.front() == 'x' &&
               std::from_chars(&escape[1], end, byte, 16).ptr == end) {
      value += static_cast<char>(byte);
      at += escape.size();
    } else {
      rest_.remove_prefix(at - 1);
      return Cut(Kind::kInvalid, 1, R"(the escapes in a string are \", \\ and \xHH)");
    }
  }
  return Cut(Kind::kInvalid, 1, "this string has no closing quote on its line");
}

}  // namespace kiln
