// Which products are bound by reading their larger factor, so that a generated kernel which does
// that once serves them better than a library.
#pragma once

#include "ir/module/few_rows.h"

namespace kiln {

// For a GPU's blocks, each of which takes a few outputs. Short sums leave most of their threads
// without terms, and few blocks leave processors idle, which only a short kernel can afford.
inline bool SuitsProductOfFewRows(double batches, double outputs, double terms) {
  return outputs >= 16 && terms >= 256 && (batches * outputs >= 512 || terms <= 16384);
}

// Where the weights lie as [in, out] a block takes more outputs, and must not be left alone with a
// long sum.
inline bool SuitsProductAlongColumns(double outputs, double terms) {
  return outputs >= 4096 || terms <= 4096;
}

// With fewer outputs a CPU's blocks are mostly empty, and shorter sums take longer to finish than
// to add up.
inline bool SuitsFewRowsOnCpu(double outputs, double terms) { return outputs >= 16 && terms >= 64; }

}  // namespace kiln
