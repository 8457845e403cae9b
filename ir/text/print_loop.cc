// ToString() of lowered kernels.
#include "absl/strings/str_cat.h"
#include "ir/expr/reducer.h"
#include "ir/lowered/loop.h"
#include "ir/text/print.h"
#include "ir/text/print_lowered.h"

namespace kiln {
namespace {

std::string BufferName(int buffer) { return absl::StrCat("b", buffer); }

class LoopPrinter {
 public:
  explicit LoopPrinter(std::string* out) : printer_(out, BufferName) {}

  void Print(const LoopFunction& function) {
    printer_.Open(absl::StrCat("kernel ", function.name));
    printer_.Line(absl::StrCat("schedule ", function.schedule));
    printer_.Line(absl::StrCat("threads ", function.max_threads, ", resident ",
                               function.min_resident_blocks, ", cluster ", function.cluster,
                               ", indices of ", function.narrow_indices ? 32 : 64, " bits"));
    if (function.members > 1) printer_.Line(absl::StrCat("members ", function.members));
    if (function.dependent) printer_.Line("dependent");
    for (size_t b = 0; b < function.buffers.size(); ++b) {
      const Buffer& buffer = function.buffers[b];
      printer_.Line(absl::StrCat(
          "buffer ", BufferName(static_cast<int>(b)), ": ", std::string(Name(buffer.dtype)),
          buffer.space == Space::kLocal ? absl::StrCat("[", buffer.elements, "] local") : "",
          " aligned ", buffer.alignment, buffer.written ? " written" : "",
          buffer.streamed ? " streamed" : "", buffer.early ? " early" : ""));
    }
    for (Expr scalar : function.scalars) printer_.Line(absl::StrCat("scalar ", Declared(scalar)));
    for (const auto& [divisor, reciprocal] : function.reciprocals) {
      printer_.Line(
          absl::StrCat(printer_.Text(reciprocal), " divides by ", printer_.Text(divisor)));
    }
    for (const Failure& failure : function.failures) printer_.Line("failure " + ToString(failure));
    printer_.SetName(function.block, "block");
    printer_.Line(Declared(function.block));
    if (function.thread) {
      printer_.SetName(function.thread, "thread");
      printer_.Line(Declared(function.thread));
    }
    Print(function.body);
    printer_.Close();
  }

 private:
  std::string Declared(Expr leaf) {
    return absl::StrCat(printer_.Text(leaf), ": ", TypeToString(leaf));
  }

  std::string Place(int buffer, Expr offset, Expr guard) {
    std::string place = absl::StrCat(BufferName(buffer), "[", printer_.Text(offset), "]");
    if (!IsTrue(guard)) absl::StrAppend(&place, " if ", printer_.Text(guard));
    return place;
  }

  void Print(const Body& body) {
    for (const LoopStatement& statement : body) {
      std::visit([&](const auto& kind) { Print(kind); }, statement);
    }
  }

  void Print(const Evaluate& evaluate) { printer_.Define(evaluate.value); }

  void Print(const Read& read) {
    std::string place = Place(read.buffer, read.offset, read.guard);
    if (read.peer) absl::StrAppend(&place, " of block ", printer_.Text(read.peer));
    constexpr const char* kVerbs[] = {"read ", "ticket ", "await ", "squares ",
                                      "transposed squares "};
    printer_.Line(
        absl::StrCat(kVerbs[static_cast<int>(read.kind)], Declared(read.variable), " = ", place));
  }

  void Print(const Store& store) {
    const std::string verb = store.combiner == Combiner::kReplace
                                 ? (store.asynchronous ? "start to store" : "store")
                                 : "atomic." + std::string(Name(store.combiner));
    const std::string value = printer_.Text(store.value);
    const std::string place = Place(store.buffer, store.offset, store.guard);
    printer_.Line(absl::StrCat(verb, " ", value, " to ", place));
  }

  void Print(const Prefetch& prefetch) {
    printer_.Line(
        absl::StrCat("prefetch ", Place(prefetch.buffer, prefetch.offset, prefetch.guard)));
  }

  void Print(const For& loop) {
    for (const Carried& carried : loop.carried) {
      const std::string initial = printer_.Text(carried.initial);
      printer_.Line(absl::StrCat("carry ", Declared(carried.variable), " = ", initial));
    }
    const std::string range = printer_.List(std::vector{loop.begin, loop.end, loop.step});
    printer_.Open(absl::StrCat("for ", Declared(loop.counter), " in range(", range, ")"));
    Print(loop.body);
    for (const Carried& carried : loop.carried) {
      const std::string next = printer_.Text(carried.next);
      printer_.Line(absl::StrCat("next ", printer_.Text(carried.variable), " = ", next));
    }
    printer_.Close();
  }

  void Print(const If& branch) {
    printer_.Open(absl::StrCat("if ", printer_.Text(branch.condition)));
    Print(branch.body);
    printer_.Close();
  }

  std::string Matrix(const LocalMatrix& matrix) {
    return absl::StrCat(BufferName(matrix.buffer), "[", printer_.Text(matrix.offset), "] in ",
                        matrix.lines, " x ", matrix.line, matrix.transposed ? " transposed" : "");
  }

  void Print(const GroupProduct& product) {
    const std::string left =
        product.rows.empty() ? Matrix(product.left) : printer_.List(product.rows);
    const std::string right = Matrix(product.right);
    const std::string sums = printer_.List(product.sums);
    printer_.Line(absl::StrCat("multiply ", printer_.List(product.results), " = (", sums, ") + (",
                               left, ") @ (", right, ") over ", product.terms));
  }

  void Print(const Await& await) {
    printer_.Line(absl::StrCat("await ", await.what == Await::What::kStores ? "stores" : "products",
                               " but ", await.pending));
  }

  void Print(const Barrier& barrier) {
    if (barrier.earlier_kernels) return printer_.Line("wait for earlier kernels");
    printer_.Line(barrier.cluster ? "barrier cluster" : barrier.warp ? "barrier warp" : "barrier");
  }

  ExprPrinter printer_;
};

}  // namespace

std::string ToString(const LoopFunction& function) {
  std::string text;
  LoopPrinter(&text).Print(function);
  return text;
}

}  // namespace kiln
