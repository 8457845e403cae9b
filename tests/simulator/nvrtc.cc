// The entry points of NVRTC and hipRTC, on top of the compiler that built the simulator.

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "tests/simulator/binary.h"
#include "tests/simulator/control.h"

namespace {

namespace fs = std::filesystem;

enum Result : uint8_t { kSuccess = 0, kInvalidOption = 5, kCompilationError = 6 };

constexpr std::array kGenerations = {75, 80, 86, 89, 90, 100, 120};

constexpr std::array kAmdTriples = {"amdgcn-amd-amdhsa--gfx90a", "amdgcn-amd-amdhsa--gfx942",
                                    "amdgcn-amd-amdhsa--gfx1100", "amdgcn-amd-amdhsa--gfx1201"};

std::string& Prepended() {
  static auto* const text = new std::string;
  return *text;
}

std::atomic<int64_t> compiles = 0;
std::atomic<bool> fail_next_compile = false;

struct Program {
  std::string source;
  std::string binary;
  std::string log;
};

std::string ReadFile(const fs::path& path) {
  std::ostringstream content;
  content << std::ifstream(path, std::ios::binary).rdbuf();
  return content.str();
}

// Tests are short, so compiling fast matters more than running fast.
std::vector<std::string> CompileCommand(bool hip) {
  std::vector<std::string> command = {KILN_SIMULATOR_COMPILER};
  std::istringstream flags(
      "-std=c++20 -O0 -w -fPIC -shared -nostdlib -nostdinc -fno-exceptions -fno-rtti "
      "-fno-asynchronous-unwind-tables -ffp-contract=off -fno-strict-aliasing -fno-math-errno "
      "-fvisibility=hidden -DKILN_SIMULATOR " KILN_SIMULATOR_LINKER_FLAG);
  for (std::string flag; flags >> flag;) command.push_back(flag);
  if (hip) command.emplace_back("-D__HIP__");
  command.insert(command.end(), {"-include", KILN_SIMULATOR_HEADER});
  return command;
}

bool RunCommand(std::vector<std::string> command, const fs::path& log) {
  std::vector<char*> arguments;
  arguments.reserve(command.size() + 1);
  for (std::string& word : command) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  // The compiler must find its linker even when a test has emptied PATH.
  std::string path = "PATH=/usr/local/bin:/usr/bin:/bin";
  const std::array<char*, 2> environment = {path.data(), nullptr};

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log.c_str(), O_WRONLY | O_CREAT, 0600);
  pid_t child = 0;
  const int error =
      posix_spawn(&child, arguments[0], &actions, nullptr, arguments.data(), environment.data());
  posix_spawn_file_actions_destroy(&actions);
  int status = -1;
  while (error == 0 && waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  return status == 0;
}

// The shared library, or nothing and a log.
std::string BuildLibrary(const std::string& source, bool hip, std::string* log) {
  std::vector<std::string> command = CompileCommand(hip);
  std::string key = ReadFile(KILN_SIMULATOR_HEADER) + source;
  for (const std::string& word : command) key += word;
  const fs::path cache = KILN_SIMULATOR_CACHE;
  const fs::path entry =
      cache / (std::to_string(std::hash<std::string>()(key)) + "-" + std::to_string(key.size()));
  if (fs::exists(entry)) return ReadFile(entry);

  const fs::path work = cache / ("work-" + std::to_string(gettid()));
  fs::create_directories(work);
  std::ofstream(work / "kernels.cc") << source;
  command.insert(command.end(), {work / "kernels.cc", KILN_SIMULATOR_LIBRARY, "-o", work / "out"});
  if (RunCommand(command, work / "log")) fs::rename(work / "out", entry);
  *log = ReadFile(work / "log");
  fs::remove_all(work);
  return ReadFile(entry);
}

int SizeOf(const std::string& content, size_t* size) {
  *size = content.size() + 1;
  return kSuccess;
}

int Copy(const std::string& content, char* to) {
  std::memcpy(to, content.c_str(), content.size() + 1);
  return kSuccess;
}

}  // namespace

int64_t kiln_simulator_compiles() { return compiles; }
void kiln_simulator_fail_next_compile() { fail_next_compile = true; }
void kiln_simulator_prepend_to_sources(const char* text) { Prepended() = text; }

extern "C" {

const char* nvrtcGetErrorString(int result) {
  return result == kInvalidOption ? "NVRTC_ERROR_INVALID_OPTION" : "NVRTC_ERROR_COMPILATION";
}

int nvrtcVersion(int* major, int* minor) {
  *major = kiln::simulator::CudaRelease();
  *minor = 0;
  return kSuccess;
}

int nvrtcGetNumSupportedArchs(int* count) {
  *count = kGenerations.size();
  return kSuccess;
}

int nvrtcGetSupportedArchs(int* generations) {
  std::ranges::copy(kGenerations, generations);
  return kSuccess;
}

int nvrtcCreateProgram(void** program, const char* source, const char* /*name*/,
                       int /*header_count*/, const char** /*headers*/, const char** /*names*/) {
  *program = new Program{.source = source};
  return kSuccess;
}

int nvrtcDestroyProgram(void** program) {
  delete static_cast<Program*>(*program);
  *program = nullptr;
  return kSuccess;
}

int nvrtcCompileProgram(void* handle, int option_count, const char* const* options) {
  Program& program = *static_cast<Program*>(handle);
  ++compiles;
  kiln::simulator::BinaryHeader header;
  bool contracts = true;
  bool hip = false;
  constexpr std::string_view kAmdArchitecture = "--offload-arch=gfx";
  constexpr std::string_view kArchitecture = "--gpu-architecture=sm_";
  for (int i = 0; i < option_count; ++i) {
    const std::string option = options[i];
    if (option.starts_with(kArchitecture)) {
      header.generation = std::stoi(option.substr(kArchitecture.size()));
    }
    if (option.starts_with(kAmdArchitecture)) {
      header.generation = std::stoi(option.substr(kAmdArchitecture.size()), nullptr, 16);
      hip = true;
    }
    if (option == (hip ? "-ffp-contract=off" : "--fmad=false")) contracts = false;
  }
  if (header.generation == 0 || contracts) {
    program.log = "the simulator needs an architecture, and contraction turned off";
    return kInvalidOption;
  }
  if (fail_next_compile.exchange(false)) {
    program.log = "kernels.cu(1): error: injected failure";
    return kCompilationError;
  }
  const std::string library = BuildLibrary(Prepended() + program.source, hip, &program.log);
  if (library.empty()) return kCompilationError;
  header.library_bytes = library.size();
  program.binary = std::string(reinterpret_cast<const char*>(&header), sizeof(header)) + library;
  return kSuccess;
}

int nvrtcGetCUBINSize(void* p, size_t* size) {
  return SizeOf(static_cast<Program*>(p)->binary, size);
}
int nvrtcGetCUBIN(void* p, char* to) { return Copy(static_cast<Program*>(p)->binary, to); }
int nvrtcGetPTXSize(void* p, size_t* size) {
  return SizeOf(static_cast<Program*>(p)->source, size);
}
int nvrtcGetPTX(void* p, char* to) { return Copy(static_cast<Program*>(p)->source, to); }
int nvrtcGetProgramLogSize(void* p, size_t* size) {
  return SizeOf(static_cast<Program*>(p)->log, size);
}
int nvrtcGetProgramLog(void* p, char* to) { return Copy(static_cast<Program*>(p)->log, to); }

[[gnu::alias("nvrtcGetErrorString")]] const char* hiprtcGetErrorString(int);
[[gnu::alias("nvrtcCreateProgram")]] decltype(nvrtcCreateProgram) hiprtcCreateProgram;
[[gnu::alias("nvrtcDestroyProgram")]] decltype(nvrtcDestroyProgram) hiprtcDestroyProgram;
[[gnu::alias("nvrtcCompileProgram")]] decltype(nvrtcCompileProgram) hiprtcCompileProgram;
[[gnu::alias("nvrtcGetCUBINSize")]] decltype(nvrtcGetCUBINSize) hiprtcGetCodeSize;
[[gnu::alias("nvrtcGetCUBIN")]] decltype(nvrtcGetCUBIN) hiprtcGetCode;
[[gnu::alias("nvrtcGetProgramLogSize")]] decltype(nvrtcGetProgramLogSize) hiprtcGetProgramLogSize;
[[gnu::alias("nvrtcGetProgramLog")]] decltype(nvrtcGetProgramLog) hiprtcGetProgramLog;

int amd_comgr_get_isa_count(size_t* count) {
  *count = kAmdTriples.size();
  return kSuccess;
}

int amd_comgr_get_isa_name(size_t index, const char** name) {
  *name = kAmdTriples.at(index);
  return kSuccess;
}

}  // extern "C"
