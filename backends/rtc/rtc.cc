#include "backends/rtc/rtc.h"

#include <algorithm>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_join.h"
#include "backends/rtc/library.h"
#include "backends/rtc/signal_handlers.h"
#include "backends/rtc/signal_watch.h"
#include "backends/support/compile_scope.h"
#include "backends/support/interruptible_step.h"
#include "backends/support/jobs.h"
#include "backends/support/targets.h"
#include "ir/expr/status.h"
#include "runtime/cpu/threads.h"
#include "runtime/gpu/driver.h"
#include "runtime/support/bundle.h"

namespace kiln {
namespace {

// Enough to find the fault; a broken source of thousands of lines has a log to match.
constexpr size_t kLongestLog = 8000;

// Empty on failure.
std::string Read(const RtcOutput& output, void* program) {
  size_t bytes = 0;
  if (output.size.function == nullptr || output.size(program, &bytes) != 0) return "";
  std::string content(bytes, '\0');
  return output.fill(program, content.data()) == 0 ? content : "";
}

std::string ReadText(const RtcOutput& output, void* program) {
  std::string text = Read(output, program);
  text.resize(std::min(text.find('\0'), text.size()));
  return text;
}

absl::StatusOr<DeviceBinary> CompileFor(const RtcLibrary& library, const std::string& source,
                                        const std::string& arch, size_t kernels) {
  // Hopper's own instructions need a target of their own, whose binary runs on the same GPUs.
  const bool is_specific = arch == "sm_90" && source.find("wgmma.") != std::string::npos;
  const std::string arch_option = library.arch_option + arch + (is_specific ? "a" : "");
  std::vector<const char*> arguments = {arch_option.c_str()};
  for (const std::string& option : library.options) arguments.push_back(option.c_str());
  // NVRTC divides a compile by kernels, and loses some memory whenever it starts threads.
  const size_t threads = std::min<size_t>(kernels, runtime::ThreadCount());
  const std::string threads_option = absl::StrCat(library.threads_option, threads);
  if (threads > 1 && !library.threads_option.empty()) arguments.push_back(threads_option.c_str());

  const auto failure = [&](const std::string& cause) {
    return absl::UnavailableError(
        absl::StrCat(library.title, " failed to compile the kernels for ", arch, ": ", cause));
  };
  const SignalHandlersKept handlers;
  const SignalWatch watch(reinterpret_cast<const void*>(library.compile.function));
  void* program = nullptr;
  if (const int code =
          library.create(&program, source.c_str(), library.source_name, 0, nullptr, nullptr)) {
    return failure(library.error_string(code));
  }
  const absl::Cleanup destroy = [&] { library.destroy(&program); };
  const int code = library.compile(program, static_cast<int>(arguments.size()), arguments.data());
  DeviceBinary result = {.log = ReadText(library.log, program)};
  if (code != 0) {
    return failure(absl::StrCat(library.error_string(code), "\n", result.log.substr(0, kLongestLog),
                                result.log.size() > kLongestLog ? "\n..." : "",
                                result.log.empty() ? library.silent_failure : ""));
  }
  result.binary = Read(library.binary, program);
  result.assembly = ReadText(library.assembly, program);
  if (result.binary.empty()) return failure("it gave no binary");
  return result;
}

// What to compile for. An NVIDIA GPU that is newer than the library runs the binaries for the first
// of its family: sm_103 those for sm_100.
absl::StatusOr<std::string> KnownArchitecture(const RtcLibrary& library, const std::string& arch) {
  const std::string first = arch.starts_with("sm_") ? arch.substr(0, arch.size() - 1) + "0" : arch;
  for (const std::string& name : {arch, first}) {
    if (std::ranges::count(library.architectures, name) > 0) return name;
  }
  return ValueError(library.title, " does not know ", arch, "; it compiles for ",
                    absl::StrJoin(library.architectures, ", "));
}

// A library that is too new for this machine's GPUs can still compile for another's.
absl::Status OpenFile(DeviceKind kind, std::optional<int> newest_cuda, runtime::Library* file) {
  if (newest_cuda && !runtime::OpenLibrary(RtcSpec(kind, newest_cuda), file)) {
    return absl::OkStatus();
  }
  return ToStatus(runtime::OpenLibrary(RtcSpec(kind, std::nullopt), file));
}

}  // namespace

absl::StatusOr<Rtc> Rtc::Open(DeviceKind kind, std::optional<int> generation) {
  const CompileScope scope;
  std::optional<int> newest_cuda;
  if (kind == DeviceKind::kCuda) {
    newest_cuda = runtime::NewestUsableCuda();
    if (generation) {
      const int for_target = runtime::NewestCudaFor(*generation);
      newest_cuda = std::min(newest_cuda.value_or(for_target), for_target);
    }
  }
  using Choice = std::tuple<DeviceKind, std::string, std::vector<std::string>>;
  static std::mutex mutex;
  static auto* const chosen = new std::map<Choice, std::unique_ptr<RtcLibrary>>;
  const runtime::LibrarySpec spec = RtcSpec(kind, newest_cuda);
  const std::scoped_lock lock(mutex);
  std::unique_ptr<RtcLibrary>& known =
      (*chosen)[{kind, runtime::ReadSetting(spec.setting), spec.names}];
  if (known == nullptr) {
    auto library = std::make_unique<RtcLibrary>();
    KILN_RETURN_IF_ERROR(OpenFile(kind, newest_cuda, &library->file));
    KILN_RETURN_IF_ERROR(StartRtc(kind, *library));
    known = std::move(library);
  }
  return Rtc(known.get());
}

absl::StatusOr<DeviceBinary> Rtc::Compile(const std::string& source, const Target& target,
                                          size_t kernels) const {
  const CompileScope scope;
  const std::vector<std::string> architectures = runtime::SplitArchitectures(target.arch);
  std::vector<DeviceBinary> results(architectures.size());
  std::vector<Job> jobs;
  for (size_t i = 0; i < architectures.size(); ++i) {
    KILN_ASSIGN_OR_RETURN(const std::string arch, KnownArchitecture(*library_, architectures[i]));
    jobs.emplace_back([&, i, arch]() -> absl::Status {
      const auto compile = [library = library_, source, arch, kernels](const Abandoned&) {
        return CompileFor(*library, source, arch, kernels);
      };
      KILN_ASSIGN_OR_RETURN(results[i], RunInterruptibly(StepThread::kKept, compile));
      return absl::OkStatus();
    });
  }
  KILN_RETURN_IF_ERROR(RunJobs(jobs));
  DeviceBinary all = {.least_driver = library_->least_driver};
  std::vector<std::string> binaries;
  for (DeviceBinary& result : results) {
    binaries.push_back(std::move(result.binary));
    all.assembly += result.assembly;
    all.log += result.log;
  }
  all.binary = runtime::MakeBundle(binaries);
  return all;
}

const std::string& Rtc::library_path() const { return library_->file.path; }

}  // namespace kiln
