// Program::ExportObject: one object file and its C header.
#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <string>

#include "absl/strings/ascii.h"
#include "backends/link/host_code.h"
#include "backends/link/typed_wrapper.h"
#include "backends/program_state.h"
#include "backends/support/compile_scope.h"
#include "backends/support/files.h"
#include "backends/support/symbols.h"
#include "backends/support/targets.h"
#include "ir/expr/status.h"
#include "ir/text/print.h"

namespace kiln {
namespace {

absl::StatusOr<std::string> ChoosePrefix(const std::filesystem::path& path,
                                         std::string_view given) {
  std::string prefix = IdentifierCharacters(given.empty() ? path.stem().native() : given);
  const bool starts_well = !prefix.empty() && !absl::ascii_isdigit(prefix.front());
  if (starts_well && (given.empty() || prefix == given)) return prefix;
  if (given.empty()) return "program_" + prefix;
  return ValueError("the prefix ", Quoted(given), " is not a C identifier");
}

// Whether the symbol would take the place of one that the runtime library defines or calls.
bool IsTaken(const std::string& symbol) {
  constexpr std::array kRuntimePrefixes = {"kiln_stub_", "kiln_gpu_",   "kiln_context_",
                                           "kiln_last_", "kiln_typed_", "_Z",
                                           "_Unwind_",   "__"};
  const auto starts = [&](const char* prefix) { return symbol.starts_with(prefix); };
  if (std::ranges::any_of(kRuntimePrefixes, starts)) return true;
  void* const c_library = dlopen("libc.so.6", RTLD_LAZY | RTLD_NOLOAD);
  if (c_library == nullptr) return false;
  const bool defined = dlsym(c_library, symbol.c_str()) != nullptr;
  dlclose(c_library);
  return defined;
}

absl::Status CheckName(const std::string& prefix, const std::string& name) {
  if (IdentifierCharacters(name) != name) {
    return ValueError("cannot export the function ", Quoted(name),
                      ": a name in C holds only ASCII letters, digits and underscores");
  }
  const std::string symbol = absl::StrCat(prefix, "_", name);
  if (!IsTaken(symbol)) return absl::OkStatus();
  return ValueError("cannot export the function ", Quoted(name), " as ", symbol,
                    ", a name that the C library or Kiln's runtime uses: choose another prefix");
}

std::string Comment(const std::string& text) { return CommentInC(text) + "\n"; }

std::string Declaration(const std::string& prefix, const std::string& name) {
  return absl::StrCat("KilnStatus ", prefix, "_", name, "(KilnContext* context,\n",
                      "    const KilnValue* arguments, int32_t argument_count,\n",
                      "    KilnValue* results, int32_t result_count);\n\n");
}

// They are how a header of any release is known for Kiln's, so they must not change.
constexpr const char* kHeaderStart =
    "/* Made by Kiln. Link its object file with libkiln_runtime.a. */\n#ifndef ";
constexpr const char* kHeaderEnd = "#ifdef __cplusplus\n}\n#endif\n\n#endif\n";

bool IsKilnHeader(std::string text) {
  std::erase(text, '\r');  // version control may have changed its line ends
  return text.starts_with(kHeaderStart) && text.ends_with(kHeaderEnd);
}

std::string HeaderText(const std::string& prefix, const Image& image, const LoweredProgram& lowered,
                       const Targets& targets) {
  const std::string guard = absl::StrCat("KILN_EXPORTED_", prefix, "_H_");
  std::string text = absl::StrCat(kHeaderStart, guard, "\n#define ", guard,
                                  "\n\n#include <kiln/abi.h>\n#include <string.h>\n\n"
                                  "#ifdef __cplusplus\nextern \"C\" {\n#endif\n\n");
  for (const Signature& function : image.functions) {
    const Target& target = targets.Of(function.device == DeviceKind::kCpu);
    absl::StrAppend(&text, Comment(absl::StrCat(ToString(function), ", for ", TargetName(target))),
                    Declaration(prefix, function.name));
  }
  for (const std::string& name : image.imports) {
    absl::StrAppend(&text, Comment("The object calls this function, which you must define."),
                    Declaration(prefix, name));
  }
  text += kTypedWrapperSupport;
  for (const LoweredProgram::Stub& stub : lowered.stubs()) {
    const std::string& name = stub.function.interface.name;
    std::string wrapper = name + "_typed";
    while (lowered.Find(wrapper) >= 0 || std::ranges::count(image.imports, wrapper) > 0) {
      wrapper += "_";
    }
    text += TypedWrapper(stub.function, absl::StrCat(prefix, "_", wrapper),
                         absl::StrCat(prefix, "_", name));
  }
  return text + kHeaderEnd;
}

}  // namespace

absl::Status Program::ExportObject(const std::string& path, std::string_view given_prefix) const {
  return InCompiler([&]() -> absl::Status {
    const std::string header_path = std::filesystem::path(path).replace_extension(".h");
    if (header_path == path) {
      return ValueError("cannot export to ", Quoted(path), ": that is the name of its header");
    }
    KILN_ASSIGN_OR_RETURN(const std::string prefix, ChoosePrefix(path, given_prefix));
    const Image& image = state_->image;
    for (const Signature& function : image.functions) {
      KILN_RETURN_IF_ERROR(CheckName(prefix, function.name));
    }
    for (const std::string& name : image.imports) KILN_RETURN_IF_ERROR(CheckName(prefix, name));

    const Targets& targets = state_->inputs.targets;
    KILN_ASSIGN_OR_RETURN(const LoweredProgram lowered, Replan(state_->inputs));
    KILN_ASSIGN_OR_RETURN(const DeviceCode device,
                          BuildDeviceCode(lowered, targets.main, image.device));
    HostUnit unit = WholeHostUnit(lowered);
    unit.exported = {.prefix = prefix, .device_binary = device.compiled.binary};
    KILN_ASSIGN_OR_RETURN(const std::string code,
                          CompileHostUnit(lowered, targets, unit, CodeForm::kObject));

    KILN_RETURN_IF_ERROR(CheckOwnFile(header_path, "give the object another name", IsKilnHeader));
    // Neither replaces an earlier file until both are written.
    PendingFile object;
    PendingFile header;
    KILN_RETURN_IF_ERROR(object.Write(path, code));
    KILN_RETURN_IF_ERROR(header.Write(header_path, HeaderText(prefix, image, lowered, targets)));
    KILN_RETURN_IF_ERROR(object.Commit());
    return header.Commit();
  });
}

}  // namespace kiln
