#include "passes/schedule/schedule.h"

#include <algorithm>
#include <stdexcept>

#include "absl/strings/str_cat.h"
#include "ir/expr/overloaded.h"
#include "ir/expr/reducer.h"
#include "ir/expr/traverse.h"

namespace kiln {
namespace {

constexpr size_t kOperationsInName = 4;

std::string NameOf(const Kernel& kernel, std::string_view template_name) {
  std::vector<std::pair<int, std::string_view>> operations;
  for (Expr node : PostOrder(kernel.Roots())) {
    const bool reduces = node->op == Op::kReduce || node->op == Op::kScan;
    const OpInfo& info = Info(node->op);
    if (!reduces && (node->uniform || node->dtype == DType::kIndex || node->dtype == DType::kBool ||
                     info.typing == OpTyping::kSpecial)) {
      continue;
    }
    const std::pair operation =
        reduces ? std::pair(1000, Name(ReducerOf(node))) : std::pair(info.cost, info.name);
    if (std::ranges::count(operations, operation) == 0) operations.push_back(operation);
  }
  std::ranges::sort(operations, std::greater());
  operations.resize(std::min(operations.size(), kOperationsInName));
  std::string name(template_name);
  for (const auto& [cost, operation] : operations) name.append("_").append(operation);
  return operations.empty() ? name + "_copy" : name;
}

// Calls `use.operator()<Record, kIndex>(problem)` for the first template from `kIndex` on that
// matches.
template <size_t kIndex = 1>
auto WithTemplate(const Kernel& kernel, const Target& target, KernelFeatures features,
                  const auto& use) {
  using Record = std::variant_alternative_t<kIndex, Schedule>;
  static_assert(Template<Record>);
  std::optional<LaneLayout> layout;
  if ((Record::kInfo.processor == Processor::kGpu) == target.is_gpu())
    layout = Record::kInfo.match(kernel, features);
  if (layout)
    return use.template operator()<Record, kIndex>(
        {kernel, target, std::move(features), *std::move(layout)});
  if constexpr (kIndex + 1 < std::variant_size_v<Schedule>) {
    return WithTemplate<kIndex + 1>(kernel, target, std::move(features), use);
  }
  throw std::logic_error("no template matches a kernel");
}

struct Chooser {
  Coverage coverage;

  template <typename Record, size_t kIndex>
  std::vector<Choice<Schedule>> operator()(const Problem& problem) const {
    std::vector<Choice<Schedule>> choices;
    if constexpr (requires { Record::Yields(problem); }) {
      const Expr yields = Record::Yields(problem);
      if (coverage == Coverage::kAllSizes && !IsFalse(yields)) {
        choices = WithTemplate<kIndex + 1>(problem.kernel, problem.target, problem.features, *this);
        for (Choice<Schedule>& choice : choices) choice.when = And(yields, choice.when);
      }
    }
    for (const auto& [when, chosen] : Record::Choose(problem, coverage)) {
      choices.push_back(
          {when, std::visit([](const auto& record) { return Schedule(record); }, chosen)});
    }
    return choices;
  }
};

}  // namespace

Problem MatchTemplate(const Kernel& kernel, const Target& target) {
  return WithTemplate(kernel, target, FeaturesOf(kernel),
                      []<typename, size_t>(Problem problem) { return problem; });
}

std::vector<Choice<Schedule>> ChooseSchedules(const Kernel& kernel, const Target& target,
                                              Coverage coverage) {
  return WithTemplate(kernel, target, FeaturesOf(kernel), Chooser{coverage});
}

int Overhang(const Schedule& schedule) {
  const auto overhang = [](const auto& record) {
    if constexpr (requires { record.Overhang(); }) return record.Overhang();
    return 0;
  };
  return std::visit(overhang, schedule);
}

std::optional<SplitKernel> Split(const Kernel& kernel, const Schedule& schedule) {
  const auto split = [&](const auto& record) -> std::optional<SplitKernel> {
    if constexpr (requires { record.Split(kernel); }) return record.Split(kernel);
    return std::nullopt;
  };
  return std::visit(split, schedule);
}

Schedule OfPart(const Schedule& schedule, size_t part) {
  const auto of_part = [&](const auto& record) -> Schedule {
    if constexpr (requires { record.OfPart(part); }) return record.OfPart(part);
    return record;
  };
  return std::visit(of_part, schedule);
}

Lowered Lower(const Kernel& kernel, const Schedule& schedule, const Target& target) {
  const Overloaded lower{[](const ReductionSplit&) -> Lowered {
                           throw std::logic_error("a split kernel has no loops of its own");
                         },
                         [&]<Template Record>(const Record& record) {
                           Lowered lowered = record.Lower(kernel, target);
                           lowered.function.name = NameOf(kernel, Record::kInfo.name);
                           lowered.function.schedule = absl::StrCat(std::string(Record::kInfo.name),
                                                                    " ", record.Describe());
                           return lowered;
                         }};
  return std::visit(lower, schedule);
}

}  // namespace kiln
