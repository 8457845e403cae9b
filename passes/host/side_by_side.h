// Makes one GPU kernel of several, each of which gets a range of its blocks.
#pragma once

#include <cstddef>
#include <span>

#include "ir/lowered/loop.h"

namespace kiln {

// With more, few sets would recur, and each would be compiled anew.
inline constexpr size_t kMostSideBySide = 4;

// Whether they fit one kernel. They must be launched with the same number of threads.
bool FitSideBySide(std::span<const LoopFunction* const> functions);

// Its buffers and its scalars are theirs in turn. Its last scalars are, for each of them, the
// number of the block after its last.
LoopFunction SideBySide(std::span<const LoopFunction* const> functions);

}  // namespace kiln
