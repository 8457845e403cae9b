// Shortens weights that are about to be rounded to 16 bits, and are computed once for each pair of
// a row and a key:
//
//      exp(dot(q, k) * 0.125 - lse)   =>   approx_exp2(fma(dot(q, k), 0.18, lse * -1.44))
//
// Only what follows from a dot changes, since the order of its sum is free in any case. Positions
// and tables keep their exact arithmetic.
#pragma once

#include <utility>

#include "ir/expr/expr.h"

namespace kiln::tiled {

// Of a float32.
Expr Coarsened(Expr weight);

// `value` as x * factor, with a constant factor that is positive, and 1 if there is none.
std::pair<Expr, double> WithoutFactor(Expr value);

}  // namespace kiln::tiled
