#include "codegen/llvm/memory.h"

#include "codegen/llvm/helpers.h"
#include "llvm/Analysis/VectorUtils.h"
#include "llvm/IR/IRBuilder.h"
#include "llvm/IR/InlineAsm.h"
#include "llvm/IR/IntrinsicsX86.h"
#include "llvm/IR/MDBuilder.h"
#include "llvm/IR/Module.h"

namespace kiln {
namespace {

using llvm::Value;

constexpr int kLargestVectorBytes = 64 * 8;
constexpr llvm::Align kUnaligned;

int VectorLanes(llvm::Type* type) {
  return static_cast<int>(llvm::cast<llvm::FixedVectorType>(type)->getNumElements());
}

DType InMemory(DType type) {
  if (type == DType::kBool) return DType::kUInt8;
  return type == DType::kIndex ? DType::kInt64 : type;
}

// Whether `guard` is sure to hold for any value that passes `check`.
bool HoldsInRange(Expr guard, Expr check) {
  const auto is_checked = [&](Expr value) { return value == check || value == check[1]; };
  const auto is_bound = [&](Expr term) {
    if (term->op == Op::kLessEqual) return IntegerOf(term[0]) == 0 && is_checked(term[1]);
    return term->op == Op::kLess && is_checked(term[0]) &&
           IntegerOf(term[1]) == IntegerOf(check[2]);
  };
  for (; guard->op == Op::kAnd; guard = guard[0]) {
    if (!is_bound(guard[1])) return false;
  }
  return IsTrue(guard) || is_bound(guard);
}

}  // namespace

Value* AllocateOnStack(llvm::IRBuilderBase& builder, int64_t bytes) {
  llvm::BasicBlock& entry = builder.GetInsertBlock()->getParent()->getEntryBlock();
  llvm::AllocaInst* array = llvm::IRBuilder<>(&entry, entry.begin())
                                .CreateAlloca(llvm::ArrayType::get(builder.getInt8Ty(), bytes));
  array->setAlignment(llvm::Align(64));
  return array;
}

LlvmMemory::LlvmMemory(llvm::IRBuilderBase& builder, const LlvmArithmetic& arithmetic,
                       const ScopedValues<Value*>& values, const Target& target)
    : builder_(builder), arithmetic_(arithmetic), values_(values), target_(target) {
  llvm::MDBuilder metadata(builder.getContext());
  read_only_ = llvm::MDNode::get(
      builder.getContext(),
      metadata.createAliasScope("read-only", metadata.createAliasScopeDomain("kiln")));
}

Value* LlvmMemory::Load(const Buffer& buffer, Value* data, const LaneAccess& access) {
  Value* value = LookUp(buffer, data, access);
  if (value == nullptr) {
    const Place place = Locate(buffer.dtype, data, access, /*stores=*/false);
    value = access.scattered ? Gather(place) : LoadFrom(place, buffer);
  }
  if (access.step == -1) value = builder_.CreateVectorReverse(value);
  if (buffer.dtype == DType::kBool) return builder_.CreateIsNotNull(value);
  if (buffer.dtype != DType::kIndex) return value;
  return builder_.CreateTrunc(value, arithmetic_.TypeOf(DType::kIndex, access.lanes));
}

void LlvmMemory::Store(const Buffer& buffer, Value* data, const LaneAccess& access, Value* value) {
  const Place place = Locate(buffer.dtype, data, access, /*stores=*/true);
  if (buffer.dtype == DType::kBool) value = builder_.CreateZExt(value, place.type);
  if (buffer.dtype == DType::kIndex) value = builder_.CreateSExt(value, place.type);
  StoreTo(place, buffer, access.step == -1 ? builder_.CreateVectorReverse(value) : value);
}

LlvmMemory::Place LlvmMemory::Locate(DType type, Value* data, const LaneAccess& access,
                                     bool stores) {
  Place place{.type = arithmetic_.TypeOf(InMemory(type), access.lanes), .address = data};
  llvm::Type* element = place.type->getScalarType();
  if (access.base) place.address = builder_.CreateGEP(element, data, values_[access.base]);
  if (const int64_t constant = access.IsDense() ? access.LowestConstant() : access.constant) {
    place.address = builder_.CreateGEP(element, place.address, builder_.getInt64(constant));
  }
  if (access.scattered) {
    place.offsets = values_[access.scattered];
  } else if (!access.IsDense()) {
    place.step = access.stride ? values_[access.stride] : builder_.getInt64(access.step);
  }

  Value* guard = values_[access.guard];
  if (access.guard->lanes > 1) {
    place.mask = access.step == -1 ? builder_.CreateVectorReverse(guard) : guard;
    // A mask must fit the word of MaskOf(), even with twice the lanes.
    const bool loads_every_other =
        !stores && access.step == 2 && access.lanes <= 32 && HasMaskedInstruction(place);
    if (place.step != nullptr && !loads_every_other) {
      Value* steps = builder_.CreateVectorSplat(access.lanes, std::exchange(place.step, nullptr));
      place.offsets = builder_.CreateMul(steps, builder_.CreateStepVector(steps->getType()));
    }
  } else if (!IsTrue(access.guard)) {
    place.address = builder_.CreateSelect(guard, place.address, Decoy(stores));
    for (Value** spread : {&place.step, &place.offsets}) {
      if (*spread == nullptr) continue;
      *spread =
          builder_.CreateSelect(guard, *spread, llvm::Constant::getNullValue((*spread)->getType()));
    }
  }
  return place;
}

// Where an access goes when its guard is false: zeros to read, or bytes that nothing reads.
Value* LlvmMemory::Decoy(bool stores) {
  if (stores) {
    if (sink_ == nullptr) sink_ = AllocateOnStack(builder_, kLargestVectorBytes);
    return sink_;
  }
  llvm::Module& module = *builder_.GetInsertBlock()->getModule();
  constexpr const char* kName = "kiln.zeros";
  if (Value* zeros = module.getNamedGlobal(kName)) return zeros;
  llvm::Type* type = llvm::ArrayType::get(builder_.getInt8Ty(), kLargestVectorBytes);
  return new llvm::GlobalVariable(module, type, /*isConstant=*/true,
                                  llvm::GlobalValue::PrivateLinkage,
                                  llvm::Constant::getNullValue(type), kName);
}

Value* LlvmMemory::LaneAddress(const Place& place, int lane) {
  if (lane == 0) return place.address;
  return builder_.CreateGEP(place.type->getScalarType(), place.address,
                            builder_.CreateMul(place.step, builder_.getInt64(lane)));
}

// Lanes that are off read the decoy, which takes no branch.
Value* LlvmMemory::Gather(const Place& place) {
  Value* addresses = builder_.CreateGEP(place.type->getScalarType(), place.address, place.offsets);
  if (place.mask != nullptr) {
    Value* zeros = builder_.CreateVectorSplat(VectorLanes(place.type), Decoy(/*stores=*/false));
    addresses = builder_.CreateSelect(place.mask, addresses, zeros);
  }
  return builder_.CreateMaskedGather(place.type, addresses, kUnaligned);
}

// A table that fits two registers is permuted, which is faster than a gather. All of it may be
// read, since any index that passes the check may. Null for any other access.
Value* LlvmMemory::LookUp(const Buffer& buffer, Value* data, const LaneAccess& access) {
  const int width = target_.vector_bytes / 4;
  const Expr offset = access.scattered;
  if (!offset || ByteSize(buffer.dtype) > 4 || access.lanes % width != 0 || width < 8) {
    return nullptr;
  }
  const bool has_base = offset->op == Op::kAdd && offset[0]->lanes == 1;
  const Expr index = has_base ? offset[1] : offset;
  if (index->op != Op::kCheckIndex || !IsTrue(index[0])) return nullptr;
  const int64_t entries = IntegerOf(index[2]).value_or(0);
  if (entries < 2 || entries > int64_t{2} * width || !HoldsInRange(access.guard, index))
    return nullptr;

  const auto vector_of = [&](int bits, int64_t lanes) {
    return llvm::FixedVectorType::get(builder_.getIntNTy(bits), lanes);
  };
  const auto slice = [&](Value* vector, int first) {
    const int there = std::min(width, VectorLanes(vector->getType()) - first);
    return builder_.CreateShuffleVector(vector,
                                        llvm::createSequentialMask(first, there, width - there));
  };
  const int bits = 8 * ByteSize(buffer.dtype);
  if (has_base) data = builder_.CreateGEP(builder_.getIntNTy(bits), data, values_[offset[0]]);
  Value* table = builder_.CreateZExt(LoadFrom({vector_of(bits, entries), data}, buffer),
                                     vector_of(32, entries));
  Value* indices = builder_.CreateTrunc(values_[index], vector_of(32, access.lanes));
  const llvm::Intrinsic::ID permute =
      width == 8 ? llvm::Intrinsic::x86_avx2_permd : llvm::Intrinsic::x86_avx512_permvar_si_512;
  llvm::SmallVector<Value*, 4> parts;
  for (int lane = 0; lane < access.lanes; lane += width) {
    Value* own = slice(indices, lane);
    const auto from = [&](int first) {
      return builder_.CreateIntrinsic(permute, {}, {slice(table, first), own});
    };
    parts.push_back(from(0));
    if (entries <= width) continue;
    // A blend looks at the sign.
    Value* is_high = builder_.CreateIsNeg(builder_.CreateShl(own, 31 - llvm::Log2_32(width)));
    parts.back() = builder_.CreateSelect(is_high, from(width), parts.back());
  }
  Value* found = parts.size() == 1 ? parts[0] : llvm::concatenateVectors(builder_, parts);
  found = builder_.CreateSelect(values_[access.guard], found,
                                llvm::Constant::getNullValue(found->getType()));
  return builder_.CreateBitCast(builder_.CreateTrunc(found, vector_of(bits, access.lanes)),
                                arithmetic_.TypeOf(InMemory(buffer.dtype), access.lanes));
}

Value* LlvmMemory::LoadFrom(const Place& place, const Buffer& buffer) {
  llvm::Type* element = place.type->getScalarType();
  auto load = [&](llvm::Type* type, Value* address) {
    return WithAliasScope(builder_.CreateAlignedLoad(type, address, kUnaligned), buffer);
  };
  if (place.mask != nullptr && place.step != nullptr) {
    // Twice the lanes, of which the odd ones are off.
    const int lanes = VectorLanes(place.type);
    llvm::SmallVector<int, 32> spread;
    llvm::SmallVector<int, 16> evens;
    for (int lane = 0; lane < lanes; ++lane) {
      spread.append({lane, lanes});
      evens.push_back(2 * lane);
    }
    Value* off = llvm::Constant::getNullValue(place.mask->getType());
    const Place dense{.type = llvm::FixedVectorType::get(element, 2 * lanes),
                      .address = place.address,
                      .mask = builder_.CreateShuffleVector(place.mask, off, spread)};
    return builder_.CreateShuffleVector(LoadFrom(dense, buffer), evens);
  }
  if (place.mask != nullptr) {
    if (!HasMaskedInstruction(place)) {
      return CallMaskedLoad(builder_, place.type, place.address, place.offsets, place.mask);
    }
    return WithAliasScope(builder_.CreateMaskedLoad(place.type, place.address, kUnaligned,
                                                    MaskOf(place, /*stores=*/false),
                                                    llvm::Constant::getNullValue(place.type)),
                          buffer);
  }
  if (place.step == nullptr) return load(place.type, place.address);

  const int lanes = VectorLanes(place.type);
  if (place.step == builder_.getInt64(2) && !buffer.written) {
    // Two vectors that overlap by one element, so that neither reaches past the last lane.
    Value* low = load(place.type, place.address);
    Value* high = load(place.type, builder_.CreateConstGEP1_64(element, place.address, lanes - 1));
    llvm::SmallVector<int, 16> sources;
    for (int lane = 0; lane < lanes; ++lane)
      sources.push_back(2 * lane + (2 * lane < lanes ? 0 : 1));
    return builder_.CreateShuffleVector(low, high, sources);
  }
  Value* vector = llvm::PoisonValue::get(place.type);
  for (int lane = 0; lane < lanes; ++lane) {
    vector = builder_.CreateInsertElement(vector, load(element, LaneAddress(place, lane)), lane);
  }
  return vector;
}

void LlvmMemory::StoreTo(const Place& place, const Buffer& buffer, Value* value) {
  auto store = [&](Value* part, Value* address) {
    WithAliasScope(builder_.CreateAlignedStore(part, address, kUnaligned), buffer);
  };
  if (place.mask != nullptr && HasMaskedInstruction(place)) {
    WithAliasScope(builder_.CreateMaskedStore(value, place.address, kUnaligned,
                                              MaskOf(place, /*stores=*/true)),
                   buffer);
  } else if (place.mask != nullptr) {
    CallMaskedStore(builder_, value, place.address, place.offsets, place.mask);
  } else if (place.offsets != nullptr) {
    Value* addresses =
        builder_.CreateGEP(place.type->getScalarType(), place.address, place.offsets);
    builder_.CreateMaskedScatter(value, addresses, kUnaligned);
  } else if (place.step != nullptr) {
    for (int lane = 0; lane < VectorLanes(place.type); ++lane) {
      store(builder_.CreateExtractElement(value, lane), LaneAddress(place, lane));
    }
  } else {
    store(value, place.address);
  }
}

// LLVM 22 miscompiles two kinds of access once it knows their masks. An empty asm hides the mask
// from it. This can go with those faults.
Value* LlvmMemory::MaskOf(const Place& place, bool stores) {
  // If it splits a load for AVX2 and only then finds one half's mask all false, it loads that half
  // unmasked.
  const bool is_split = target_.vector_bytes == 32 && place.type->getPrimitiveSizeInBits() > 256 &&
                        !llvm::isa<llvm::Constant>(place.mask);
  // If AVX-512 narrows a value as it stores it, and only one lane is on, it stores the wide value.
  const bool may_narrow =
      stores && target_.vector_bytes == 64 && place.type->getScalarSizeInBits() < 64;
  if (!is_split && !may_narrow) return place.mask;
  llvm::Type* word = builder_.getInt64Ty();
  llvm::CallInst* bits = builder_.CreateCall(
      llvm::InlineAsm::get(llvm::FunctionType::get(word, {word}, false), "", "=r,0", false),
      {builder_.CreateZExt(MaskBits(builder_, place.mask), word)});
  bits->setDoesNotAccessMemory();
  return builder_.CreateBitCast(
      builder_.CreateTrunc(bits, builder_.getIntNTy(VectorLanes(place.type))),
      place.mask->getType());
}

// AVX has them for 32- and 64-bit elements, and AVX-512 for all.
bool LlvmMemory::HasMaskedInstruction(const Place& place) const {
  const int least_vector_bytes = place.type->getScalarSizeInBits() >= 32 ? 32 : 64;
  return place.offsets == nullptr && target_.vector_bytes >= least_vector_bytes;
}

// One scope for all that is only read. A scope for each buffer would be quadratic in their number.
Value* LlvmMemory::WithAliasScope(llvm::Instruction* access, const Buffer& buffer) const {
  const bool read_only = buffer.space == Space::kParameter && !buffer.written;
  access->setMetadata(read_only ? llvm::LLVMContext::MD_alias_scope : llvm::LLVMContext::MD_noalias,
                      read_only_);
  return access;
}

}  // namespace kiln
