// This executable's malloc and mmap, which count what is live and can be made to run out.
#pragma once

#include <cstdint>

namespace kiln::heap {

// From the nth allocation on, counting from 1, each fails that would take the process more than
// `spare_bytes` past what it then held. The simulator is exempt: it stands for a driver.
void RunOutAt(int64_t n, int64_t spare_bytes = 0);

// Ends that, and says whether the nth allocation was reached.
bool Replenish();

// In blocks and mappings.
int64_t LiveBytes();

}  // namespace kiln::heap
