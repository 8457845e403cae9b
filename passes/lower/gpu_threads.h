// What the templates share on a GPU, where neighbouring threads take neighbouring vectors and masks
// stand in for branches.
#pragma once

#include <vector>

#include "ir/expr/reducer.h"
#include "passes/kernel/inner_loops.h"
#include "passes/kernel/kernel.h"
#include "passes/lower/binding.h"
#include "passes/lower/loop_builder.h"
#include "passes/lower/states.h"

namespace kiln {

// The most threads in a block. Two such fit a processor, so one loads while the other computes.
inline constexpr int kLargeBlock = 512;
inline constexpr int kUsualBlock = 256;
// Small blocks balance well; each barrier waits for fewer warps.
inline constexpr int kSmallBlock = 128;
// The shared memory that a block's large arrays may take, of the 48 KiB that every GPU has.
inline constexpr int kSharedBytes = 40 << 10;

// One vector of a thread's step along the reduced axes.
struct Chunk {
  Expr position;
  Expr mask;
};

// Emits the accesses of one step of `loop`, and returns the elements of each chunk.
std::vector<States> EmitChunks(LoopBuilder& builder, const Kernel& kernel, const InnerLoop& loop,
                               const AxisBinding& row, const std::vector<Chunk>& chunks);

// Folds a thread's states into scalar ones. The first `vectors` of them have `lanes` lanes.
States FoldLanes(const InnerLoop& loop, const std::vector<States>& states, size_t vectors,
                 int lanes);

// These two combine a scalar across each `count` consecutive threads. Every one of them gets the
// same result, and the order is fixed. The first needs `count` to be at most a warp's `warp` lanes.
Expr ReduceInWarp(LoopBuilder& builder, int warp, Reducer plain, Expr value, Expr count);
Expr ReduceInBlock(LoopBuilder& builder, int warp, Reducer plain, Expr value, Expr count);

// All threads of a block hold the same `values`. Thread t gets those of the block whose rank in the
// cluster is t modulo `cluster`.
std::vector<Expr> GatherFromCluster(LoopBuilder& builder, int cluster,
                                    const std::vector<Expr>& values);

}  // namespace kiln
