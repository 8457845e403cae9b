# The libkiln_runtime.a that ships: one object with what it uses of the C++ library inside, and only
# its C functions global. So a C program links it with `cc`, and a C++ one sees no duplicates.

set(folder ${PROJECT_BINARY_DIR}/standalone)
set(KILN_STANDALONE_RUNTIME ${folder}/libkiln_runtime.a)

file(STRINGS runtime/stub.h roots REGEX "^  X\\(kiln_")
string(REGEX MATCHALL "kiln_[a-z_]+" roots "${roots}")
list(APPEND roots kiln_context_init kiln_last_error kiln_gpu_launch_values kiln_gpu_collective
  kiln_stub_product kiln_gpu_attach_group kiln_gpu_detach_group kiln_gpu_copy_to_device
  kiln_gpu_copy_to_host)
list(TRANSFORM roots PREPEND -Wl,--undefined= OUTPUT_VARIABLE keep)
list(TRANSFORM roots PREPEND --keep-global-symbol= OUTPUT_VARIABLE globals)

add_custom_command(OUTPUT ${KILN_STANDALONE_RUNTIME}
  COMMAND ${CMAKE_COMMAND} -E rm -rf ${folder}
  COMMAND ${CMAKE_COMMAND} -E make_directory ${folder}
  # Without their groups, the final link cannot drop these sections for the program's own copies.
  COMMAND ${CMAKE_CXX_COMPILER} -r -nostdlib -fuse-ld=bfd -Wl,--force-group-allocation
    -Wl,--gc-sections ${keep} $<TARGET_FILE:kiln_runtime> -l:libstdc++.a -o ${folder}/whole.o
  # GCC's "unique" symbols can be made local only by way of weak ones.
  COMMAND ${CMAKE_OBJCOPY} --wildcard --weaken-symbol=_Z* ${folder}/whole.o
  COMMAND ${CMAKE_OBJCOPY} ${globals} --strip-unneeded ${folder}/whole.o ${folder}/kiln_runtime.o
  COMMAND ${CMAKE_AR} rcs ${KILN_STANDALONE_RUNTIME} ${folder}/kiln_runtime.o
  DEPENDS kiln_runtime ${CMAKE_CURRENT_LIST_FILE}
  COMMENT "Making the runtime library stand alone"
  VERBATIM)
add_custom_target(kiln_standalone_runtime ALL DEPENDS ${KILN_STANDALONE_RUNTIME})
