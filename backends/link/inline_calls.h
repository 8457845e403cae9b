// Replaces calls between the functions of one link by their callees' statements, so that they fuse:
//
//   @1 = @x[i0] + 1:float32                    @1 = @x[i0] + 1:float32
//   call "square"(@1) -> (@2: ...)      =>     @2 = @1[i0] * @1[i0]
//
// A call is inlined if its callee is small and calls no other function of the link, its types and
// shapes are provably the callee's, and it shares a tensor with something that it could fuse with.
// Any other stays as it is, and so keeps its errors.
#pragma once

#include <optional>
#include <vector>

#include "ir/module/module.h"

namespace kiln {

struct LinkedModule {
  Module module;  // verified
  bool on_cpu = false;
};

// Nothing if no call is inlined.
std::optional<std::vector<LinkedModule>> InlineCalls(const std::vector<LinkedModule>& modules);

}  // namespace kiln
