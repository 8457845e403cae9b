"""The simulator replaces HIP's prelude, so its accesses and conversions run here, on the CPU."""

import ctypes

import ml_dtypes
import numpy as np

from tests.python.support.programs import link, llvm_tool, run, scaling

# Declarations are enough for the functions that nothing calls.
BUILT_INS = """
#define __device__
#define __builtin_amdgcn_fence(order, scope)
unsigned __builtin_amdgcn_workitem_id_x(), __builtin_amdgcn_workgroup_id_x();
void __syncthreads(), __threadfence_system(), __builtin_amdgcn_wave_barrier();
#define __HIP_MEMORY_SCOPE_AGENT 4
void __builtin_amdgcn_s_sleep(int);
int __shfl_xor(int, int);
unsigned long long __ballot(int), __lane_id();
float __builtin_amdgcn_exp2f(float), __builtin_amdgcn_rcpf(float), rsqrtf(float);
"""
USES = """
extern "C" void convert(const float* x, u32* halves, u32* brains, float* back, float* ends, int n) {
  for (int i = 0; i < n; i += 2) {
    halves[i / 2] = kiln_pack_f16(x[i], x[i + 1]);
    brains[i / 2] = kiln_pack_bf16(x[i], x[i + 1]);
    back[i] = kiln_f16_low(halves[i / 2]);
    back[i + 1] = kiln_f16_high(halves[i / 2]);
    ends[i] = kiln_min(x[i], x[i + 1]);
    ends[i + 1] = kiln_max(x[i], x[i + 1]);
  }
}
extern "C" void widen(const u32* words, u32* halves, int n) {
  for (int i = 0; i < n; ++i) halves[i] = kiln_widen_e4m3(words[i / 2], i % 2);
}
extern "C" void copy(const char* from, char* to, bool load, bool store) {
  const kiln_b128 a = kiln_fetch16(from, load);
  const kiln_b64 b = kiln_load8(from + 16, load);
  kiln_store16(to, store, a.x, a.y, a.z, a.w);
  kiln_store8(to + 16, store, b.x, b.y);
  kiln_store4(to + 24, store, kiln_load4(from + 24, load));
  kiln_store2(to + 28, store, kiln_load2(from + 28, load));
  kiln_store1(to + 30, store, kiln_load1(from + 30, load));
}
"""


def addresses(*arrays):
    return [ctypes.c_void_p(array.ctypes.data) for array in arrays]


def test_accesses_and_conversions(simulator, tmp_path):
    link("hip", scaling(2)).dump(tmp_path)
    prelude = (tmp_path / "device.hip").read_text().partition("\nKILN_KERNEL(")[0]
    source, library = tmp_path / "prelude.cc", tmp_path / "prelude.so"
    source.write_text(BUILT_INS + prelude + USES)
    run(llvm_tool("clang++"), "-O1", "-shared", "-fPIC", source, "-o", library)
    functions = ctypes.CDLL(str(library))

    # Every exponent, with low bits on and beside the ties of both 16-bit types.
    high = np.random.default_rng(0).permutation(1 << 16).astype(np.uint32) << 16
    low = np.uint32([0, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001])
    x = (low[:, None] | high).ravel().view(np.float32)
    halves, brains = np.empty(x.size, np.float16), np.empty(x.size, ml_dtypes.bfloat16)
    back, ends = np.empty_like(x), np.empty_like(x)
    functions.convert(*addresses(x, halves, brains, back, ends), x.size)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(halves, x.astype(np.float16))
        np.testing.assert_array_equal(brains.astype("f4"), x.astype(brains.dtype).astype("f4"))
        np.testing.assert_array_equal(back, halves.astype(np.float32))
        np.testing.assert_array_equal(ends[::2], np.minimum(x[::2], x[1::2]))
        np.testing.assert_array_equal(ends[1::2], np.maximum(x[::2], x[1::2]))

    codes, widened = np.arange(256, dtype=np.uint8), np.empty(256, np.float16)
    functions.widen(*addresses(codes, widened), 128)
    np.testing.assert_array_equal(widened, codes.view(ml_dtypes.float8_e4m3fn).astype(np.float16))

    given = np.arange(200, 232, dtype=np.uint8)
    for load, store, expected in [(1, 1, given[:31]), (0, 1, [0] * 31), (1, 0, [7] * 31)]:
        result = np.full(32, 7, np.uint8)
        functions.copy(*addresses(given, result), load, store)
        assert result.tolist() == [*expected, 7]
