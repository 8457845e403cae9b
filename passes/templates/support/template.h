// What a template is: a way to deal out the iterations of one kind of kernel to blocks, threads and
// lanes. It has a record, its schedule, for each kind of device that it serves.
#pragma once

#include <concepts>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "ir/expr/build.h"
#include "ir/lowered/target.h"
#include "passes/analysis/estimate.h"
#include "passes/kernel/kernel.h"
#include "passes/kernel/problem.h"
#include "passes/kernel/split.h"
#include "passes/lower/loop_builder.h"

namespace kiln {

enum class Processor : uint8_t { kCpu, kGpu };

struct TemplateInfo {
  std::string_view name;  // starts the names of its kernels
  Processor processor;
  // Where its lanes would run, or nothing if the template does not suit the kernel. The passes
  // before scheduling ask too, and so do the parts of a split kernel. What depends on the target's
  // sizes belongs in Choose().
  std::optional<LaneLayout> (*match)(const Kernel& kernel, const KernelFeatures& features);
};

// Which values of the symbolic sizes the schedules of a kernel must serve.
enum class Coverage : uint8_t {
  kAllSizes,  // a schedule for each range of sizes that wants its own
  kOne,       // the best one that is right for any size
  kOneWhole,  // the same, but not split
};

template <typename Schedule>
struct Choice {
  Expr when;
  Schedule schedule;
};

// The first whose condition holds is the one to run. The last one's must always hold.
template <typename Record>
using Choices = std::vector<Choice<std::variant<Record, ReductionSplit>>>;

// Choosing is a pure function of the kernel and the target; the count of CPU threads plays no part.
// A record's expressions are uniform, so that one kernel can serve a range of symbolic sizes.
//
// A record may also have these members:
//   SplitKernel Split(const Kernel&) const   if it runs the kernel as several
//   Record OfPart(size_t part) const         if the parts that inherit it must be told apart
//   int Overhang() const                     if it counts that far past the last kept axis
//   static Expr Yields(const Problem&)       the sizes that the next template runs better
template <typename Record>
concept Template = requires(const Record& record, const Problem& problem, Coverage coverage) {
  { Record::kInfo } -> std::convertible_to<TemplateInfo>;
  { Record::Choose(problem, coverage) } -> std::same_as<Choices<Record>>;
  { record.Lower(problem.kernel, problem.target) } -> std::same_as<Lowered>;
  { record.Describe() } -> std::same_as<std::string>;
};

// For Describe(): "128", or "dynamic" for a value that depends on symbolic sizes.
inline std::string Show(Expr value) {
  const std::optional<int64_t> known = IntegerOf(value);
  return known ? std::to_string(*known) : "dynamic";
}

template <typename Record>
Choices<Record> Always(const Problem& problem, const Record& record) {
  return {{problem.kernel.pool->Bool(true), record}};
}

// `split` where `when` holds, and elsewhere `whole`.
template <typename Record>
Choices<Record> WithSplit(const Problem& problem, const Record& whole, Expr when,
                          ReductionSplit split, Coverage coverage) {
  const Expr always = when->pool->Bool(true);
  split.parts = Max(split.parts, 1);
  if (coverage == Coverage::kOneWhole || IsFalse(when)) return {{always, whole}};
  if (IsTrue(when)) return {{always, split}};
  if (coverage == Coverage::kAllSizes) return {{when, split}, {always, whole}};
  // Splitting a single loop in vain costs one small launch; not splitting may idle the processor.
  if (problem.features.rereads && Likely(when) == 0) return {{always, whole}};
  return {{always, split}};
}

// Puts `choice` ahead of the others.
template <typename Schedule, typename Preferred>
void Prefer(const Choice<Preferred>& choice, std::vector<Choice<Schedule>>& choices) {
  if (IsTrue(choice.when)) choices.clear();
  choices.insert(choices.begin(), {choice.when, choice.schedule});
}

}  // namespace kiln
