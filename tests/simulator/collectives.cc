// A double of NCCL and RCCL whose ranks are threads, each with its own device. A collective returns
// when all ranks have called it. It combines only float32 and int32.

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstring>
#include <functional>
#include <map>
#include <utility>
#include <vector>

#include "tests/simulator/binary.h"
#include "tests/simulator/control.h"
#include "tests/simulator/device_memory.h"
#include "tests/simulator/driver.h"

namespace kiln::simulator {
namespace {

enum NcclResult : uint8_t { kDone = 0, kInvalidArgument = 4, kRemoteError = 6, kInProgress = 7 };
enum NcclType : uint8_t { kUInt8 = 1, kInt32 = 2, kFloat32 = 7 };
enum NcclOp : uint8_t { kSum, kProd, kMax, kMin, kAverage };

using Bytes = std::vector<char>;

struct UniqueId {
  int64_t number;
  char rest[120];
};

struct Clique {
  std::mutex mutex;
  std::condition_variable changed;
  std::map<int, Bytes> arriving;
  std::map<int, Bytes> complete;
  int64_t round = 0;
};

struct Communicator {
  std::shared_ptr<Clique> clique;
  int rank;
  int size;
  int device;
  // Of a non-blocking one: how often it must be asked until its last call is done.
  mutable int polls = 0;
};

std::atomic<int64_t> ids = 0;
std::atomic<int64_t> live_communicators = 0;

// What every rank gave, or nothing if one of them never came.
std::map<int, Bytes> Exchange(const Communicator& self, Bytes given) {
  Clique& clique = *self.clique;
  std::unique_lock lock(clique.mutex);
  const int64_t round = clique.round;
  clique.arriving[self.rank] = std::move(given);
  if (std::ssize(clique.arriving) == self.size) {
    clique.complete = std::exchange(clique.arriving, {});
    ++clique.round;
    clique.changed.notify_all();
  }
  const auto finished = [&] { return clique.round != round; };
  if (!clique.changed.wait_for(lock, std::chrono::minutes(1), finished)) return {};
  return clique.complete;
}

template <typename T>
Bytes Combine(const std::map<int, Bytes>& parts, int op) {
  Bytes result = parts.at(0);
  for (size_t at = 0; at < result.size(); at += sizeof(T)) {
    T total = {};
    for (const auto& [rank, part] : parts) {
      T x;
      std::memcpy(&x, &part[at], sizeof(T));
      const std::array<T, 5> next = {total + x, total * x, std::max(total, x), std::min(total, x),
                                     total + x};
      total = rank == 0 ? x : next.at(op);
    }
    if (op == kAverage) total /= static_cast<T>(parts.size());
    std::memcpy(&result[at], &total, sizeof(T));
  }
  return result;
}

char* OnHost(const Communicator& self, const void* address, size_t bytes) {
  const std::scoped_lock lock(GetDriver().mutex);
  return Translate(self.device, address, bytes);
}

// It shows among the launches, with its stream.
int Collect(const char* name, const Communicator& self, void* stream, const void* from,
            size_t bytes, void* to, const std::function<Bytes(const std::map<int, Bytes>&)>& make) {
  if (self.polls > 0) return kInvalidArgument;
  {
    const std::scoped_lock lock(GetDriver().mutex);
    Record(GetDriver().launches, std::string(name) + " 0 0 " + std::to_string(self.device) + " " +
                                     std::to_string(reinterpret_cast<uintptr_t>(stream)));
  }
  const char* source = OnHost(self, from, bytes);
  if (source == nullptr) return kInvalidArgument;
  const std::map<int, Bytes> parts = Exchange(self, {source, source + bytes});
  if (parts.empty()) return kRemoteError;
  const Bytes result = make(parts);
  char* target = OnHost(self, to, result.size());
  if (target == nullptr) return kInvalidArgument;
  std::ranges::copy(result, target);
  self.polls = Simulated("NCCL_POLLS", 0);
  return self.polls > 0 ? kInProgress : kDone;
}

Bytes Reduce(const std::map<int, Bytes>& parts, int type, int op) {
  return type == kInt32 ? Combine<int32_t>(parts, op) : Combine<float>(parts, op);
}

}  // namespace

extern "C" {

int64_t kiln_simulator_live_communicators() { return live_communicators; }

const char* ncclGetErrorString(int result) {
  return result == kRemoteError ? "a rank never came" : "invalid argument";
}

int ncclGetUniqueId(UniqueId* id) {
  *id = {.number = ++ids};
  return kDone;
}

int ncclCommInitRank(Communicator** made, int size, UniqueId id, int rank) {
  if (id.number < 1 || id.number > ids) return kInvalidArgument;
  static auto* const cliques = new std::map<int64_t, std::shared_ptr<Clique>>;
  Communicator self = {.rank = rank, .size = size};
  self.device =
      CurrentDevice() != nullptr ? CurrentDevice()->id : kFirstAmdDevice + CurrentHipDevice();
  {
    const std::scoped_lock lock(GetDriver().mutex);
    self.clique = cliques->try_emplace(id.number, std::make_shared<Clique>()).first->second;
  }
  if (Exchange(self, {}).empty()) return kRemoteError;
  *made = new Communicator(self);
  ++live_communicators;
  return kDone;
}

int ncclCommDestroy(Communicator* self) {
  delete self;
  --live_communicators;
  return kDone;
}

int ncclCommGetAsyncError(const Communicator* self, int* state) {
  self->polls = std::max(self->polls - 1, 0);
  *state = self->polls > 0 ? kInProgress : kDone;
  return kDone;
}

int ncclCommCount(const Communicator* self, int* size) {
  *size = self->size;
  return kDone;
}

int ncclCommUserRank(const Communicator* self, int* rank) {
  *rank = self->rank;
  return kDone;
}

int ncclCommCuDevice(const Communicator* self, int* device) {
  *device = self->device % kFirstAmdDevice;
  return kDone;
}

int ncclAllReduce(const void* from, void* to, size_t count, int type, int op,
                  const Communicator* self, void* stream) {
  if (type != kInt32 && type != kFloat32) return kInvalidArgument;
  return Collect("all_reduce", *self, stream, from, count * 4, to,
                 [&](const auto& parts) { return Reduce(parts, type, op); });
}

int ncclReduceScatter(const void* from, void* to, size_t count, int type, int op,
                      const Communicator* self, void* stream) {
  if (type != kInt32 && type != kFloat32) return kInvalidArgument;
  const size_t bytes = count * 4;
  return Collect("reduce_scatter", *self, stream, from, bytes * self->size, to,
                 [&](const auto& parts) {
                   const Bytes all = Reduce(parts, type, op);
                   const char* share = &all[bytes * self->rank];
                   return Bytes(share, share + bytes);
                 });
}

int ncclAllGather(const void* from, void* to, size_t count, int type, const Communicator* self,
                  void* stream) {
  if (type != kUInt8) return kInvalidArgument;
  return Collect("all_gather", *self, stream, from, count, to, [](const auto& parts) {
    Bytes all;
    for (const auto& [rank, part] : parts) all.insert(all.end(), part.begin(), part.end());
    return all;
  });
}

int ncclBroadcast(const void* from, void* to, size_t count, int type, int root,
                  const Communicator* self, void* stream) {
  if (type != kUInt8) return kInvalidArgument;
  return Collect("broadcast", *self, stream, from, count, to,
                 [&](const auto& parts) { return parts.at(root); });
}

}  // extern "C"

}  // namespace kiln::simulator
