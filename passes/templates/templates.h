// The list of templates.
#pragma once

#include <variant>

#include "passes/kernel/split.h"
#include "passes/templates/attention/attention.h"
#include "passes/templates/column/column.h"
#include "passes/templates/column_sums/column_sums.h"
#include "passes/templates/pointwise/pointwise.h"
#include "passes/templates/product/cpu.h"
#include "passes/templates/product/gpu.h"
#include "passes/templates/row/row.h"
#include "passes/templates/scan/scan.h"
#include "passes/templates/scatter/scatter.h"
#include "passes/templates/sort/sort.h"
#include "passes/templates/stencil/stencil.h"
#include "passes/templates/tiled/cpu.h"
#include "passes/templates/tiled/gpu.h"
#include "passes/templates/transpose/transpose.h"

namespace kiln {

// How to run one kernel. The first template here that matches the kernel, and serves the target's
// kind of processor, chooses its schedule.
using Schedule = std::variant<ReductionSplit,                      //
                              tiled::Gpu,                          //
                              attention::Gpu,                      //
                              sort::Cpu, sort::Gpu,                //
                              scan::ColumnsCpu, scan::ColumnsGpu,  //
                              scan::RowsCpu, scan::RowsGpu,        //
                              scatter::Cpu,                        //
                              product::Cpu, tiled::Cpu,            //
                              column_sums::Gpu,                    //
                              stencil::Gpu,                        //
                              product::Gpu,                        //
                              column::Cpu, column::Gpu,            //
                              row::Cpu, row::Gpu,                  //
                              transpose::Cpu, transpose::Gpu,      //
                              pointwise::Cpu, pointwise::Gpu>;

}  // namespace kiln
