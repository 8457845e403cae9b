#include "codegen/gpu/memory.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstdlib>

#include "absl/strings/str_join.h"
#include "ir/expr/reducer.h"

namespace kiln {
namespace {

using absl::StrCat;

constexpr int kWidestAccess = 16;

const char* ChunkType(int bytes) {
  constexpr const char* kTypes[] = {"u8", "u16", "u32", "kiln_b64", "kiln_b128"};
  return kTypes[std::countr_zero(static_cast<unsigned>(bytes))];
}

// An access cut into chunks that one instruction each moves. Positions count elements in the
// order of memory, which for a reversed access is not that of the lanes.
class Transfer {
 public:
  Transfer(GpuWriter& writer, const Buffer& buffer, const std::string& pointer,
           const LaneAccess& access)
      : writer_(writer),
        buffer_(buffer),
        pointer_(pointer),
        access_(access),
        local_(buffer.space == Space::kLocal),
        element_(ByteSize(buffer.dtype)),
        width_(element_) {
    if (!access.IsDense()) return;
    const int alignment = local_ ? kWidestAccess : std::max(buffer.alignment, element_);
    width_ =
        std::min(access.Alignment(element_, alignment, kWidestAccess), access.lanes * element_);
  }

  ValueParts Load() {
    DeclareGuards();
    Bits bits = LoadChunks(width_, chunk_guards_);
    if (!leftover_guards_.empty()) {
      const Bits leftovers = Regroup(LoadChunks(element_, leftover_guards_), bits.bytes);
      for (size_t i = 0; i < bits.pieces.size(); ++i) {
        bits.pieces[i] = StrCat("(", bits.pieces[i], " | ", leftovers.pieces[i], ")");
      }
    }
    return InOtherOrder(FromBits(buffer_.dtype, access_.lanes, bits));
  }

  ValueParts Await() {
    const ValueParts words = writer_.Declare("u64", ValueParts(access_.lanes, "0"), false);
    writer_.Block(StrCat("while (", writer_.Part(access_.guard, 0), ")"), [&] {
      for (int position = 0; position < access_.lanes; ++position) {
        writer_.Line(words[LaneAt(position)], " = kiln_peek(", Address(position), ");");
      }
      writer_.Line("if (", absl::StrJoin(words, " && "), ") break;");
      writer_.Line("kiln_pause();");
    });
    return words;
  }

  void Store(const ValueParts& value) {
    DeclareGuards();
    const Bits bits = ToBits(buffer_.dtype, InOtherOrder(value));
    StoreChunks(width_, chunk_guards_, bits);
    if (!leftover_guards_.empty()) StoreChunks(element_, leftover_guards_, bits);
  }

  void CombineAtomically(Combiner combiner, const ValueParts& value) {
    const DType type = buffer_.dtype;
    const ValueParts parts = InOtherOrder(value);
    // Sums of four floats or of two halves have an instruction of their own.
    const bool may_join = combiner == Combiner::kSum && !local_ && access_.guard->lanes == 1;
    const int joined = type == DType::kFloat32 ? 4 : IsHalf(type) ? 2 : 1;
    const int count = may_join && width_ >= joined * element_ ? joined : 1;
    const std::string format = type == DType::kFloat16    ? "_f16"
                               : type == DType::kBFloat16 ? "_bf16"
                                                          : "";
    for (int position = 0; position < access_.lanes; position += count) {
      std::string function =
          StrCat("kiln_atomic", format, "<kiln_", std::string(Name(combiner)), "_of>");
      std::string data = StrCat("(", MemoryType(type), ")", parts[IsHalf(type) ? 0 : position]);
      if (IsHalf(type)) data = StrCat(parts[position / 2], position % 2 == 0 ? "" : " >> 16");
      if (count == 4) data = absl::StrJoin(std::span(parts).subspan(position, 4), ", ");
      if (count > 1) function = StrCat("kiln_atomic_add", format, "_x", count);
      if (count == 1 && combiner == Combiner::kSum && element_ >= 4) {
        function = local_ ? "kiln_shared_add" : "kiln_atomic_add";
      }
      writer_.Line("if (", writer_.Part(access_.guard, LaneAt(position)), ") ", function, "(",
                   Address(position), ", ", data, ");");
    }
  }

 private:
  int LaneAt(int position) const {
    return access_.step == -1 ? access_.lanes - 1 - position : position;
  }

  // From the order of lanes to that of memory, or back.
  ValueParts InOtherOrder(const ValueParts& parts) const {
    if (access_.step != -1) return parts;
    return Permute(buffer_.dtype, parts, access_.lanes, [this](int lane) { return LaneAt(lane); });
  }

  // A chunk moves whole if all of its lanes are on. Otherwise those that are move one by one.
  void DeclareGuards() {
    const int per_chunk = width_ / element_;
    auto guard = [&](int position) { return writer_.Part(access_.guard, LaneAt(position)); };
    if (access_.guard->lanes == 1 || per_chunk == 1) {
      chunk_guards_ = MakeParts(access_.lanes / per_chunk, guard);
      return;
    }
    chunk_guards_ = writer_.Declare(
        "bool", MakeParts(access_.lanes / per_chunk, [&](int chunk) {
          return absl::StrJoin(
              MakeParts(per_chunk, [&](int i) { return guard(chunk * per_chunk + i); }), " & ");
        }));
    leftover_guards_ = MakeParts(access_.lanes, [&](int position) {
      return StrCat(guard(position), " & !", chunk_guards_[position / per_chunk]);
    });
  }

  // The constant goes last, where it becomes the instruction's own offset.
  std::string Address(int position) const {
    std::string address = pointer_;
    if (access_.base) absl::StrAppend(&address, " + ", writer_.Part(access_.base, 0));
    if (access_.scattered)
      absl::StrAppend(&address, " + ", writer_.Part(access_.scattered, position));
    if (access_.stride && position > 0) {
      absl::StrAppend(&address, " + ", position, "ll * ", writer_.Part(access_.stride, 0));
    }
    const int64_t constant = access_.IsDense() ? access_.LowestConstant() + position
                                               : access_.constant + position * access_.step;
    if (constant != 0) absl::StrAppend(&address, constant < 0 ? " - " : " + ", std::abs(constant));
    return address;
  }

  std::string LoadChunk(int bytes, const std::string& address, const std::string& guard) const {
    if (!local_) {
      // A fetch may be moved above the wait for the kernel that writes what it reads.
      const bool may_change = buffer_.written || writer_.kernel().dependent;
      const char* verb = buffer_.streamed ? "kiln_stream" : may_change ? "kiln_load" : "kiln_fetch";
      return StrCat(verb, bytes, "(", address, ", ", guard, ")");
    }
    const std::string chunk = StrCat("*(const ", ChunkType(bytes), "*)(", address, ")");
    return IsTrue(access_.guard) ? chunk
                                 : StrCat(guard, " ? ", chunk, " : ", ChunkType(bytes), "()");
  }

  Bits LoadChunks(int bytes, const ValueParts& guards) {
    const ValueParts chunks = writer_.Declare(
        ChunkType(std::max(bytes, 4)), MakeParts(static_cast<int>(guards.size()), [&](int chunk) {
          return LoadChunk(bytes, Address(chunk * bytes / element_), guards[chunk]);
        }));
    if (bytes <= 4) return {chunks, bytes};
    Bits words{.bytes = 4};
    for (const std::string& chunk : chunks) {
      for (int word = 0; word < bytes / 4; ++word)
        words.pieces.push_back(chunk + '.' + "xyzw"[word]);
    }
    return words;
  }

  void StoreChunks(int bytes, const ValueParts& guards, const Bits& bits) {
    const ValueParts pieces = Regroup(bits, std::min(bytes, 4)).pieces;
    const int words = (bytes + 3) / 4;
    auto piece = pieces.begin();
    for (int chunk = 0; chunk < guards.size(); ++chunk, piece += words) {
      const std::string address = Address(chunk * bytes / element_);
      const std::string data = absl::StrJoin(piece, piece + words, ", ");
      if (local_) {
        writer_.Line(IsTrue(access_.guard) ? "" : StrCat("if (", guards[chunk], ") "), "*(",
                     ChunkType(bytes), "*)(", address,
                     ") = ", words > 1 ? StrCat("{", data, "}") : data, ";");
      } else {
        writer_.Line("kiln_store", bytes, "(", address, ", ", guards[chunk], ", ", data, ");");
      }
    }
  }

  GpuWriter& writer_;
  const Buffer& buffer_;
  const std::string& pointer_;
  const LaneAccess& access_;
  bool local_;
  int element_;  // bytes
  int width_;    // of a chunk, in bytes
  ValueParts chunk_guards_;
  ValueParts leftover_guards_;
};

}  // namespace

std::string FirstAddress(const GpuWriter& writer, const std::string& pointer,
                         const LaneAccess& access) {
  return StrCat(pointer, access.base ? StrCat(" + ", writer.Part(access.base, 0)) : "",
                access.constant != 0 ? StrCat(" + ", access.constant) : "");
}

ValueParts EmitGpuLoad(GpuWriter& writer, const Buffer& buffer, const std::string& pointer,
                       const LaneAccess& access) {
  return Transfer(writer, buffer, pointer, access).Load();
}

ValueParts EmitGpuAwait(GpuWriter& writer, const Buffer& buffer, const std::string& pointer,
                        const LaneAccess& access) {
  return Transfer(writer, buffer, pointer, access).Await();
}

void EmitGpuStore(GpuWriter& writer, const Buffer& buffer, const std::string& pointer,
                  const LaneAccess& access, const ValueParts& value, Combiner combiner) {
  Transfer transfer(writer, buffer, pointer, access);
  if (combiner == Combiner::kReplace) {
    transfer.Store(value);
  } else {
    transfer.CombineAtomically(combiner, value);
  }
}

}  // namespace kiln
