#include "codegen/gpu/source.h"

#include <algorithm>
#include <bit>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "codegen/gpu/arithmetic.h"
#include "codegen/gpu/group_product.h"
#include "codegen/gpu/memory.h"
#include "codegen/gpu/prelude.h"
#include "codegen/gpu/writer.h"
#include "codegen/support/faults.h"

namespace kiln {
namespace {

using absl::StrCat;

std::string BufferName(size_t buffer) { return StrCat("b", buffer); }

// The text is the user's, so nothing in it may mean anything to what reads the source.
std::string StringLiteral(const std::string& text) {
  std::string literal = "\"";
  for (const char c : text) {
    const bool plain = absl::ascii_isalnum(c) || c == ' ';
    literal += plain ? std::string(1, c) : absl::StrFormat("\\%03o", static_cast<unsigned char>(c));
  }
  return literal + '"';
}

class KernelEmitter {
 public:
  KernelEmitter(const LoopFunction& kernel, std::set<std::string>& functions)
      : kernel_(kernel), writer_(kernel), products_(writer_, functions) {}

  absl::StatusOr<std::string> Run(const std::string& name) {
    if (kernel_.members > 1) DeclareTable(name);
    if (!kernel_.schedule.empty()) writer_.Line("// ", kernel_.schedule);
    writer_.Block(Head(name), [&] {
      if (kernel_.dependent) writer_.Line("kiln_release_dependents();");
      DeclareLocals();
      EmitBody(kernel_.body);
    });
    KILN_RETURN_IF_ERROR(status_);
    return writer_.text();
  }

 private:
  struct Parameter {
    std::string type;
    std::string name;
  };

  std::vector<Parameter> Parameters() const {
    std::vector<Parameter> parameters;
    for (const Buffer& buffer : kernel_.buffers) {
      if (buffer.space != Space::kParameter) break;
      parameters.push_back({StrCat(buffer.written ? "" : "const ", MemoryType(buffer.dtype), "*"),
                            BufferName(parameters.size())});
    }
    for (size_t i = 0; i < kernel_.scalars.size(); ++i) {
      parameters.push_back({writer_.TypeOf(kernel_.scalars[i]), StrCat("s", i)});
    }
    if (kernel_.checks_indices) parameters.push_back({"i64*", "fault"});
    return parameters;
  }

  // The arguments of all members are one parameter, since only an array can be indexed.
  void DeclareTable(const std::string& name) {
    writer_.Line("struct ", name, "_table {");
    writer_.Line("  struct {");
    for (const Parameter& one : Parameters()) {
      writer_.Line("    alignas(8) ", one.type, " ", one.name, ";");
    }
    writer_.Line("    i64 end;");
    writer_.Line("  } members[", kernel_.members, "];");
    writer_.Line("};");
  }

  // Gives the block its member's arguments, and returns its number among that member's blocks.
  std::string FindMember() {
    writer_.Line("u32 member = 0, first = 0;");
    for (unsigned step = std::bit_floor(kernel_.members - 1U); step > 0; step /= 2) {
      writer_.Block(StrCat("if (member + ", step, " < ", kernel_.members, ")"), [&] {
        writer_.Line("const u32 end = (u32)table.members[member + ", step - 1, "].end;");
        writer_.Line("if (end <= kiln_block()) { member += ", step, "; first = end; }");
      });
    }
    for (const Parameter& one : Parameters()) {
      writer_.Line(one.type, " const ", one.name, " = table.members[member].", one.name, ";");
    }
    return "(kiln_block() - first)";
  }

  std::string Head(const std::string& name) {
    ValueParts parameters;
    for (const Parameter& one : Parameters()) parameters.push_back(StrCat(one.type, " ", one.name));
    if (kernel_.members > 1) parameters = {StrCat("const ", name, "_table table")};
    for (size_t i = 0; i < kernel_.scalars.size(); ++i) {
      writer_.values().Define(kernel_.scalars[i], {StrCat("s", i)});
    }
    const bool clustered = kernel_.cluster > 1;
    return StrCat(clustered ? "KILN_CLUSTER_KERNEL(" : "KILN_KERNEL(", name, ", ",
                  kernel_.max_threads, ", ", kernel_.min_resident_blocks, ",",
                  clustered ? StrCat(" ", kernel_.cluster, ",") : "", "\n    ",
                  absl::StrJoin(parameters, ", "), ")");
  }

  void DeclareLocals() {
    const bool is_dynamic = DynamicSharedBytes(kernel_) > 0;
    const std::vector<int64_t> offsets = LocalOffsets(kernel_);
    for (size_t i = 0; i < kernel_.buffers.size(); ++i) {
      const Buffer& buffer = kernel_.buffers[i];
      if (buffer.space != Space::kLocal) continue;
      const std::string array =
          StrCat(MemoryType(buffer.dtype), ", ", BufferName(i), ", ", buffer.elements);
      if (is_dynamic) {
        writer_.Line("KILN_DYNAMIC_SHARED(", array, ", ", offsets[i], ");");
      } else if (buffer.alignment > 16) {
        writer_.Line("KILN_ALIGNED_SHARED(", array, ", ", buffer.alignment, ");");
      } else {
        writer_.Line("KILN_SHARED(", array, ");");
      }
    }
    const std::string block = kernel_.members > 1 ? FindMember() : "kiln_block()";
    if (kernel_.block) Define(kernel_.block, {block});
    if (kernel_.thread) Define(kernel_.thread, {"kiln_thread()"});
  }

  void Define(Expr variable, const ValueParts& value, bool constant = true) {
    writer_.values().Define(variable, writer_.Declare(writer_.TypeOf(variable), value, constant));
  }

  void EmitBody(const Body& body) {
    for (const LoopStatement& statement : body) {
      std::visit([this](const auto& kind) { Emit(kind); },
                 static_cast<const LoopStatement::variant&>(statement));
    }
  }

  void Emit(const Evaluate& evaluate) { ValueOf(evaluate.value); }

  void Emit(const Prefetch& prefetch) {
    const std::string offset = ValueOf(prefetch.offset)[0];
    const std::string guard = ValueOf(prefetch.guard)[0];
    writer_.Line("kiln_prefetch(", BufferName(prefetch.buffer), " + ", offset, ", ", guard, ");");
  }

  void Emit(const Barrier& barrier) {
    if (barrier.earlier_kernels) return writer_.Line("kiln_await_earlier_kernels();");
    if (barrier.warp) return writer_.Line("kiln_warp_barrier();");
    const bool clustered = barrier.cluster && kernel_.cluster > 1;
    writer_.Line(clustered ? "kiln_cluster_barrier();" : "kiln_barrier();");
  }

  void Emit(const Read& read) {
    const Buffer& buffer = kernel_.buffers[read.buffer];
    std::string pointer = BufferName(read.buffer);
    if (read.peer && kernel_.cluster > 1) {
      pointer = StrCat("(const ", MemoryType(buffer.dtype), "*)kiln_peer(", pointer, ", ",
                       ValueOf(read.peer)[0], ")");
    }
    if (read.kind == Read::Kind::kTicket) {
      const std::string offset = ValueOf(read.offset)[0];
      const std::string guard = ValueOf(read.guard)[0];
      return Define(read.variable,
                    {StrCat(guard, " ? kiln_ticket(", pointer, " + ", offset, ") : 0")});
    }
    if (read.kind >= Read::Kind::kSquares) {
      const char* function =
          read.kind == Read::Kind::kSquares ? "kiln_squares(" : "kiln_transposed_squares(";
      const std::string row = FirstAddress(writer_, pointer, Prepare(read.offset, read.guard));
      const std::string words = writer_.Declare("kiln_b128", {StrCat(function, row, ")")})[0];
      return writer_.values().Define(read.variable,
                                     MakeParts(4, [&](int w) { return words + '.' + "xyzw"[w]; }));
    }
    const auto emit = read.kind == Read::Kind::kAwait ? EmitGpuAwait : EmitGpuLoad;
    Define(read.variable, emit(writer_, buffer, pointer, Prepare(read.offset, read.guard)));
  }

  void Emit(const Store& store) {
    const LaneAccess access = Prepare(store.offset, store.guard);
    if (store.asynchronous && store.value->op == Op::kLoad) return EmitCopy(store, access);
    EmitGpuStore(writer_, kernel_.buffers[store.buffer], BufferName(store.buffer), access,
                 Broadcast(store.value, access.lanes, /*narrow=*/false), store.combiner);
  }

  // C for how many lanes of `guard` are on. What all lanes share is tested once.
  std::string CountOfLanes(Expr guard, int lanes) {
    if (guard->lanes == 1) return StrCat("(", ValueOf(guard)[0], " ? ", lanes, " : 0)");
    for (const int side : {0, 1}) {
      if (guard->op != Op::kAnd || guard[side]->lanes > 1) continue;
      const std::string rest = CountOfLanes(guard[1 - side], lanes);
      return StrCat("(", ValueOf(guard[side])[0], " ? ", rest, " : 0)");
    }
    return StrCat("(", absl::StrJoin(ValueOf(guard), " + "), ")");
  }

  void EmitCopy(const Store& store, const LaneAccess& to) {
    const LaneAccess from(store.value[1], store.value[0]);
    if (from.base) ValueOf(from.base);
    const int element = ByteSize(store.value->dtype);
    const std::string count = CountOfLanes(from.guard, to.lanes);
    writer_.Line(IsTrue(store.guard) ? "" : StrCat("if (", writer_.Part(store.guard, 0), ") "),
                 from.guard->lanes > 1 ? StrCat("kiln_copy_part<", to.lanes)
                                       : StrCat("kiln_copy<", to.lanes * element),
                 ">(", FirstAddress(writer_, BufferName(store.buffer), to), ", ",
                 FirstAddress(writer_, BufferName(store.value->payload), from), ", ", count,
                 from.guard->lanes > 1 ? "" : StrCat(" * ", element), ");");
  }

  void Emit(const GroupProduct& product) {
    for (const auto* values : {&product.sums, &product.rows}) {
      for (Expr value : *values) ValueOf(value);
    }
    const auto start = [&](const LocalMatrix& matrix) {
      return StrCat(BufferName(matrix.buffer), " + ", ValueOf(matrix.offset)[0]);
    };
    const std::string left = product.rows.empty() ? start(product.left) : "";
    products_.Start(product, left, start(product.right));
  }

  void Emit(const Await& await) {
    if (await.what == Await::What::kProducts) return products_.Await(await.pending);
    writer_.Line("kiln_await_copies<", await.pending, ">();");
    // Only the matrices of group products are aligned so far.
    const auto is_matrix = [](const Buffer& buffer) { return buffer.alignment >= 1024; };
    if (std::ranges::any_of(kernel_.buffers, is_matrix)) writer_.Line("kiln_publish_matrices();");
  }

  void Emit(const If& branch) {
    writer_.Block(StrCat("if (", ValueOf(branch.condition)[0], ")"),
                  [&] { EmitBody(branch.body); });
  }

  void Emit(const For& loop) {
    const std::string begin = ValueFor(loop.counter, loop.begin)[0];
    const std::string end = ValueFor(loop.counter, loop.end)[0];
    const std::string step = ValueFor(loop.counter, loop.step)[0];
    for (const Carried& one : loop.carried) {
      Define(one.variable, ValueFor(one.variable, one.initial), /*constant=*/false);
    }
    const std::string counter = writer_.NewName();
    // Schedules unroll what is worth it. More would only cost compile time and registers.
    writer_.Line("#pragma unroll 1");
    writer_.Block(StrCat("for (", writer_.TypeOf(loop.counter), " ", counter, " = ", begin, "; ",
                         counter, " < ", end, "; ", counter, " += ", step, ")"),
                  [&] {
                    writer_.values().Define(loop.counter, {counter});
                    EmitBody(loop.body);
                    Advance(loop.carried);
                  });
  }

  // All at once: a next value that only renames carried variables is copied before any changes.
  void Advance(std::span<const Carried> carried) {
    std::vector<ValueParts> next;
    for (const Carried& one : carried) {
      next.push_back(ValueFor(one.variable, one.next));
      const Op op = one.next->op;
      if (op == Op::kVariable || op == Op::kSwapLanes || op == Op::kExtractLane) {
        next.back() = writer_.Declare(writer_.TypeOf(one.variable), next.back());
      }
    }
    for (size_t i = 0; i < carried.size(); ++i) {
      const ValueParts& names = writer_.values()[carried[i].variable];
      writer_.Line(absl::StrJoin(
          MakeParts(static_cast<int>(names.size()),
                    [&](int part) { return StrCat(names[part], " = ", next[i][part], ";"); }),
          " "));
    }
  }

  LaneAccess Prepare(Expr offset, Expr guard) {
    const LaneAccess access(offset, guard);
    for (Expr input : access.Inputs()) ValueOf(input);
    return access;
  }

  ValueParts Broadcast(Expr value, int lanes, bool narrow) {
    ValueOf(value);
    return MakeParts(PartCount(value->dtype, lanes),
                     [&](int part) { return writer_.Operand(value, part, narrow); });
  }

  // With the lanes and the width of `variable`.
  ValueParts ValueFor(Expr variable, Expr value) {
    return Broadcast(value, variable->lanes, writer_.IsNarrow(variable));
  }

  const ValueParts& ValueOf(Expr expr) {
    return writer_.values().Evaluate(expr, [this](Expr node) {
      ValueParts parts = EmitNode(node);
      if (parts.empty()) {
        status_.Update(CannotEmit(node));
        parts.resize(PartCount(node->dtype, node->lanes));
      }
      return parts;
    });
  }

  ValueParts EmitNode(Expr node) {
    if (node->op == Op::kLoad) {
      const auto buffer = static_cast<size_t>(node->payload);
      return writer_.Declare(writer_.TypeOf(node), EmitGpuLoad(writer_, kernel_.buffers[buffer],
                                                               BufferName(buffer), AccessOf(node)));
    }
    if (node->op == Op::kCheckIndex && kernel_.checks_indices) return EmitCheckIndex(node);
    if (node->op == Op::kCheck && kernel_.checks_indices) return EmitCheck(node);
    return EmitGpuArithmetic(writer_, node);
  }

  ValueParts EmitCheck(Expr node) {
    const Failure& failure = kernel_.failures[node->payload];
    const ValueParts faulty = MakeParts(node->lanes, [&](int lane) {
      return StrCat("(", writer_.Part(node[0], lane), " & !", writer_.Part(node[1], lane), ")");
    });
    writer_.Line("if (", absl::StrJoin(faulty, " | "), ") kiln_fault(fault, 0, 0, ",
                 StatusOf(failure), ", ", StringLiteral(MessageOf(failure)), ");");
    return MakeParts(node->lanes, [&](int lane) { return writer_.Part(node[1], lane); });
  }

  // One branch for all lanes.
  ValueParts EmitCheckIndex(Expr node) {
    auto each_lane = [&](absl::FunctionRef<std::string(int)> part) {
      return MakeParts(node->lanes, part);
    };
    const ValueParts in_range =
        writer_.Declare("bool", each_lane([&](int lane) {
                          return StrCat("(u64)", writer_.Part(node[1], lane), " < (u64)",
                                        writer_.Part(node[2], lane));
                        }));
    const ValueParts faulty =
        writer_.Declare("bool", each_lane([&](int lane) {
                          return StrCat(writer_.Part(node[0], lane), " & !", in_range[lane]);
                        }));
    auto at_fault = [&](Expr operand) {
      std::string choice;
      for (int lane = operand->lanes - 1; lane > 0; --lane) {
        absl::StrAppend(&choice, faulty[lane], " ? ", writer_.Part(operand, lane), " : ");
      }
      return choice + writer_.Part(operand, 0);
    };
    writer_.Line("if (", absl::StrJoin(faulty, " | "), ") kiln_fault(fault, ", at_fault(node[1]),
                 ", ", at_fault(node[2]), ");");
    return writer_.Declare(writer_.TypeOf(node), each_lane([&](int lane) {
                             return StrCat(in_range[lane], " ? ", writer_.Part(node[1], lane),
                                           " : 0");
                           }));
  }

  const LoopFunction& kernel_;
  GpuWriter writer_;
  GroupProducts products_;
  absl::Status status_;
};

}  // namespace

absl::StatusOr<std::string> EmitGpuSource(std::span<const NamedKernel> kernels,
                                          const Target& target) {
  std::set<std::string> functions;
  std::string source;
  for (const NamedKernel& kernel : kernels) {
    KILN_ASSIGN_OR_RETURN(const std::string text,
                          KernelEmitter(*kernel.function, functions).Run(kernel.name));
    absl::StrAppend(&source, "\n", text);
  }
  return StrCat(GpuPrelude(target), GroupProductPrelude(functions), source);
}

}  // namespace kiln
