// The template for attention with many queries, for its gradients and for matrix products.
//
// A block takes a tile of rows and channels, and steps through the tiles of keys that its mask
// does not leave out. The operands of later steps are on their way into shared memory meanwhile.
// Scores and sums stay in registers, in the layout of the tensor cores: a warp of 32 threads has
// *bands* of 16 rows, and its thread 4 * g + t has the rows g and g + 8 of each band, at the
// columns 2 * t and 2 * t + 1 of every eight. So only the multiplication differs between GPUs and
// types.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "passes/templates/support/template.h"

namespace kiln::tiled {

// What multiplies.
enum class Unit : uint8_t {
  kThread,  // plain multiply-adds
  kWarp,    // tensor cores, from sm_80 on
  kGroup,   // those of sm_90, on which four warps start a product and later wait for it
};

std::optional<LaneLayout> MatchOnGpu(const Kernel& kernel, const KernelFeatures& features);

struct Gpu {
  static constexpr TemplateInfo kInfo = {"tiled", Processor::kGpu, MatchOnGpu};

  static constexpr int kWarp = 32;  // also where the hardware's warps hold two of these
  static constexpr int kBand = 16;

  // Which operands pass through shared memory. Each includes those before it, and tensor cores
  // need at least kQueries.
  enum class Sharing : uint8_t { kNothing, kKeys, kQueries, kScoreLoads };

  Unit dots = Unit::kThread;
  Unit sums = Unit::kThread;
  int warps = 4;
  int bands = 1;  // of a warp
  int keys = 0;   // of a step
  int channels = 0;
  int stages = 2;    // steps whose operands shared memory has room for
  int resident = 1;  // blocks that a processor must have registers for
  Sharing sharing = Sharing::kScoreLoads;
  int parts = 1;  // blocks that share out the keys of a tile

  int Threads() const { return warps * kWarp; }
  int Rows() const { return warps * bands * kBand; }

  static Choices<Gpu> Choose(const Problem& problem, Coverage coverage);
  std::optional<SplitKernel> Split(const Kernel& kernel) const;
  Lowered Lower(const Kernel& kernel, const Target& target) const;
  std::string Describe() const;
};

}  // namespace kiln::tiled
