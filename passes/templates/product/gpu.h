// The template for products of a few rows with a large matrix, as in generating a token. It reads
// the weights once, in the order of their memory, which must run along the sums.
#pragma once

#include <optional>
#include <string>

#include "passes/templates/support/template.h"

namespace kiln::product {

std::optional<LaneLayout> MatchOnGpu(const Kernel& kernel, const KernelFeatures& features);

// A block takes a tile of the columns of results, and its warps share out the terms. Eight threads
// stand along a row of weights, so that each of their loads takes whole cache lines.
struct Gpu {
  static constexpr TemplateInfo kInfo = {"product", Processor::kGpu, MatchOnGpu};
  static constexpr int kWarp = 32;
  static constexpr int kAlong = 8;
  static constexpr int kAcross = kWarp / kAlong;
  static constexpr int kColumns = 2 * kAcross;  // a thread takes two rows of weights

  int vector;  // lanes
  int unroll;  // vectors of each row of weights that a thread loads before it uses any
  int warps;
  int rows;  // of activations, in a tile
  bool on_tensor_cores;

  static Choices<Gpu> Choose(const Problem& problem, Coverage coverage);
  Lowered Lower(const Kernel& kernel, const Target& target) const;
  std::string Describe() const;
};

}  // namespace kiln::product
