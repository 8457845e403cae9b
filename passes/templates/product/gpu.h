// The template for products of a few rows with a large matrix, as in generating a token. It reads
// the weights once, in the order of their memory.
#pragma once

#include <optional>
#include <string>

#include "passes/templates/support/template.h"

namespace kiln::product {

std::optional<LaneLayout> MatchOnGpu(const Kernel& kernel, const KernelFeatures& features);

// A block takes a tile of the columns of results, and its warps share out the terms. Eight threads
// stand along the memory of the weights, so that each of their loads takes whole cache lines.
struct Gpu {
  static constexpr TemplateInfo kInfo = {"product", Processor::kGpu, MatchOnGpu};
  static constexpr int kWarp = 32;
  static constexpr int kAlong = 8;
  static constexpr int kAcross = kWarp / kAlong;

  bool along_columns;  // the weights lie as [in, out]; if not, their memory runs along the terms
  int vector;          // lanes
  int unroll;          // vectors of terms that a thread loads the weights of before it uses any
  int warps;
  int rows;  // of activations, in a tile
  bool on_tensor_cores;

  // Of a tile. Along the terms, a thread takes two of them.
  int Columns() const { return along_columns ? kAlong * vector : 2 * kAcross; }
  // The threads of a warp that take different terms.
  int Sharers() const { return along_columns ? kAcross : kAlong; }

  static Choices<Gpu> Choose(const Problem& problem, Coverage coverage);
  Lowered Lower(const Kernel& kernel, const Target& target) const;
  std::string Describe() const;
};

}  // namespace kiln::product
