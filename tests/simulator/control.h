// What tests can ask of the simulator. tests/simulator/__init__.py has the same for Python.
#pragma once

#include <cstdint>

extern "C" {

// A line for each launch since the last call: "kernel blocks threads device stream". That of
// a graph is "graph nodes 0 0 stream".
const char* kiln_simulator_take_launches();

// A line for each cuStreamWaitEvent since the last call: "working-stream waiting-stream".
const char* kiln_simulator_take_waits();

int64_t kiln_simulator_compiles();
int64_t kiln_simulator_driver_calls();
int64_t kiln_simulator_live_allocations();
int64_t kiln_simulator_live_modules();
int64_t kiln_simulator_live_graphs();

// How often the host has waited for all of a device, and what its pool has taken from it.
int64_t kiln_simulator_device_waits(int64_t id);
int64_t kiln_simulator_pool_bytes(int64_t id);

// Makes the nth driver call from now fail, counting from 1. 0 takes that back.
void kiln_simulator_fail_driver_call(int64_t n);
void kiln_simulator_fail_next_compile();
// As another thread's wait for the device would.
void kiln_simulator_spoil_next_capture();

// A wait for the current device that takes this long. It fails if a capture begins meanwhile.
int kiln_simulator_synchronize_slowly(int64_t microseconds);

// Puts this text before every source from now on, to see that a test notices what it breaks.
void kiln_simulator_prepend_to_sources(const char* text);

// A line for each profiler range since the last call: its depth on its thread, and its name.
const char* kiln_simulator_take_ranges();

int64_t kiln_simulator_live_communicators();

// cuBLASLt's live handles, and how often it has been asked to choose a kernel.
int64_t kiln_simulator_product_handles();
int64_t kiln_simulator_product_plans();

}  // extern "C"
