#include "passes/host/kernel_families.h"

#include <algorithm>
#include <cstddef>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "absl/strings/str_cat.h"
#include "ir/expr/attention.h"
#include "ir/expr/expr.h"
#include "ir/expr/op.h"
#include "passes/analysis/estimate.h"
#include "passes/graph/fuse.h"
#include "passes/graph/graph.h"
#include "passes/graph/group.h"
#include "passes/graph/products.h"
#include "passes/kernel/arrange_axes.h"
#include "passes/kernel/flatten.h"
#include "passes/kernel/pattern.h"
#include "passes/kernel/print_kernel.h"

namespace kiln {
namespace {

// Fewer kernels than this compile quickly enough, and keep what their constants gain them. It is
// above the number of shapes that one kind of layer has in most models.
constexpr size_t kMinKernelsToShare = 16;

// New symbols are numbered after the old ones, so their count belongs to a kernel's identity.
std::string IdentityOf(const FlatGroup& flat, const std::string& text) {
  return absl::StrCat(flat.scalars.size(), " ", text);
}

// The others have no kernel, or one that earlier passes chose for their very sizes.
bool MayShare(const Graph& graph, const Group& group) {
  return group.fallback.empty() && !group.ordered && !IsProduct(graph, group) &&
         std::ranges::none_of(
             group.members,
             [](const Member& m) { return IsScatter(m) || Attends({&m.value, 1}); }) &&
         IntegerOf(Product(graph.pool(), group.kept)) != 0;
}

}  // namespace

int KernelFamilies::Add(FlatGroup flat) {
  const Distinct*& distinct = by_text_[IdentityOf(flat, ToString(flat.kernel))];
  if (distinct != nullptr) return distinct->family;
  ArrangeAxes(flat.kernel);
  Pattern pattern = PatternOf(flat.kernel);
  const std::string key = IdentityOf(flat, std::exchange(pattern.key, {}));
  const int number = by_pattern_.try_emplace(key, families_.size()).first->second;
  if (number == std::ssize(families_)) families_.emplace_back();
  kernels_.push_back({std::move(flat.kernel), std::move(pattern), number});
  distinct = &kernels_.back();
  Family& family = families_[number];
  family.kernels.push_back(distinct);
  family.is_shared |= family.kernels.size() >= kMinKernelsToShare;
  return number;
}

void KernelFamilies::Generalize(FlatGroup& flat, const Graph& graph) {
  if (by_text_.empty()) return;
  const auto found = by_text_.find(IdentityOf(flat, ToString(flat.kernel)));
  if (found == by_text_.end()) return;
  const Distinct& own = *found->second;
  Family& family = families_[own.family];
  if (!family.is_shared || family.kernels.size() == 1) return;
  if (!family.general) {
    const Distinct* largest = std::ranges::max(family.kernels, {}, [](const Distinct* one) {
      return LikelyProduct(one->kernel.kept) * LikelyProduct(one->kernel.reduced);
    });
    std::vector<const Pattern*> patterns;
    patterns.reserve(family.kernels.size());
    for (const Distinct* one : family.kernels) patterns.push_back(&one->pattern);
    family.general = kiln::Generalize(largest->kernel, patterns);
  }
  flat.kernel = family.general->kernel;
  for (const size_t place : family.general->places) {
    const Expr constant = own.pattern.constants[place];
    flat.scalars.push_back(
        graph.pool().Intern(Op::kConstant, constant->dtype, {}, constant->payload));
  }
}

std::vector<int> FindFamilies(const FusedGraph& fused, KernelFamilies& families) {
  const Graph& graph = fused.graph;
  std::vector<int> family_of(fused.nodes.size(), kNoFamily);
  for (size_t n = 0; n < fused.nodes.size(); ++n) {
    const auto* group = std::get_if<Group>(&fused.nodes[n]);
    if (group == nullptr || !MayShare(graph, *group)) continue;
    if (!graph.arguments_overlap) {
      family_of[n] = families.Add(Flatten(graph, *group, Layouts::kExpected));
    }
    if (!graph.function->exact_layouts) families.Add(Flatten(graph, *group, Layouts::kAny));
  }
  return family_of;
}

}  // namespace kiln
