// Prepares what attention with many queries reads for each score. A mask that comes from memory
// gets two tables, which tell the tiles that it leaves out and those that it leaves whole:
//
//      @y: float32[512, 64] over [512, 64] = attend(..., @m[i0, i2])[0]
//
//   => @any: bool[4, 1, 4] over [128, 128] = reduce.max(@m[128 * i0 + i3, 128 * i2 + i4])
//      @all: bool[4, 1, 4] over [128, 128] = reduce.min(@m[128 * i0 + i3, 128 * i2 + i4])
//      @y: ... = attend(..., @any[i0 // 128, 0, i2 // 128] and (@all[...] or @m[i0, i2]))[0]
//
// A bias whose neighbours in memory belong to other heads is copied, so that a tile takes whole
// lines. So is one with unaligned rows that many heads share. Its greatest value in each row is
// found once for the batch that shares it.
#pragma once

#include "ir/lowered/target.h"
#include "passes/graph/graph.h"

namespace kiln {

// Whether it attends with so many queries for each key that it goes through tiles of scores.
bool AttendsInTiles(const ComputeNode& compute);

void TileAttention(Graph& graph, const Target& target);

}  // namespace kiln
