// The list of passes. Each has a header with an example, and cases in tests/passes/<its name>/.
// backends/link/gpu_calls.h has two more steps, before and after these, for hand-written kernels.
#include "passes/pipeline.h"

#include <utility>

#include "ir/expr/status.h"
#include "ir/text/print.h"
#include "ir/text/print_lowered.h"
#include "ir/verify/verify_lowered.h"
#include "passes/graph/call_views.h"
#include "passes/graph/checks.h"
#include "passes/graph/dead_nodes.h"
#include "passes/graph/elide_copies.h"
#include "passes/graph/expand_attention.h"
#include "passes/graph/find_attention.h"
#include "passes/graph/fuse.h"
#include "passes/graph/graph.h"
#include "passes/graph/inline.h"
#include "passes/graph/long_stages.h"
#include "passes/graph/nested_writes.h"
#include "passes/graph/order_axes.h"
#include "passes/graph/print_graph.h"
#include "passes/graph/products.h"
#include "passes/graph/requirements.h"
#include "passes/graph/sort_scatters.h"
#include "passes/graph/stage_writes.h"
#include "passes/graph/tile_attention.h"
#include "passes/graph/verify_graph.h"
#include "passes/host/assign_memory.h"
#include "passes/host/batch_groups.h"
#include "passes/host/batch_launches.h"
#include "passes/host/dependent_launch.h"
#include "passes/host/emit_steps.h"
#include "passes/host/fuse_norms.h"
#include "passes/host/gather_neighbours.h"
#include "passes/host/kernel_families.h"
#include "passes/host/kernel_table.h"
#include "passes/host/variant_passes.h"
#include "passes/kernel/arrange_axes.h"
#include "passes/kernel/flatten.h"
#include "passes/kernel/print_kernel.h"
#include "passes/kernel/unpack_terms.h"
#include "passes/kernel/verify_kernel.h"
#include "passes/legalize/legalize_host.h"
#include "passes/templates/column_sums/pair.h"

namespace kiln {
namespace {

struct Passes {
  PassRunner& runner;
  const Target& target;
  KernelTable& kernels;

  absl::StatusOr<HostFunction> OnFunction(Function function) const {
    runner.Run("expand_attention", ExpandAttention, function, target);
    runner.Run("cut_long_stages", CutLongStages, function);
    KILN_ASSIGN_OR_RETURN(HostFunction plan, OnGraph(function, /*arguments_overlap=*/false));
    if (MustAllowForOverlap(plan)) {
      KILN_ASSIGN_OR_RETURN(HostFunction second, OnGraph(function, /*arguments_overlap=*/true));
      AddOverlappingSteps(plan, std::move(second));
    }
    return plan;
  }

  absl::StatusOr<HostFunction> OnGraph(Function& function, bool arguments_overlap) const {
    Graph graph = runner.Run("make_graph", MakeGraph, function, arguments_overlap);
    runner.Run("hoist_requirements", HoistRequirements, graph);
    if (!target.is_gpu()) runner.Run("check_before_writes", CheckBeforeWrites, graph);
    runner.Run("remove_dead_nodes", RemoveDeadNodes, graph);
    runner.Run("merge_nested_writes", MergeNestedWrites, graph);
    runner.Run("elide_copies", ElideCopies, graph);
    runner.Run("inline_views", InlineViews, graph);
    runner.Run("find_attention", FindAttention, graph, target);
    runner.Run("isolate_products", IsolateProducts, graph, target);
    runner.Run("inline_cheap_stages", InlineCheapStages, graph, target);
    runner.Run("tile_attention", TileAttention, graph, target);
    runner.Run("stage_overlapping_writes", StageOverlappingWrites, graph);
    runner.Run("pass_views_to_calls", PassViewsToCalls, graph);
    if (target.is_gpu()) runner.Run("sort_scatters", SortScatters, graph);
    runner.Run("order_axes", OrderAxes, graph, target);

    FusedGraph fused = runner.Run("fuse", Fuse, graph, target);
    if (target.is_gpu()) runner.Run("pair_column_sums", PairColumnSums, fused);
    KernelFamilies families;
    runner.Run("batch_groups", BatchGroups, fused, families);
    if (target.is_gpu()) runner.Run("gather_neighbours", GatherNeighbours, fused);
    if (target.is_gpu()) runner.Run("fuse_norms", FuseNorms, fused);
    runner.Run("assign_memory", AssignMemory, fused);

    const auto on_group = [&](const Group& group, Tier tier) {
      return OnGroup(graph, group, tier, families);
    };
    KILN_ASSIGN_OR_RETURN(HostFunction plan,
                          runner.Run("emit_steps", EmitSteps, fused, target, on_group));
    runner.Run("batch_launches", BatchLaunches, plan, graph, kernels, target);
    runner.Run("legalize_host", LegalizeHost, plan);
    return plan;
  }

  CompiledGroup OnGroup(const Graph& graph, const Group& group, Tier tier,
                        KernelFamilies& families) const {
    FlatGroup flat = runner.Run("flatten", Flatten, graph, group, LayoutsOf(tier, graph));
    runner.Run("share_kernels", ShareKernel, flat, families, graph);
    const Variants& variants =
        kernels.FindOrCompile(flat.kernel, tier, [&] { return OnKernel(flat.kernel, tier); });
    return {std::move(flat), variants};
  }

  Variants OnKernel(Kernel kernel, Tier tier) const {
    runner.Run("arrange_axes", ArrangeAxes, kernel);
    runner.Run("unpack_terms", UnpackTerms, kernel);
    Variants variants = runner.Run("narrow_indices", NarrowIndices, kernel, tier, target);
    if (tier == Tier::kFast) {
      runner.Run("unroll", UnrollVariants, variants, target);
      runner.Run("assume_aligned", AlignVariants, variants, target);
    }
    runner.Run("schedule", ScheduleVariants, variants, tier, target);
    runner.Run("split", SplitVariants, variants, target);
    runner.Run("lower", LowerVariants, variants, target);
    runner.Run("launch_dependently", LaunchDependently, variants, target);
    runner.Run("legalize", LegalizeVariants, variants, kernels, target);
    return variants;
  }
};

}  // namespace

Pipeline::Pipeline(Target target)
    : target_(std::move(target)), kernels_(std::make_unique<KernelTable>()) {}

Pipeline::~Pipeline() = default;

absl::StatusOr<HostFunction> Pipeline::Run(const Function& function, PassRunner& runner) {
  try {
    // To the passes, constants are further parameters.
    Function copy = Clone(function);
    for (const ConstantTensor& constant : std::exchange(copy.constants, {})) {
      copy.tensors[constant.tensor].exact = true;
      copy.parameters.emplace_back(constant.tensor);
    }
    const Passes passes{runner, target_, *kernels_};
    KILN_ASSIGN_OR_RETURN(HostFunction plan, passes.OnFunction(std::move(copy)));
    plan.interface.parameters.resize(function.parameters.size());
    plan.interface.constants = function.constants;
    return plan;
  } catch (const BrokenIr& broken) {
    return InternalError("in ", Quoted(function.name), ", ", broken.what());
  }
}

}  // namespace kiln
