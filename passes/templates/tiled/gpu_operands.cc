#include "passes/templates/tiled/gpu_operands.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <optional>
#include <utility>
#include <vector>

#include "ir/expr/build.h"
#include "ir/expr/dtype.h"
#include "ir/expr/expr.h"
#include "ir/expr/op.h"
#include "ir/expr/traverse.h"
#include "ir/lowered/loop.h"
#include "passes/analysis/estimate.h"
#include "passes/analysis/strides.h"
#include "passes/kernel/kernel.h"
#include "passes/templates/tiled/form.h"
#include "passes/templates/tiled/gpu.h"
#include "passes/templates/tiled/gpu_panel.h"

namespace kiln::tiled {
namespace {

using Filled = SharedPanel::Filled;
using Sharing = Gpu::Sharing;

// Where the lines of a load lie closer than this, as a table of distances has them, a tile touches
// so little memory that the cache serves it better than a panel.
constexpr int64_t kLeastPitch = 16;
// A group's product reads whole strips, which are at most this wide.
constexpr int kWidestStrip = 64;

// The loads that `root` makes for each key, apart from those in dots and those that gather.
std::vector<Expr> ScoreLoads(const Form& form, Expr root) {
  std::vector<Expr> loads;
  PostOrder({&root, 1}, [&](Expr node) {
    if (!DependsOn(node, form.key) || node->op == Op::kDot) return true;
    if (node->op != Op::kLoad || node->has_check || node->has_reduce || node[1]->reads_memory)
      return false;
    if (std::ranges::count(loads, node) == 0) loads.push_back(node);
    return true;
  });
  return loads;
}

class PanelPlanner {
 public:
  PanelPlanner(const Form& form, const Gpu& schedule, Operands& operands)
      : form_(form),
        schedule_(schedule),
        operands_(operands),
        zero_(form.mask->pool->Index(0)),
        rows_{Role::kRow, form.row, form.rows, schedule.Rows(), zero_},
        keys_{Role::kKey, form.key, form.keys, schedule.keys, zero_} {}

  void AddDot(const DotProduct& dot) {
    const int multiple = schedule_.dots == Unit::kThread ? 8 : kTensorTerms;
    const int64_t size = IntegerOf(CeilDiv(dot.depths, multiple) * multiple).value_or(0);
    const PanelSide depth = {Role::kDepth, dot.depth, dot.depths, static_cast<int>(size), zero_};
    const auto if_shared = [&](Sharing level, Filled filled) {
      return size > 0 ? IfShared(level, filled) : Filled::kNever;
    };
    operands_.queries.push_back(
        Add(Unwidened(dot.query), rows_, depth, if_shared(Sharing::kQueries, Filled::kOnce)));
    operands_.keys.push_back(
        Add(Unwidened(dot.key), keys_, depth, if_shared(Sharing::kKeys, Filled::kEachStep)));
  }

  void AddSum(const WeightedSum& sum) {
    const Filled stepping = IfShared(Sharing::kKeys, Filled::kEachStep);
    const PanelSide channels = {Role::kChannel, form_.channel, form_.channels, schedule_.channels,
                                zero_};
    const std::optional<size_t> same = KeysEqualTo(sum.value);
    operands_.values.push_back(same ? *same : Add(Unwidened(sum.value), keys_, channels, stepping));
    if (!form_.attends) {
      operands_.weights.push_back(Add(Unwidened(sum.weight), rows_, keys_, stepping));
    } else if (schedule_.sums == Unit::kThread) {
      operands_.weights.push_back(operands_.panels.size());
      operands_.panels.push_back({sum.weight, rows_, keys_, Filled::kByWarps});
    }
  }

  void AddLoads(Expr root, Filled filled) {
    const PanelSide none = {Role::kNone, zero_, zero_ + 1, 1, zero_};
    for (const Expr load : ScoreLoads(form_, root)) {
      const auto is_known = [&](size_t p) { return operands_.panels[p].value == load; };
      if (schedule_.keys * ByteSize(load->dtype) % 16 != 0 || IsFloat8(load->dtype) ||
          std::ranges::any_of(operands_.loads, is_known)) {
        continue;
      }
      const bool by_row = DependsOn(load, form_.row);
      const bool along_keys = RunsAlong(load, form_.key);
      const Expr pitch = StrideAlong(load[1], along_keys ? form_.row : form_.key);
      if (by_row ? (along_keys || RunsAlong(load, form_.row)) &&
                       (!pitch || std::abs(Likely(pitch)) >= kLeastPitch)
                 : along_keys) {
        operands_.loads.push_back(Add(load, by_row ? rows_ : none, keys_, filled));
      }
    }
  }

 private:
  Filled IfShared(Sharing level, Filled filled) const {
    return schedule_.sharing >= level ? filled : Filled::kNever;
  }

  size_t Add(Expr value, PanelSide outer, PanelSide inner, Filled filled) {
    if (RunsAlong(value, outer.axis) && !RunsAlong(value, inner.axis)) std::swap(outer, inner);
    std::vector<SharedPanel>& panels = operands_.panels;
    const auto same = std::ranges::find_if(panels, [&](const SharedPanel& panel) {
      const auto is_like = [](const PanelSide& a, const PanelSide& b) {
        return a.role == b.role && a.extent == b.extent;
      };
      return panel.value == value && panel.filled == filled && is_like(panel.outer, outer) &&
             is_like(panel.inner, inner);
    });
    if (same != panels.end()) return same - panels.begin();
    panels.push_back({value, outer, inner, filled});
    return panels.size() - 1;
  }

  std::optional<size_t> KeysEqualTo(Expr value) const {
    const int channels = schedule_.channels;
    if (form_.channel->op != Op::kAxis || schedule_.dots != schedule_.sums) return std::nullopt;
    for (size_t d = 0; d < form_.dots.size(); ++d) {
      const DotProduct& dot = form_.dots[d];
      const SharedPanel& panel = operands_.panels[operands_.keys[d]];
      const int size = (panel.inner.role == Role::kDepth ? panel.inner : panel.outer).size;
      const bool fits = size == channels || (size % channels == 0 && channels % kWidestStrip == 0);
      if (!fits || dot.depths != form_.channels) continue;
      ExprMap renamed = {{form_.channel, dot.depth}};
      if (SubstituteVarying(value, renamed) == dot.key) return operands_.keys[d];
    }
    return std::nullopt;
  }

  const Form& form_;
  const Gpu& schedule_;
  Operands& operands_;
  const Expr zero_;
  const PanelSide rows_;
  const PanelSide keys_;
};

}  // namespace

Operands::Operands(const Form& form, const Gpu& schedule) {
  PanelPlanner planner(form, schedule, *this);
  for (const DotProduct& dot : form.dots) planner.AddDot(dot);
  for (const WeightedSum& sum : form.sums) planner.AddSum(sum);
  if (!form.attends || schedule.sharing < Sharing::kScoreLoads) return;
  for (const WeightedSum& sum : form.sums) planner.AddLoads(sum.weight, Filled::kEachStep);
  planner.AddLoads(form.mask, Filled::kWhereMasked);
}

int64_t Operands::SharedBytes(const Gpu& schedule) const {
  int64_t bytes = 0;
  for (const SharedPanel& panel : panels) {
    if (panel.filled == Filled::kNever) continue;
    bytes +=
        panel.Elements() * ByteSize(panel.value->dtype) * (panel.Steps() ? schedule.stages : 1);
  }
  return bytes;
}

bool RunsAlong(Expr value, Expr axis) {
  if (axis->op != Op::kAxis) return false;
  constexpr int kRun = 8;
  ExprPool& pool = *axis->pool;
  ExprMap vector = {
      {axis, (pool.NewVariable(DType::kIndex, 1, Facts::Size()) * kRun) + pool.Lane(kRun)}};
  return std::ranges::any_of(WorkOf({&value, 1}).loads, [&](Expr load) {
    return static_cast<bool>(ContiguousBase(SubstituteVarying(load[1], vector)));
  });
}

Expr BlocksOf(const Form& form, const Gpu& schedule) {
  return form.batches * CeilDiv(form.rows, schedule.Rows()) *
         CeilDiv(form.channels, schedule.channels);
}

bool HasChannels(const Kernel& kernel, const Form& form, const Output& output) {
  // The sink of checks has no offsets.
  const bool is_sink = kernel.buffers[output.buffer].space == Space::kNowhere;
  return DependsOn(is_sink ? output.value : output.offset, form.channel);
}

Expr Unwidened(Expr value) {
  return value->op == Op::kCast && IsHalf(value[0]->dtype) ? value[0] : value;
}

}  // namespace kiln::tiled
