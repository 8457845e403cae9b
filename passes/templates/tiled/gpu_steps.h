// Finds the tiles of keys that a block's rows attend to.
//
// Each thread tests one tile against the mask, and those that remain are listed in shared memory.
// So the loop over them knows its later steps in time to fetch their operands. More tiles than the
// block has threads take several *rounds*.
#pragma once

#include "ir/expr/expr.h"
#include "passes/lower/binding.h"
#include "passes/lower/loop_builder.h"
#include "passes/templates/tiled/form.h"
#include "passes/templates/tiled/gpu.h"

namespace kiln::tiled {

struct KeyStep {
  Expr first_key;
  Expr is_masked;  // some of its keys may be masked, or lie beyond the last
};

class KeySteps {
 public:
  // The most shared memory that it takes.
  static constexpr int kBytes = 1024;

  KeySteps(LoopBuilder& builder, const Form& form, const Gpu& schedule, const AxisBinding& in_batch,
           Expr first_row);

  Expr Rounds() const;
  // Returns the number of its steps. No thread may still be reading those of an earlier round.
  Expr BeginRound(Expr round);
  KeyStep At(Expr step) const;

 private:
  Expr Overhangs(Expr tile) const;

  LoopBuilder& builder_;
  const Form& form_;
  const Gpu& schedule_;
  AxisBinding in_batch_;
  const Expr first_row_;
  const Expr tiles_;
  int list_ = -1;  // none if the mask tells nothing of tiles
  int counts_ = -1;
  Expr round_;
};

// Whether later rows are likely to attend to more keys than earlier ones, or to as many.
bool LaterRowsAreHeavier(const Form& form);

}  // namespace kiln::tiled
