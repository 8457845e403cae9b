// The names of symbols. A number keeps each unique; the rest is only for people who read profiles.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace kiln {

// "kiln_f0_norm", "kiln_c0_matmul" (a function of the host's), "kiln_k0_softmax"
std::string FunctionSymbol(size_t number, std::string_view name);
std::string ImportSymbol(size_t number, std::string_view name);
std::string KernelSymbol(size_t number, std::string_view name);
std::string HandwrittenSymbol(size_t number, std::string_view name);  // "kiln_h0_scan"

// The symbol whose address is that of a GPU kernel's slot.
inline std::string SlotSymbol(const std::string& kernel) { return kernel + "_ptr"; }

// Its address is that of a GPU program's KilnDeviceModule.
inline constexpr const char* kDeviceModuleSymbol = "kiln_device_module";

// `text` with an underscore for each byte that a C identifier cannot hold.
std::string IdentifierCharacters(std::string_view text);

}  // namespace kiln
