#include "passes/host/variant_passes.h"

#include <algorithm>
#include <iterator>
#include <memory>
#include <utility>

#include "ir/expr/build.h"
#include "passes/analysis/estimate.h"
#include "passes/kernel/flatten.h"
#include "passes/kernel/narrow.h"
#include "passes/schedule/assume_aligned.h"
#include "passes/schedule/schedule.h"
#include "passes/schedule/unroll.h"

namespace kiln {
namespace {

Variant VariantOf(Kernel kernel, Expr when) { return {when, {{std::move(kernel)}}}; }

// A CPU gains from narrow or aligned indices only where it computes with vectors of them.
bool GainsFromAssuming(const Kernel& kernel, const Target& target) {
  return target.is_gpu() || ComputesWithPositions(kernel);
}

// A schedule that counts past the kernel's positions may not fit 32 bits where the kernel does.
Variant Scheduled(Kernel kernel, const Schedule& schedule, Expr when) {
  if (kernel.narrow && Overhang(schedule) > 0) {
    const Expr fits = FitsNarrowIndices(kernel, Overhang(schedule));
    kernel.narrow = IsTrue(fits) || (!IsTrue(when) && Likely(fits) != 0);
    if (kernel.narrow) when = And(when, fits);
  }
  return {when, {{std::move(kernel), schedule}}};
}

void SplitVariant(Variant& variant, const Target& target) {
  const Schedule schedule = variant.parts.front().schedule.value();
  std::optional<SplitKernel> split = Split(variant.parts.front().kernel, schedule);
  if (!split) return;
  const Expr when = variant.when;
  variant = {when, {}, std::move(split->scratch)};
  std::vector<Buffer> buffers = split->parts.front().kernel.buffers;
  size_t inheritors = 0;
  for (auto& [kernel, scheduling] : split->parts) {
    if (scheduling == SplitKernel::Scheduling::kInherited) {
      variant.parts.push_back({std::move(kernel), OfPart(schedule, inheritors++)});
      continue;
    }
    kernel.buffers = buffers;
    const Coverage coverage =
        scheduling == SplitKernel::Scheduling::kMaySplit ? Coverage::kOne : Coverage::kOneWhole;
    Variant inner = Scheduled(kernel, ChooseSchedules(kernel, target, coverage)[0].schedule, when);
    SplitVariant(inner, target);
    variant.when = And(variant.when, inner.when);
    for (const Scratch& scratch : inner.scratch) {
      buffers.push_back({.dtype = scratch.dtype, .alignment = kAlignment});
      variant.scratch.push_back(scratch);
    }
    std::ranges::move(inner.parts, std::back_inserter(variant.parts));
  }
}

Expr BytesMoved(const Kernel& kernel) {
  Expr bytes = kernel.pool->Index(0);
  for (const Access& access : AccessesOf(kernel)) bytes = bytes + access.bytes;
  return bytes;
}

}  // namespace

Variants NarrowIndices(Kernel kernel, Tier tier, const Target& target) {
  const Expr fits = FitsNarrowIndices(kernel);
  kernel.narrow = IsTrue(fits) ||
                  (tier == Tier::kFast && GainsFromAssuming(kernel, target) && Likely(fits) != 0);
  const Expr when = kernel.narrow ? fits : kernel.pool->Bool(true);
  return {VariantOf(std::move(kernel), when)};
}

void UnrollVariants(Variants& variants, const Target& target) {
  for (Variant& variant : std::exchange(variants, {})) {
    std::optional<Unrolled> unrolled = UnrollShortAxes(variant.parts.front().kernel, target);
    if (unrolled) {
      variants.push_back(VariantOf(std::move(unrolled->kernel), And(variant.when, unrolled->when)));
    }
    if (!unrolled || !IsTrue(unrolled->when)) variants.push_back(std::move(variant));
  }
}

void AlignVariants(Variants& variants, const Target& target) {
  for (Variant& variant : std::exchange(variants, {})) {
    Kernel kernel = variant.parts.front().kernel;
    if (GainsFromAssuming(kernel, target)) {
      const auto [aligned, is_usual] = AssumeAligned(kernel, target);
      variants.push_back(VariantOf(std::move(kernel), And(variant.when, aligned)));
      if (is_usual) continue;
    }
    variants.push_back(std::move(variant));
  }
}

void ScheduleVariants(Variants& variants, Tier tier, const Target& target) {
  const Coverage coverage = tier == Tier::kFast ? Coverage::kAllSizes : Coverage::kOne;
  for (const Variant& variant : std::exchange(variants, {})) {
    const Kernel& kernel = variant.parts.front().kernel;
    for (const auto& [when, schedule] : ChooseSchedules(kernel, target, coverage)) {
      variants.push_back(Scheduled(kernel, schedule, And(variant.when, when)));
    }
  }
}

void SplitVariants(Variants& variants, const Target& target) {
  for (Variant& variant : variants) SplitVariant(variant, target);
}

void LowerVariants(Variants& variants, const Target& target) {
  for (Variant& variant : variants) {
    for (Variant::Part& part : variant.parts) {
      Lowered lowered = Lower(part.kernel, part.schedule.value(), target);
      part.launch = {.kernel = std::make_shared<const LoopFunction>(std::move(lowered.function)),
                     .buffers = std::move(lowered.buffers),
                     .scalars = std::move(lowered.scalars),
                     .blocks = lowered.blocks,
                     .threads = lowered.threads,
                     .bytes = BytesMoved(part.kernel)};
    }
  }
}

void LegalizeVariants(Variants& variants, KernelTable& kernels, const Target& target) {
  for (Variant& variant : variants) {
    for (Variant::Part& part : variant.parts) {
      std::shared_ptr<const LoopFunction>& function = part.launch.value().kernel;
      function = kernels.FindOrLegalize(*function, target);
      part.legalized = true;
    }
  }
}

}  // namespace kiln
