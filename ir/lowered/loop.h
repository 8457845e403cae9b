// Lowered kernels: loops over flat buffers, the same for CPU and GPU.
//
// Expressions stay pure. A statement evaluates those nodes of its expressions that no earlier
// statement of its own or an enclosing body has evaluated. They hold no axes and no reductions.
//
// A load, Read or Store whose offset has several lanes accesses a vector. Its guard then has one
// lane or as many. An offset with one lane may have a guard with several. See ContiguousBase().
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "absl/functional/function_ref.h"
#include "ir/expr/expr.h"
#include "ir/module/failure.h"

namespace kiln {

enum class Space : uint8_t {
  kParameter,  // global memory, passed by pointer
  kLocal,      // one per block: shared memory on a GPU, the stack on a CPU
  kNowhere,    // only before lowering: what is stored to it is evaluated for its checks alone
};

struct Buffer {
  DType dtype = DType::kFloat32;  // a kIndex buffer is local, or holds 64-bit values
  Space space = Space::kParameter;
  // Of a parameter. What a kernel writes overlaps no other buffer that it accesses.
  bool written = false;
  int alignment = 1;      // bytes that the address is known to be a multiple of
  int64_t elements = 0;   // of a local buffer
  bool streamed = false;  // it is large and read once, so a GPU's caches should let it go first
  bool early = false;     // it is read before the wait for earlier kernels
};

struct LoopStatement;
using Body = std::vector<LoopStatement>;

// Evaluates `value` here: ahead of a loop, a branch or a store.
struct Evaluate {
  Expr value;
};

// Defines `variable` as what a buffer holds now (on a GPU, a local one); zero if `guard` is false.
struct Read {
  // The second and third let the blocks of a GPU pass on results, through a parameter buffer of
  // uint64.
  enum class Kind : uint8_t {
    kPlain,
    kTicket,  // also adds 1 to the element, atomically
    kAwait,  // waits until no lane is zero, which a block that has started earlier must bring about
    // A warp of 32 reads four squares of 8 x 8 local 16-bit elements together. Thread 8 * s + r
    // gives the offset of row r of square s, in 8 aligned lanes. Thread 4 * g + t gets the columns
    // 2 * t and 2 * t + 1 of row g, of each square in turn.
    kSquares,
    kTransposedSquares,
  };

  Expr variable;
  int buffer;
  Expr offset;
  Expr guard;
  Expr peer;  // if set, reads the buffer of the block with this rank in the cluster
  Kind kind = Kind::kPlain;
};

// A value with one lane is stored to every lane of `offset`.
struct Store {
  int buffer;
  Expr offset;
  Expr value;
  Expr guard;
  // GPUs only: any other combines each lane with what the buffer holds, atomically.
  Combiner combiner = Combiner::kReplace;
  // CUDA from sm_80 on: `value` is a load of 4, 8 or 16 aligned bytes, whose guard may leave out
  // only its last lanes. They pass through no register, and are there only after an Await.
  bool asynchronous = false;
};

// A matrix of 16-bit floats in a local buffer that is aligned to 1024 bytes. It is cut into strips
// of `lines` lines, each of `line` elements: 16, 32 or 64. Within a line, the number of each 16
// bytes is xored with that of the 128 bytes that hold them, modulo the line's length.
struct LocalMatrix {
  int buffer = -1;
  Expr offset;  // of its first element, in a line whose number is a multiple of 8
  int line = 0;
  int lines = 0;
  bool transposed = false;  // the terms of a product run across the lines, and not along them
};

// On sm_90, four warps start to multiply 64 rows with some columns, and define `results` as that
// plus `sums`, if there are any. Those may be used only after an Await. Each warp has 16 of the
// rows, and each vector 8 columns, laid out as for TileProduct().
struct GroupProduct {
  std::vector<Expr> results;
  std::vector<Expr> sums;
  // The rows, unless `left` has them. For each 16 terms, 8 lanes: two vectors of sums, narrowed.
  std::vector<Expr> rows;
  LocalMatrix left;
  LocalMatrix right;
  int terms = 0;  // a multiple of 16
};

// Waits until all but the last `pending` of what this thread has started are done: of its group
// products, or of its batches of asynchronous stores. A wait for stores first ends a batch.
struct Await {
  enum class What : uint8_t { kStores, kProducts };

  What what;
  int pending;
};

// Asks for the cache line at `offset`, which has one lane. A CPU ignores the guard, and there the
// offset may be out of range.
struct Prefetch {
  int buffer;
  Expr offset;
  Expr guard;
};

// A variable that starts as `initial`, becomes `next` (evaluated at the end of the body, all at
// once) on each turn, and keeps its last value after the loop. Either may have fewer lanes than it.
struct Carried {
  Expr variable;
  Expr initial;
  Expr next;
};

// for (counter = begin; counter < end; counter += step)
struct For {
  Expr counter;
  Expr begin;
  Expr end;
  Expr step;
  std::vector<Carried> carried;
  Body body;
};

struct If {
  Expr condition;  // one lane
  Body body;
};

// Waits for all threads of the block, the cluster or the warp, and orders their local accesses.
struct Barrier {
  bool cluster = false;
  bool warp = false;
  bool earlier_kernels = false;  // it waits for those instead: see LoopFunction::dependent
};

struct LoopStatement
    : std::variant<Evaluate, Read, Store, Prefetch, For, If, Barrier, GroupProduct, Await> {
  using variant::variant;
};

// The work of one block: a task on a CPU, a thread block on a GPU.
//
// Its arguments are 8-byte slots, each value in the low bytes: a pointer for each parameter buffer
// in order, then `scalars` (indices as 64 bits, bools as a byte), then the address of the fault
// record if `checks_indices`.
struct LoopFunction {
  // What it does, for people: letters, digits and underscores that Kiln chose. Not unique.
  std::string name;
  std::string schedule;  // the schedule record, for people
  std::shared_ptr<ExprPool> pool = std::make_shared<ExprPool>();
  std::vector<Buffer> buffers;  // parameters first
  std::vector<Expr> scalars;    // symbols: kIndex, kBool, or a 32- or 64-bit type
  // For some of the scalars that narrow indices are divided by, another: 2^63 / divisor + 1, as a
  // uint64. Below 2^31, n / divisor is then n * reciprocal >> 63.
  std::vector<std::pair<Expr, Expr>> reciprocals;
  Expr block;                   // a variable: the block's number in a one-dimensional grid
  Expr thread;                  // a variable, GPUs only: the thread's number in the block
  int max_threads = 1;          // no launch has larger blocks; always whole warps on a GPU
  int min_resident_blocks = 0;  // if set, keep registers low enough for this many on a processor
  int cluster = 1;              // consecutive blocks that form a cluster
  bool narrow_indices = false;  // every index that matters fits 32 signed bits
  bool checks_indices = false;  // or has any other check
  // On CUDA, it may start before the kernels ahead of it have ended, and lets the next do so too.
  // Each thread then waits for them at a barrier, before which it writes nothing. See
  // Launch::dependent.
  bool dependent = false;
  std::vector<Failure> failures;
  Body body;
  // Above 1, a launch runs this many independent members. Its arguments are then, for each member
  // in turn, the usual ones and the number of the block after its last. It makes no checks.
  int members = 1;
};

// Where each local buffer starts, in bytes, if they all lie in one array; and last, its size.
std::vector<int64_t> LocalOffsets(const LoopFunction& function);

// That size, if it is more than a GPU's kernel can declare, so that its launch must ask for it.
// Otherwise 0.
int64_t DynamicSharedBytes(const LoopFunction& function);

// If `offset` is base + Lane() for a base with one lane, that base. The base's facts and the
// buffer's alignment then say how wide an access may be. Otherwise null: each lane is on its own.
Expr ContiguousBase(Expr offset);

// Calls `visit` on each expression that a statement evaluates, nested ones too, in order.
void ForEachExpr(Body& body, absl::FunctionRef<void(Expr&)> visit);
void ForEachExpr(const Body& body, absl::FunctionRef<void(Expr)> visit);

}  // namespace kiln
