#include "codegen/handwritten/handwritten.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "absl/strings/str_join.h"
#include "ir/expr/status.h"
#include "kiln/abi.h"

namespace kiln {
namespace {

using absl::StrCat;

// As kiln_element in the prelude. A float8 arrives as its bits.
std::string ElementType(DType type) {
  if (type == DType::kBool) return "bool";
  if (IsHalf(type)) return type == DType::kFloat16 ? "::__half" : "::__nv_bfloat16";
  if (IsFloat(type) && !IsFloat8(type)) return type == DType::kFloat32 ? "float" : "double";
  return StrCat(IsSigned(type) ? "::i" : "::u", 8 * ByteSize(type));
}

std::string TypeOf(const HandwrittenKernel::Argument& argument) {
  if (!argument.is_tensor) return IsFloat(argument.dtype) ? "double" : "long long";
  return StrCat("kiln_tensor<", ElementType(argument.dtype), ", ",
                argument.written ? "true" : "false", ">");
}

// The alias template that the prelude's kiln_parameter takes, for the scalar at `place`.
std::string Probe(const HandwrittenKernel& kernel, size_t place, const std::string& alias) {
  std::vector<std::string> arguments;
  for (const HandwrittenKernel::Argument& argument : kernel.arguments) {
    arguments.push_back(argument.is_tensor ? TypeOf(argument) + "{}"
                                           : "(" + TypeOf(argument) + ")1");
  }
  arguments[place] = "kiln_scalar{}";
  return StrCat("template <class kiln_scalar> using ", alias, " = decltype(", kernel.name, "(",
                absl::StrJoin(arguments, ", "), ")); ");
}

// Refuses a scalar that C++ would change in silence on its way to the parameter.
std::string ScalarCheck(const HandwrittenKernel& kernel, size_t place, const std::string& alias,
                        const std::string& value) {
  const std::string parameter = StrCat("kiln_parameter<", alias, ">::");
  const std::string title = StrCat("\"argument ", place + 1, " of kernel ", kernel.name);
  if (IsFloat(kernel.arguments[place].dtype)) {
    return StrCat("  static_assert(", parameter, "holds_floats, ", title,
                  " is a float, but its parameter is an integer\");\n");
  }
  return StrCat("  if (!", parameter, "holds(", value, ")) return kiln_fault(kiln_record, 0, 0, ",
                static_cast<int>(KILN_VALUE_ERROR), ", ", title,
                " does not fit the type of its parameter\");\n");
}

std::string Entry(const HandwrittenKernel& kernel, const TranslatedSource& source) {
  std::vector<std::string> parameters;
  std::vector<std::string> arguments;
  std::string probes;
  std::string checks;
  for (const HandwrittenKernel::Argument& argument : kernel.arguments) {
    const size_t place = parameters.size();
    const std::string name = StrCat("kiln_argument_", place + 1);
    parameters.push_back(StrCat(argument.is_tensor ? "void*" : TypeOf(argument), " ", name));
    arguments.push_back(argument.is_tensor ? StrCat(TypeOf(argument), "{", name, "}") : name);
    if (argument.is_tensor) continue;
    const std::string alias = StrCat(kernel.symbol, "_with_", place + 1);
    probes += Probe(kernel, place, alias);
    checks += ScalarCheck(kernel, place, alias, name);
  }
  if (kernel.MayFault()) parameters.emplace_back("long long* kiln_record");
  const std::string plain = kernel.name.substr(0, kernel.name.find('<'));
  const auto attributes = source.attributes.find(plain.substr(plain.rfind(':') + 1));
  return StrCat("#line 1 \"the launch of ", kernel.name, "\"\n", probes, "KILN_ENTRY(",
                kernel.symbol, ", ",
                attributes == source.attributes.end() ? "" : attributes->second, ", ",
                absl::StrJoin(parameters, ", "), ") {\n", checks, "  ", kernel.name, "(",
                absl::StrJoin(arguments, ", "), ");\n}\n");
}

}  // namespace

bool HandwrittenKernel::MayFault() const {
  return std::ranges::any_of(arguments, [](const Argument& argument) {
    return !argument.is_tensor && !IsFloat(argument.dtype);
  });
}

absl::StatusOr<std::string> EmitHandwritten(std::span<const HandwrittenKernel> kernels,
                                            DeviceKind platform) {
  if (kernels.empty()) return "";
  // The kernels of one source share its device functions and variables.
  std::map<std::tuple<const std::string&, const std::vector<std::string>&>, size_t> places;
  std::vector<TranslatedSource> sources;
  for (const HandwrittenKernel& kernel : kernels) {
    const auto [place, fresh] =
        places.try_emplace({kernel.source.text, kernel.source.options}, sources.size());
    if (fresh) {
      const std::string space = StrCat("kiln_source_", sources.size());
      KILN_ASSIGN_OR_RETURN(sources.emplace_back(), TranslateCuda(kernel.source, space, platform));
    }
    TranslatedSource& source = sources[place->second];
    source.text += Entry(kernel, source);
  }
  std::string text = HandwrittenPrelude(platform);
  for (const TranslatedSource& source : sources) absl::StrAppend(&text, source.text, source.ending);
  return text;
}

}  // namespace kiln
