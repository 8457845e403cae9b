// The template for attention with a few queries, whose time goes into reading keys and values.
//
// A *row* is one query of one head. A block takes a tile of the rows that share their keys and
// values, and a part of the keys. In it, a *team* of neighbouring threads takes one key at a time,
// each thread a vector of it, and keeps a running softmax for each row. The warps of all parts take
// turns at chunks of keys, so a cache that is half filled keeps every block half busy. The teams
// and then the parts are merged in a fixed order. On tensor cores, a team is a warp that takes
// many keys at a time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "ir/expr/attention.h"
#include "passes/templates/support/template.h"

namespace kiln::attention {

// The expressions and the axes of a kernel that attends.
struct Form : Attention {
  explicit Form(const Kernel& kernel);

  Expr query;  // the operands of the dot product, or zeros
  Expr key;
  Indices heads;   // the kept axes along which keys or values change
  Indices shared;  // the other axes of rows
  Expr channel;    // the last kept axis, which runs along a value
  Expr key_axis;
  Expr depth_axis;
  Expr head_count;
  Expr shared_count;
  int64_t depth;
  int64_t width;  // of a value
};

std::optional<LaneLayout> Match(const Kernel& kernel, const KernelFeatures& features);

struct Gpu {
  static constexpr TemplateInfo kInfo = {"attention", Processor::kGpu, Match};

  // On tensor cores: the most rows, and the keys of a step.
  static constexpr int kTensorRows = 8;
  static constexpr int kTensorKeys = 32;

  int vector;                    // lanes
  int team;                      // threads, a power of two within a warp
  int rows;                      // of a tile
  int unroll;                    // keys that a team loads before it uses any
  int threads;                   // of a block
  int parts;                     // blocks that share out the keys of a tile
  int resident;                  // blocks that a processor must have registers for
  bool on_tensor_cores = false;  // a team is then a warp
  // The parts form a cluster, and merge through its shared memory. If not, a second kernel merges
  // them, for which `merges` is set.
  bool clustered = false;
  bool merges = false;

  static Choices<Gpu> Choose(const Problem& problem, Coverage coverage);
  std::optional<SplitKernel> Split(const Kernel& kernel) const;
  Gpu OfPart(size_t part) const;
  Lowered Lower(const Kernel& kernel, const Target& target) const;
  std::string Describe() const;
};

}  // namespace kiln::attention
