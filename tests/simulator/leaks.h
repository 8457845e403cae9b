// For tests of what loses memory on purpose, under AddressSanitizer.
#pragma once

#if defined(__has_feature)
#if __has_feature(address_sanitizer)
#include <sanitizer/lsan_interface.h>
#define KILN_CHECKS_LEAKS
#endif
#endif

namespace kiln::simulator {

// What this thread allocates while one lives is not reported.
#ifdef KILN_CHECKS_LEAKS
using LeaksAllowed = __lsan::ScopedDisabler;
#else
struct [[maybe_unused]] LeaksAllowed {};
#endif

}  // namespace kiln::simulator
