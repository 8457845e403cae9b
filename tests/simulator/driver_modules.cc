// The driver's modules and launches.

#include <dlfcn.h>
#include <unistd.h>

#include <cstring>
#include <deque>
#include <filesystem>
#include <fstream>

#include "tests/simulator/binary.h"
#include "tests/simulator/driver.h"
#include "tests/simulator/grid.h"

namespace kiln::simulator {
namespace {

struct Module;

struct Function {
  Module* module;
  std::string name;
  const KilnSimulatedKernel* kernel;
  unsigned most_shared_bytes = 0;  // dynamic ones
};

// Kept after it is unloaded, so that a late launch is seen.
struct Module {
  Device* device;
  void* library;             // null once unloaded
  int64_t launched_in = -1;  // the device's count of synchronizations at the last launch
  std::map<std::string, Function> functions;
};

void* LoadLibrary(const char* bytes, size_t size) {
  // The loader takes a name that it has seen for the library that it has, so none is used twice.
  const std::filesystem::path file =
      std::filesystem::temp_directory_path() /
      ("kiln-simulator-" + std::to_string(getpid()) + "-" + std::to_string(GetDriver().calls));
  std::ofstream(file, std::ios::binary).write(bytes, static_cast<std::streamsize>(size));
  void* library = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
  std::filesystem::remove(file);
  return library;
}

// What is wrong with a launch, or null.
const char* BrokenLimit(const Function& function, const Device& device, unsigned blocks,
                        unsigned threads) {
  const KilnSimulatedKernel& kernel = *function.kernel;
  if (function.module->device != &device) return "the kernel is loaded on another device";
  if (blocks == 0 || blocks > INT32_MAX) return "the count of blocks is out of range";
  if (threads == 0 || threads > 1024) return "the count of threads is out of range";
  if (threads > kernel.max_threads) return "more threads than the kernel's launch bounds";
  if (device.is_amd() && uint64_t{blocks} * threads > UINT32_MAX) return "too many threads";
  if (kernel.cluster > Simulated("PROCESSORS", 132)) return "too few processors for the cluster";
  if (kernel.argument_count * 8 > 4096) return "too many arguments";
  if (kernel.cluster > (device.generation >= 90 && !device.is_amd() ? 8 : 1))
    return "the cluster is too large";
  if (blocks % kernel.cluster != 0) return "the blocks are not a whole number of clusters";
  return nullptr;
}

unsigned Product(KilnDim3 extents) { return extents.x * extents.y * extents.z; }

Result Run(const Function& function, KilnDim3 grid, KilnDim3 block, unsigned shared_bytes,
           std::vector<uint64_t> values, bool dependent) {
  Module& module = *function.module;
  if (module.library == nullptr) return Fail(kInvalidHandle, "the module was unloaded");
  module.launched_in = module.device->synchronizations;
  std::vector<void*> arguments;
  arguments.reserve(values.size());
  for (uint64_t& value : values) arguments.push_back(&value);
  const std::string error = RunGrid({.kernel = function.kernel,
                                     .arguments = arguments.data(),
                                     .blocks = Product(grid),
                                     .threads = Product(block),
                                     .lanes = static_cast<unsigned>(module.device->lanes),
                                     .device = module.device->id,
                                     .grid_extents = grid,
                                     .block_extents = block,
                                     .shared_bytes = shared_bytes,
                                     .dependent = dependent});
  return error.empty() ? kSuccess : Fail(kLaunchFailed, error);
}

// CUlaunchConfig
struct LaunchConfig {
  struct Attribute {
    int id;
    alignas(8) int value;
  };

  KilnDim3 grid;
  KilnDim3 block;
  unsigned shared_bytes;
  void* stream;
  const Attribute* attribute;
  unsigned attribute_count;
};

int Enqueue(const Function* function, KilnDim3 grid, KilnDim3 block, unsigned shared_bytes,
            void* stream, void** arguments, void** extra, bool dependent) {
  return EnterStream(stream, [&](Device& device, Graph* graph) {
    if (shared_bytes > function->most_shared_bytes || extra != nullptr) {
      return Fail(kInvalidValue,
                  "`extra`, and dynamic shared memory that was not asked for beforehand, are not "
                  "simulated");
    }
    const unsigned blocks = Product(grid);
    const unsigned threads = Product(block);
    if (function->module->library == nullptr)
      return Fail(kInvalidHandle, "the module was unloaded");
    if (const char* broken = BrokenLimit(*function, device, blocks, threads)) {
      return Fail(kInvalidValue, broken);
    }
    Record(GetDriver().launches, function->name + " " + std::to_string(blocks) + " " +
                                     std::to_string(threads) + " " + std::to_string(device.id) +
                                     " " + std::to_string(reinterpret_cast<uintptr_t>(stream)));
    std::vector<uint64_t> values(function->kernel->argument_count);
    for (size_t i = 0; i < values.size(); ++i) std::memcpy(&values[i], arguments[i], 8);
    if (graph == nullptr) return Run(*function, grid, block, shared_bytes, values, dependent);
    graph->work.emplace_back(
        [=] { return Run(*function, grid, block, shared_bytes, values, dependent); });
    return kSuccess;
  });
}

}  // namespace

extern "C" {

int cuModuleLoadData(Module** module, const char* image) {
  return EnterContext([&](Device& device) {
    if (const Result refused = RefuseInCapture(/*allowed_when_relaxed=*/true)) return refused;
    BinaryHeader header;
    std::memcpy(&header, image, sizeof(header));
    if (header.magic != BinaryHeader::kMagic) {
      return Fail(kInvalidImage, "the binary is not from the simulator's NVRTC");
    }
    if (header.release > DriverRelease()) return Fail(kInvalidImage, "the binary is too new");
    const bool earlier =
        header.generation / 10 == device.generation / 10 && header.generation < device.generation;
    if (header.generation != device.generation && (device.is_amd() || !earlier)) {
      return Fail(kNoBinaryForGpu, "the binary is for another architecture");
    }
    void* library = LoadLibrary(image + sizeof(header), header.library_bytes);
    if (library == nullptr) return Fail(kInvalidImage, dlerror());
    // They stay after unloading, so that a stale handle is an error and no crash.
    static auto* const modules = new std::deque<Module>;
    *module = &modules->emplace_back(Module{.device = &device, .library = library});
    ++GetDriver().live_modules;
    return kSuccess;
  });
}

int cuModuleUnload(Module* module) {
  return EnterContext([&](Device& device) {
    if (const Result refused = RefuseInCapture(/*allowed_when_relaxed=*/true)) return refused;
    if (module->library == nullptr || module->device != &device) {
      return Fail(kInvalidHandle, "not a module of the current device");
    }
    if (module->launched_in == device.synchronizations) {
      return Fail(kInvalidValue, "the module's kernels may still be running");
    }
    dlclose(module->library);
    module->library = nullptr;
    --GetDriver().live_modules;
    return kSuccess;
  });
}

int cuModuleGetFunction(Function** function, Module* module, const char* name) {
  return EnterContext([&](Device& /*device*/) {
    const auto* kernel = static_cast<const KilnSimulatedKernel*>(dlsym(module->library, name));
    if (kernel == nullptr) return Fail(kNotFound, "no such kernel");
    *function = &(module->functions[name] = {module, name, kernel});
    return kSuccess;
  });
}

int cuFuncSetAttribute(Function* function, int attribute, int value) {
  return EnterContext([&](Device& device) {
    constexpr int kMostDynamicSharedBytes = 8;
    // A binary for sm_80 must also fit the smaller chips that it runs on.
    const int most = (device.generation / 10 == 9 ? 227 : 99) << 10;
    if (attribute != kMostDynamicSharedBytes || value > most)
      return Fail(kInvalidValue, "the function cannot have this attribute");
    function->most_shared_bytes = value;
    return kSuccess;
  });
}

int cuLaunchKernel(const Function* function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                   unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                   void* stream, void** arguments, void** extra) {
  return Enqueue(function, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes,
                 stream, arguments, extra, /*dependent=*/false);
}

int cuLaunchKernelEx(const LaunchConfig* config, const Function* function, void** arguments,
                     void** extra) {
  constexpr int kProgrammaticSerialization = 6;
  const bool dependent = config->attribute_count == 1 &&
                         config->attribute->id == kProgrammaticSerialization &&
                         config->attribute->value == 1;
  if (!dependent) return Fail(kInvalidValue, "only a dependent launch is simulated");
  return Enqueue(function, config->grid, config->block, config->shared_bytes, config->stream,
                 arguments, extra, dependent);
}

}  // extern "C"

}  // namespace kiln::simulator
