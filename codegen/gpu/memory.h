// The loads and stores of a GPU kernel: as wide as alignment allows, and in global memory
// predicated rather than branched over, so that all of a thread's loads are in flight together.
#pragma once

#include <string>

#include "codegen/gpu/writer.h"
#include "codegen/support/lane_access.h"
#include "ir/lowered/loop.h"

namespace kiln {

// `pointer` is C for the buffer's first element. The inputs of `access` have been evaluated.
// The result is yet to be declared.
ValueParts EmitGpuLoad(GpuWriter& writer, const Buffer& buffer, const std::string& pointer,
                       const LaneAccess& access);

// `value` has the parts of all the access's lanes.
// See Read::Kind::kAwait.
ValueParts EmitGpuAwait(GpuWriter& writer, const Buffer& buffer, const std::string& pointer,
                        const LaneAccess& access);

void EmitGpuStore(GpuWriter& writer, const Buffer& buffer, const std::string& pointer,
                  const LaneAccess& access, const ValueParts& value,
                  Combiner combiner = Combiner::kReplace);

// C for the address of the first lane of a dense access.
std::string FirstAddress(const GpuWriter& writer, const std::string& pointer,
                         const LaneAccess& access);

}  // namespace kiln
