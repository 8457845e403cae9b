// The inline C functions of an exported header, which take plain pointers and numbers.
#pragma once

#include <string>

#include "ir/lowered/host.h"

namespace kiln {

// What the wrappers call. Several headers may each hold it.
extern const char* const kTypedWrapperSupport;

// The definition of `name`, which packs its arguments and calls the KilnFunction `symbol`.
std::string TypedWrapper(const HostFunction& function, const std::string& name,
                         const std::string& symbol);

// The names of parameters are the user's, and must not end the comment.
std::string CommentInC(std::string text);

}  // namespace kiln
