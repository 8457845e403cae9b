#pragma once

namespace kiln {

// A product of at most so many rows is bound by reading its other factor. With more, a library's
// arithmetic gains more than storing the weights for it costs.
inline constexpr int kFewRows = 16;

}  // namespace kiln
