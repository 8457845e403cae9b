#include "codegen/host/records.h"

#include <algorithm>
#include <array>
#include <limits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "codegen/support/abi_types.h"
#include "ir/expr/traverse.h"
#include "ir/text/print.h"

namespace kiln {
namespace {

// What a message shows of a name, and of the expression behind a failed requirement.
constexpr size_t kMaxNameBytes = 120;
constexpr size_t kMaxShownSymbols = 6;
constexpr int kMaxSearchedNodes = 64;

std::string InQuotes(std::string_view name) {
  return absl::StrCat("'", Abbreviated(name, kMaxNameBytes), "'");
}

std::string NameOfSymbol(Expr symbol) {
  return Abbreviated(symbol->pool->InfoOf(symbol).name, kMaxNameBytes);
}

stub::Value ScalarValue(DType type, stub::Word word, stub::Text label) {
  stub::Kind kind = IsFloat(type) ? stub::Kind::kFloat : stub::Kind::kInt;
  if (type == DType::kBool) kind = stub::Kind::kBool;
  return {.word = word, .label = label, .result = stub::kNoResult, .kind = kind};
}

stub::Binding BindingOf(Expr symbol) {
  constexpr int64_t kLowest = std::numeric_limits<int64_t>::min();
  const Facts facts = symbol->dtype == DType::kIndex ? symbol->facts : Facts{};
  return {.min = facts.min <= -Facts::kUnbounded ? kLowest : facts.min,
          .max = facts.max,
          .divisor = facts.divisor};
}

}  // namespace

Indices DimensionsOf(const Function& function, TensorId id) {
  const Tensor& tensor = function.tensors[id];
  if (tensor.opaque) return {};
  Indices dimensions = tensor.shape;
  const Indices strides = StridesOf(*function.pool, tensor);
  dimensions.insert(dimensions.end(), strides.begin(), strides.end());
  return dimensions;
}

StubRecords::StubRecords(const HostFunction& function, StubWords& words)
    : interface_(function.interface),
      words_(words),
      written_(function.written.begin(), function.written.end()) {
  for (size_t i = 0; i < interface_.results.size(); ++i) {
    if (const auto* id = std::get_if<TensorId>(&interface_.results[i])) {
      result_places_[*id] = static_cast<int32_t>(i);
    }
  }
  NeedScratch(stub::kRangeWords * (interface_.parameters.size() + interface_.results.size()));
}

StubRecords::Arrived StubRecords::Parameters() {
  std::vector<std::string> labels;
  for (const Operand& parameter : interface_.parameters) {
    const auto* id = std::get_if<TensorId>(&parameter);
    const std::string name =
        id != nullptr ? interface_.tensors[*id].name : NameOfSymbol(std::get<Expr>(parameter));
    labels.push_back(absl::StrCat("argument ", labels.size() + 1,
                                  name.empty() ? "" : " (" + InQuotes(name) + ")"));
  }
  return Arrive(interface_.parameters, labels);
}

StubRecords::Arrived StubRecords::ResultsOf(const Call& call) {
  std::vector<std::string> labels;
  for (size_t i = 1; i <= call.results.size(); ++i) {
    labels.push_back(absl::StrCat("result ", i, " of ", InQuotes(call.callee)));
  }
  return Arrive(call.results, labels);
}

stub::Record StubRecords::ParameterCheck(const Arrived& parameters) {
  std::vector<stub::Layout> results;
  for (const Operand& result : interface_.results) {
    const auto* id = std::get_if<TensorId>(&result);
    if (id != nullptr && words_.CanEvaluate(DimensionsOf(interface_, *id))) {
      results.push_back(LayoutOf(*id));
    }
  }
  return table_.Add(stub::CheckRecord{.values = parameters.incoming.values,
                                      .expectations = Expectations(parameters),
                                      .results = table_.AddList(results),
                                      .status = KILN_MISMATCH});
}

stub::Record StubRecords::ResultCheck(const Arrived& results) {
  return table_.Add(stub::CheckRecord{.values = results.incoming.values,
                                      .expectations = Expectations(results),
                                      .status = KILN_VALUE_ERROR});
}

stub::Record StubRecords::For(const Require& require, KilnStatus status) {
  std::vector<stub::RequireRecord::Shown> shown;
  int searched = 0;
  for (const Expr node :
       PostOrder({&require.condition, 1}, [&](Expr) { return ++searched > kMaxSearchedNodes; })) {
    if (node->op != Op::kSymbol || node->dtype != DType::kIndex) continue;
    const std::string name = NameOfSymbol(node);
    if (name.empty() || shown.size() == kMaxShownSymbols) continue;
    shown.push_back({.word = words_.WordOf(node), .name = table_.AddText(name)});
  }
  return table_.Add(stub::RequireRecord{.message = table_.AddText(require.message),
                                        .symbols = table_.AddList(shown),
                                        .status = status});
}

stub::Record StubRecords::For(const Allocate& allocate) {
  return table_.Add(
      stub::AllocateRecord{.layout = LayoutOf(allocate.tensor),
                           .purpose = allocate.scratch ? KILN_FOR_SCRATCH : KILN_FOR_TENSOR});
}

stub::Record StubRecords::For(const View& view) {
  return table_.Add(stub::ViewRecord{.layout = LayoutOf(view.tensor),
                                     .base = words_.SlotOf(view.base),
                                     .offset = words_.WordOf(view.offset)});
}

stub::Record StubRecords::For(const ConstantTensor& constant) {
  return table_.Add(LayoutOf(constant.tensor));
}

stub::Record StubRecords::For(const Launch& launch, stub::Record note) {
  static_assert(offsetof(stub::Slot, data) == 0, "a slot's first word is a kernel's argument");
  std::vector<stub::Word> arguments;
  arguments.reserve(launch.buffers.size() + launch.scalars.size());
  const size_t members = launch.kernel->members;
  for (size_t member = 0; member < members; ++member) {
    const auto own = [&](const auto& all) {
      return std::span(all).subspan(member * all.size() / members, all.size() / members);
    };
    for (const TensorId buffer : own(launch.buffers)) arguments.push_back(words_.SlotOf(buffer));
    for (const Expr scalar : own(launch.scalars)) arguments.push_back(words_.WordOf(scalar));
  }
  NeedScratch(arguments.size() + 1);  // and the fault record's address
  return table_.Add(
      stub::LaunchRecord{.note = note,
                         .arguments = table_.AddList(arguments),
                         .blocks = words_.WordOf(launch.blocks),
                         .threads = words_.WordOf(launch.threads),
                         .shared_bytes = static_cast<int32_t>(DynamicSharedBytes(*launch.kernel)),
                         .checks_indices = launch.kernel->checks_indices,
                         .dependent = launch.dependent});
}

stub::Record StubRecords::For(const Call& call, const Arrived& results, stub::Record note) {
  std::vector<stub::Value> arguments;
  arguments.reserve(call.arguments.size());
  for (const Operand& argument : call.arguments) arguments.push_back(Outgoing(argument, ""));
  NeedScratch(stub::kValueWords * (call.arguments.size() + call.results.size()));
  return table_.Add(stub::CallRecord{.note = note,
                                     .callee = table_.AddText(InQuotes(call.callee)),
                                     .arguments = table_.AddList(arguments),
                                     .results = results.incoming});
}

stub::Record StubRecords::NoteOf(std::string_view name, const Launch& launch) {
  // The passes add their scratch tensors after the function's own.
  TensorId stored = std::numeric_limits<TensorId>::max();
  const size_t count = launch.buffers.size() / launch.kernel->members;
  for (size_t i = 0; i < count; ++i) {
    if (launch.kernel->buffers[i].written) stored = std::min(stored, launch.buffers[i]);
  }
  // A name of any length takes the same room, so renaming a kernel moves nothing in the table.
  std::vector<char> padded(kMaxNameBytes);
  name.copy(padded.data(), padded.size() - 1);
  return table_.Add(
      stub::StepNote{.name = table_.AddList(padded).offset,
                     .tensor = std::cmp_less(stored, interface_.tensors.size()) ? stored : -1,
                     .bytes = table_.AddList(FormulaOf(launch.bytes))});
}

// Empty if it is too long, or has other operations.
std::vector<stub::Term> StubRecords::FormulaOf(Expr root) {
  constexpr std::array kOps = {Op::kConstant, Op::kSymbol,   Op::kAdd, Op::kSub,
                               Op::kMul,      Op::kFloorDiv, Op::kMin, Op::kMax};
  std::vector<stub::Term> terms;
  if (!root) return terms;
  size_t met = 0;
  const std::vector<Expr> nodes =
      PostOrder({&root, 1}, [&](Expr) { return ++met > stub::kMaxTerms; });
  if (met > stub::kMaxTerms) return {};
  for (const Expr node : nodes) {
    const auto op = std::ranges::find(kOps, node->op) - kOps.begin();
    const bool is_symbol = node->op == Op::kSymbol;
    if (op == std::ssize(kOps) || (is_symbol && !words_.IsBound(node))) return {};
    const auto place = [&](size_t operand) {
      if (node->operands.empty()) return int16_t{0};
      return static_cast<int16_t>(std::ranges::find(nodes, node[operand]) - nodes.begin());
    };
    terms.push_back({.number = is_symbol ? words_.WordOf(node) : node->payload,
                     .op = static_cast<stub::Term::Op>(op),
                     .left = place(0),
                     .right = place(1)});
  }
  return terms;
}

stub::List<stub::Value> StubRecords::Results() {
  std::vector<stub::Value> values;
  for (const Operand& result : interface_.results) {
    const auto place = static_cast<int32_t>(values.size());
    values.push_back(Outgoing(result, absl::StrCat("result ", place + 1)));
    values.back().result = place;
  }
  return table_.AddList(values);
}

const std::string& StubRecords::Finish(stub::Header header) {
  header.version = stub::kVersion;
  header.name = table_.AddText(Abbreviated(interface_.name, kMaxNameBytes));
  header.exact_layouts = interface_.exact_layouts ? 1 : 0;
  header.constants = table_.AddList(words_.constants());
  header.scratch = words_.NewWords(scratch_words_);
  header.word_count = words_.word_count();
  return table_.Finish(header);
}

stub::Value StubRecords::TensorValue(TensorId id, std::string_view label) {
  const Tensor& tensor = interface_.tensors[id];
  const auto place = result_places_.find(id);
  return {.word = words_.SlotOf(id),
          .label = table_.AddText(label),
          .result = place == result_places_.end() ? stub::kNoResult : place->second,
          .dtype = ToAbi(tensor.dtype),
          .rank = static_cast<uint8_t>(tensor.shape.size()),
          .exact = static_cast<uint8_t>(tensor.exact),
          .kind = tensor.opaque ? stub::Kind::kObject : stub::Kind::kTensor,
          .written = static_cast<uint8_t>(written_.contains(id))};
}

stub::Value StubRecords::Outgoing(const Operand& operand, std::string_view label) {
  if (const auto* id = std::get_if<TensorId>(&operand)) return TensorValue(*id, label);
  const Expr scalar = std::get<Expr>(operand);
  return ScalarValue(scalar->dtype, words_.WordOf(scalar), table_.AddText(label));
}

stub::Layout StubRecords::LayoutOf(TensorId id) {
  std::vector<stub::Word> dimensions;
  for (const Expr dimension : DimensionsOf(interface_, id)) {
    dimensions.push_back(words_.WordOf(dimension));
  }
  const auto place = result_places_.find(id);
  const std::string label = place == result_places_.end()
                                ? "an intermediate tensor"
                                : absl::StrCat("result ", place->second + 1);
  return {.tensor = TensorValue(id, label), .dimensions = table_.AddList(dimensions)};
}

StubRecords::Arrived StubRecords::Arrive(std::span<const Operand> operands,
                                         std::span<const std::string> labels) {
  Arrived arrived;
  std::vector<stub::Value> values;
  std::vector<stub::Binding> bindings;
  const auto declare = [&](Expr declared, stub::Place place, std::string_view part) {
    if (declared->op != Op::kSymbol || words_.IsBound(declared)) {
      arrived.expected.emplace_back(place, declared);
      return;
    }
    stub::Binding& binding = bindings.emplace_back(BindingOf(declared));
    binding.place = place;
    binding.symbol = words_.Bind(declared);
    binding.name = table_.AddText(part.empty() ? "" : NameOfSymbol(declared));
    origins_[declared] = std::string(part) + labels[place.value];
  };

  for (const Operand& operand : operands) {
    const auto value = static_cast<int32_t>(values.size());
    if (const auto* scalar = std::get_if<Expr>(&operand)) {
      values.push_back(
          ScalarValue((*scalar)->dtype, words_.NewWords(1), table_.AddText(labels[value])));
      declare(*scalar, {.value = value}, "");
      continue;
    }
    const TensorId id = std::get<TensorId>(operand);
    words_.MarkForeign(id);
    values.push_back(TensorValue(id, labels[value]));
    for (int32_t i = 0; i < values.back().rank; ++i) {
      declare(interface_.tensors[id].shape[i], {.value = value, .dimension = i},
              absl::StrCat("dimension ", i, " of "));
    }
  }
  // A symbol that is both an extent and a stride takes its value from the extent.
  for (int32_t value = 0; std::cmp_less(value, values.size()); ++value) {
    if (values[value].kind != stub::Kind::kTensor) continue;
    const Indices dimensions = DimensionsOf(interface_, std::get<TensorId>(operands[value]));
    const int32_t rank = values[value].rank;
    for (int32_t i = rank; i < 2 * rank; ++i) {
      declare(dimensions[i], {.value = value, .dimension = i}, "a stride of ");
    }
  }
  arrived.incoming = {.values = table_.AddList(values), .bindings = table_.AddList(bindings)};
  return arrived;
}

stub::List<stub::Expectation> StubRecords::Expectations(const Arrived& arrived) {
  std::vector<stub::Expectation> expectations;
  expectations.reserve(arrived.expected.size());
  for (const auto& [place, expected] : arrived.expected) {
    expectations.push_back({.place = place,
                            .expected = words_.WordOf(expected),
                            .origin = table_.AddText(OriginOf(expected))});
  }
  return table_.AddList(expectations);
}

std::string StubRecords::OriginOf(Expr expected) const {
  if (expected->op == Op::kConstant) return "";
  const auto origin = origins_.find(expected);
  if (origin == origins_.end()) return absl::StrCat(" (", ToString(expected), ")");
  const std::string name = NameOfSymbol(expected);
  return absl::StrCat(name.empty() ? "" : " (" + name + ")", ", as in ", origin->second);
}

void StubRecords::NeedScratch(size_t words) {
  scratch_words_ = std::max(scratch_words_, static_cast<int>(words));
}

}  // namespace kiln
