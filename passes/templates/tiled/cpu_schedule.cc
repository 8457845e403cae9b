// Which kernels a CPU runs in tiles, and the sizes of their blocks.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "ir/expr/build.h"
#include "ir/expr/dtype.h"
#include "ir/expr/expr.h"
#include "ir/expr/op.h"
#include "ir/expr/traverse.h"
#include "passes/analysis/estimate.h"
#include "passes/analysis/strides.h"
#include "passes/kernel/kernel.h"
#include "passes/kernel/problem.h"
#include "passes/templates/support/cpu_heuristics.h"
#include "passes/templates/support/template.h"
#include "passes/templates/tiled/cpu.h"
#include "passes/templates/tiled/cpu_panels.h"
#include "passes/templates/tiled/form.h"

namespace kiln::tiled {
namespace {

// The panels lie on the stack, of which the calling thread may have only 128 KiB. Larger ones
// would be filled less often.
constexpr int64_t kPanelBytes = 108 << 10;
// More loads of a strip are gathered, and get no panel.
constexpr size_t kMaxTransposedLoads = 2;
// More keys in a block would rescale the sums less often, but push the scores out of the cache.
constexpr int kAttentionKeys = 64;
constexpr int kAttentionRows = 128;
// A symbolic head size gets blocks for this one.
constexpr int kUsualHead = 128;
// Equal sides load the least for the work that they do.
constexpr int kProductSide = 96;
// With fewer rows in a block, filling the panels takes a large share of the time.
constexpr int kLeastBlockSide = 32;
// The sums of more blocks are added up in float64, which keeps a long sum's error near a short
// one's.
constexpr int64_t kMaxFloat32Blocks = 2048;
// The multiplications of a task: some 20 microseconds.
constexpr int64_t kTaskProducts = 1 << 20;

// A product with a shorter side would fill its tiles too little, and one with less work would not
// repay their time to compile.
constexpr int64_t kLeastProductSide = 16;
constexpr int64_t kLeastProductTerms = 32;
constexpr double kLeastProductWork = 1 << 20;
// Tiles cannot share out the terms. Few results of long sums are left to templates that can.
constexpr double kMostTermsForEachResult = 4;

int CeilTo(int64_t value, int unit) { return static_cast<int>((value + unit - 1) / unit * unit); }

// The size, a multiple of `unit`, of the fewest equal blocks of about `most` that cover `extent`.
int EvenBlock(Expr extent, int most, int unit) {
  const int64_t whole = std::max<int64_t>(IntegerOf(extent).value_or(most), 1);
  const int64_t blocks = (whole + most - 1) / most;
  return CeilTo((whole + blocks - 1) / blocks, unit);
}

bool SuitsProduct(const Form& form) {
  const auto is_contiguous = [&](Expr value, Expr axis) {
    return RunsAlong(value, axis, form.key) || RunsAlong(value, form.key, axis);
  };
  const double results = LikelyProduct(std::vector{form.batches, form.rows, form.channels});
  const auto terms = static_cast<double>(Likely(form.keys));
  return form.sums.size() == 1 && is_contiguous(form.sums[0].weight, form.row) &&
         is_contiguous(form.sums[0].value, form.channel) &&
         std::min(Likely(form.rows), Likely(form.channels)) >= kLeastProductSide &&
         terms >= kLeastProductTerms && results * terms >= kLeastProductWork &&
         terms <= kMostTermsForEachResult * results;
}

// What the lowering allocates, to within its small buffers.
int64_t PanelBytesOf(const Form& form, const Cpu& s) {
  const auto dots = std::ssize(form.dots);
  const auto sums = std::ssize(form.sums);
  const int64_t keys = s.block_keys + (form.attends ? s.tile : 0);
  const int64_t channels = CeilTo(s.block_channels, s.tile);
  std::vector<Expr> roots = {form.mask};
  for (const WeightedSum& sum : form.sums) roots.push_back(sum.weight);
  const int64_t transposed = form.attends ? std::ssize(LoadsAcrossLanes(form, roots)) : 0;
  const int64_t elements =
      (s.block_rows * ((dots * s.block_depth) + (std::max(dots, sums) * keys))) +
      (keys * (std::max<int64_t>(channels, s.block_depth) + s.vector)) +
      (transposed * s.block_keys * s.vector);
  return (elements * ByteSize(form.dtype())) +
         (sums * s.block_rows * channels * ByteSize(s.total_type));
}

int64_t LikelyBlocks(const Form& form, const Cpu& s) {
  return Likely(form.batches * CeilDiv(form.rows, s.block_rows) *
                CeilDiv(form.channels, s.block_channels));
}

void ChooseAttentionBlocks(const Form& form, Cpu& s) {
  const auto head = [](Expr extent) {
    return static_cast<int>(std::clamp<int64_t>(IntegerOf(extent).value_or(kUsualHead), 1, 1024));
  };
  s.block_rows = kAttentionRows;
  s.block_keys =
      CeilTo(std::clamp<int64_t>(form.keys->facts.max, 1, kAttentionKeys), Cpu::kKeysInGroup);
  s.block_channels = head(form.channels);
  s.block_depth = 1;
  for (const DotProduct& dot : form.dots) s.block_depth = std::max(s.block_depth, head(dot.depths));
  // In the order of what it costs.
  while (PanelBytesOf(form, s) > kPanelBytes) {
    if (s.block_rows > 2 * kLeastBlockSide) {
      s.block_rows -= s.vector;
    } else if (s.block_keys > kAttentionKeys / 2) {
      s.block_keys = kAttentionKeys / 2;
    } else if (s.block_rows > s.vector) {
      s.block_rows -= s.vector;
    } else if (s.block_keys > Cpu::kKeysInGroup) {
      s.block_keys = Cpu::kKeysInGroup;
    } else if (int& longer = s.block_depth >= s.block_channels ? s.block_depth : s.block_channels;
               longer > s.vector) {
      longer = CeilTo(longer / 2, s.vector);
    } else {
      break;
    }
  }
}

void ChooseProductBlocks(const Form& form, Cpu& s) {
  s.block_rows = s.block_channels = s.block_keys = kProductSide;
  s.block_depth = 1;
  if (form.keys->facts.max > kMaxFloat32Blocks * kProductSide) s.total_type = DType::kFloat64;
  // Wider types get shorter sides.
  for (int* side : {&s.block_rows, &s.block_keys, &s.block_channels}) {
    if (PanelBytesOf(form, s) > kPanelBytes) *side = 2 * kProductSide / 3;
  }
  s.block_keys = EvenBlock(form.keys, s.block_keys, std::max(s.vector, Cpu::kKeysInGroup));
  s.block_channels = EvenBlock(form.channels, s.block_channels, s.tile);
}

}  // namespace

std::optional<Form> CpuFormOf(const Kernel& kernel) {
  std::optional<Form> form = FormOf(kernel);
  if (!form || form->attends) return form;
  std::swap(form->row, form->channel);
  std::swap(form->rows, form->channels);
  for (WeightedSum& sum : form->sums) std::swap(sum.weight, sum.value);
  return form;
}

std::vector<Expr> LoadsAcrossLanes(const Form& form, std::span<const Expr> roots) {
  std::vector<Expr> loads;
  PostOrder(roots, [&](Expr node) {
    Expr load = node;
    while (load->op == Op::kCast && load->dtype != DType::kIndex) load = load[0];
    if (load->op != Op::kLoad || load->has_reduce || load[1]->reads_memory ||
        !RunsAlong(load, form.key, form.row)) {
      return node->op == Op::kDot;
    }
    if (loads.size() < kMaxTransposedLoads && std::ranges::count(loads, node) == 0)
      loads.push_back(node);
    return true;
  });
  return loads;
}

std::optional<LaneLayout> MatchOnCpu(const Kernel& kernel, const KernelFeatures& /*features*/) {
  const std::optional<Form> form = CpuFormOf(kernel);
  if (!form || (!form->attends && !SuitsProduct(*form))) return std::nullopt;
  return LaneLayout{.axes = {form->row}};
}

Choices<Cpu> Cpu::Choose(const Problem& problem, Coverage /*coverage*/) {
  const Form form = CpuFormOf(problem.kernel).value();
  const int vector_bytes = problem.target.vector_bytes;
  // A strip is two registers wide. The sums take 12 of 16 registers, or 16 of AVX-512's 32.
  Cpu schedule = {.vector = 2 * vector_bytes / ByteSize(form.dtype()),
                  .tile = vector_bytes == 64 ? 8 : 6,
                  .total_type = form.dtype()};
  if (form.attends) {
    ChooseAttentionBlocks(form, schedule);
  } else {
    ChooseProductBlocks(form, schedule);
  }
  while (schedule.block_rows >= 2 * kLeastBlockSide && LikelyBlocks(form, schedule) < kEnoughTasks)
    schedule.block_rows = CeilTo(schedule.block_rows / 2, schedule.vector);
  schedule.block_rows = EvenBlock(form.rows, schedule.block_rows, schedule.vector);

  const int64_t products_of_key =
      int64_t{schedule.block_rows} * (schedule.block_depth + schedule.block_channels);
  schedule.blocks_per_task =
      Max(FloorDiv(IntegerLike(form.keys, kTaskProducts / products_of_key), Max(form.keys, 1)), 1);
  return Always(problem, schedule);
}

std::string Cpu::Describe() const {
  return absl::StrCat("vector=", vector, " tile=", tile, " rows=", block_rows, " keys=", block_keys,
                      " channels=", block_channels, " depth=", block_depth,
                      " blocks_per_task=", Show(blocks_per_task));
}

}  // namespace kiln::tiled
