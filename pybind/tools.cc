// What the `kiln` command and the cache of traced graphs need beyond the public classes.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <string>

#include "backends/doctor.h"
#include "backends/store/cache.h"
#include "backends/support/build_info.h"
#include "ir/text/parse.h"
#include "ir/verify/read.h"
#include "pybind/support/bindings.h"
#include "pybind/support/errors.h"

namespace kiln::python {
namespace {

// Paths need not be UTF-8.
nb::bytes BytesOf(const std::string& text) { return nb::bytes(text.data(), text.size()); }

}  // namespace

void BindTools(nb::module_& module) {
  module.attr("RELEASE") = kRelease;
  module.attr("MAX_TEXT_BYTES") = kMaxTextBytes;
  module.def("cache_info", [] {
    const DiskCache cache = DiskCache::FromSettings();
    const CacheUsage usage = cache.Usage();
    return nb::make_tuple(cache.enabled, BytesOf(cache.directory), usage.entries, usage.bytes,
                          cache.max_bytes);
  });
  module.def("is_cache_on", [] { return DiskCache::FromSettings().enabled; });
  module.def("cache_key", [](const nb::bytes& description) {
    return CacheKeyOf(std::string(description.c_str(), description.size()));
  });
  module.def("find_in_cache", [](const std::string& key) -> nb::object {
    const DiskCache cache = DiskCache::FromSettings();
    const std::optional<std::string> found = cache.enabled ? cache.FindBytes(key) : std::nullopt;
    return found ? nb::object(BytesOf(*found)) : nb::none();
  });
  module.def("store_in_cache", [](const std::string& key, const nb::bytes& contents) {
    const DiskCache cache = DiskCache::FromSettings();
    if (cache.enabled) cache.StoreBytes(key, std::string(contents.c_str(), contents.size()));
  });
  module.def("clear_cache", [] { RaiseIfError(DiskCache::FromSettings().Clear()); });
  module.def("examine_machine", [] {
    const MachineReport report = ExamineMachine();
    return nb::make_tuple(BytesOf(report.text), report.devices);
  });
}

}  // namespace kiln::python
