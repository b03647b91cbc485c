"""Compiles for GPUs that are not here. Each script is a process of its own, as the backends patch their compilers."""

import os
import shutil
import subprocess
import textwrap

import pytest
import warm_start
from conftest import ROOT

from tunefleet.backends.registry import BACKENDS

pytestmark = pytest.mark.backend

PRELUDE = f"""
import os, pickle, sys
sys.path.insert(0, {str(ROOT / "benchmarks")!r})
from tunefleet.backends import cache_files, interception
from tunefleet.backends.registry import BACKENDS

class CacheMiss(BaseException):
    pass

class Collector:
    max_shared_bytes = 232448
    stop_at_launch = False
    builds = []

    def compile(self, build, here):
        self.builds.append(build())
        raise CacheMiss

    def require_accelerator(self, advice): pass
    def launched(self, binary): pass

def collect(backend, *calls):
    BACKENDS[backend].observe()
    interception.set_observer(Collector())
    for call in calls:
        try:
            call()
        except CacheMiss:
            pass
    return Collector.builds
"""


def run(script, backend, cache):
    env = {**os.environ, f"{backend.upper()}_CACHE_DIR": str(cache)}
    done = warm_start.python("-c", PRELUDE + textwrap.dedent(script), imports=BACKENDS[backend].preload, env=env)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout.splitlines()


KERNELS = """
import os, torch, triton, triton.language as tl
import library as itself

# As a library does on import, by looking at the device.
FACTOR = tl.constexpr(int(os.environ["ONLY_THE_DEVICE_HOST_KNOWS"]))

@triton.jit
def helper(x):
    return x * FACTOR

@triton.jit
def scale(x, ACTIVATION: tl.constexpr, DTYPE: tl.constexpr, BLOCK: tl.constexpr):
    at = x + tl.arange(0, BLOCK)
    tl.store(at, ACTIVATION(itself.helper(tl.load(at))).to(DTYPE))

def calls():
    import race_kernels
    half = torch.zeros(256, 256).half()
    greedy = dict(BM=256, BN=256, BK=256, GROUP=8, num_warps=8, num_stages=5)
    return [
        lambda: scale[(1,)](torch.zeros(64), helper, tl.float16, 64),
        lambda: race_kernels.launch(race_kernels.gemm, half, half, **greedy),
    ]
"""


def test_triton_kernel_compiles_without_its_module_and_moves_to_another_cache(write, tmp_path):
    write(KERNELS, "library.py")
    device_host = """
        os.environ["ONLY_THE_DEVICE_HOST_KNOWS"] = "3"
        import library
        backend = BACKENDS["triton"]
        backend.observe()
        if os.path.exists("artifact"):
            build, data = pickle.load(open("artifact", "rb"))
            backend.install(build, cache_files.unpack(data))
        backend.compile_only("sm_90", lambda resources: print("hit", resources.compile_s > 0))
        backend.observe = lambda: None
        builds = collect("triton", *library.calls())
        pickle.dump(builds, open("builds", "wb"))
        print(len(builds), "missed")
    """
    assert run(device_host, "triton", tmp_path / "device") == ["2 missed"]
    compile_host = """
        def done(build, result):
            if isinstance(result, Exception):
                return print(result.status)
            pickle.dump((build.id, cache_files.pack(result)), open("artifact", "wb"))
        BACKENDS["triton"].compile_builds(pickle.load(open("builds", "rb")), done)
        print("library" in sys.modules)
    """
    assert run(compile_host, "triton", tmp_path / "compiler") == ["out_of_resources", "False"]
    shutil.rmtree(tmp_path / "compiler")
    assert run(device_host, "triton", tmp_path / "device") == ["hit True", "1 missed"]


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_kernels_that_share_a_run_of_nvcc_get_the_machine_code_of_their_own(tmp_path):
    script = """
        import re, subprocess, tilelang, triton
        from race_tilelang_kernel import tl_gemm
        from tunefleet.backends.tilelang import nvcc_groups
        from tunefleet.backends.tilelang import builds as backend

        def machine_code(binary):
            open("kernel.cubin", "wb").write(binary)
            tool = os.path.join(os.path.dirname(triton.__file__), "backends/nvidia/bin/cuobjdump")
            listing = subprocess.run([tool, "-sass", "kernel.cubin"], capture_output=True, text=True).stdout
            return re.findall(r"0x[0-9a-f]{16}", listing)

        runs, binaries, compile_cuda = [], [], backend._grouped_compile_cuda
        nvcc = backend._compile_cuda  # A second run would mean that the slim headers had failed.
        backend._compile_cuda = lambda *arguments: runs.append(1) or nvcc(*arguments)
        backend._grouped_compile_cuda = lambda *a, **k: binaries.append((a, k, compile_cuda(*a, **k))) or binaries[-1][2]
        target = {"kind": "cuda", "arch": "sm_90a"}
        configs = [(64, 128, 64, 3, 128), (256, 256, 64, 4, 256), (128, 128, 32, 2, 256)]
        builds = collect("tilelang", *(lambda c=c: tilelang.compile(tl_gemm(512, 512, 512, *c), target=target) for c in configs))
        results = {}
        backend.compile_builds(builds, lambda build, result: results.update({build.id: result}))
        first, greedy, last = (results[build.id] for build in builds)
        arguments, keywords, grouped = binaries[-1]
        alone = machine_code(nvcc(*arguments, **keywords))
        print(len(runs), greedy.status, cache_files.read_note(first).registers > 0, len(alone) > 500, machine_code(grouped) == alone)
    """
    assert run(script, "tilelang", tmp_path / "cache")[-1] == "1 out_of_resources True True True"


WGMMA_STRUCT = (
    "struct MMA_64x{}x16_SS\n{{\n  using C = int;\n\n  CUTE_HOST_DEVICE static void\n  fma(int c)\n  {{\n  }}\n}};\n"
)
HEADERS = {
    "cute/arch/mma_sm90_gmma.hpp": "#define CUTE_HOST_DEVICE\n" + WGMMA_STRUCT.format(8) + WGMMA_STRUCT.format(16),
    "cute/config.hpp": "#include <mutex>\n",
    "tl_templates/cuda/common.h": "template <int N> struct Wrapper;\n",
    "tl_templates/cuda/instruction/wgmma.h": """
        #include "../common.h"
        #define DEFINE(N) template <> struct Wrapper<N> {};
        #define FOREACH(OP) OP(8) OP(16)
        FOREACH(DEFINE)
    """,
}


@pytest.mark.parametrize(
    ("statement", "attempts"),
    [
        ("MMA_64x8x16_SS::fma(0); Wrapper<8> w;", ["slim"]),
        ("MMA_64x16x16_SS::fma(0);", ["slim", "whole"]),
        ("Wrapper<16> w;", ["slim", "whole"]),
        ("std::mutex m;", ["slim", "whole"]),
    ],
)
def test_a_kernel_that_needs_what_the_slim_headers_lack_gets_the_whole_ones(tmp_path, write, statement, attempts):
    from tunefleet.backends.tilelang import slim_headers

    for name, text in HEADERS.items():
        write(text, name)
    tried = []

    def compiler(source, options):
        tried.append("slim" if len(options) > 1 else "whole")
        if subprocess.run(["g++", "-fsyntax-only", *options, "-xc++", "-"], input=source.encode()).returncode:
            raise RuntimeError
        return "compiled"

    includes = "".join(f"#include <{name}>\n" for name in HEADERS if "common" not in name)
    source = f"{includes}void f() {{ {statement} }} // tl::wgmma_ss<a, b, c, 64, 8, 16, false>"
    assert slim_headers.to_ptx(source, [f"-I{tmp_path}"], compiler) == "compiled" and tried == attempts


def test_a_tilelang_kernel_with_layouts_is_the_same_kernel_after_travelling():
    import pickle

    import tilelang
    import tilelang.language as T

    from tunefleet.backends.tilelang.pickling import restore_layouts
    from tunefleet.kernels.tilelang_gemm_ladder import intrinsics

    function = intrinsics.get_tir(64, 64, 64, BM=64, BN=64, BK=32, threads=128)
    assert restore_layouts(function) is function
    with tilelang.tvm.target.Target({"kind": "cuda", "arch": "sm_90a"}) as target:
        original, travelled = (
            tilelang.lower(each, target=target).kernel_source
            for each in (function, restore_layouts(pickle.loads(pickle.dumps(function))))
        )
    assert "ldmatrix" in original and travelled == original

    @T.prim_func
    def with_fragment(A: T.Tensor((128,), "float32")):
        with T.Kernel(1, threads=128):
            held = T.alloc_fragment((128,), "float32")
            T.annotate_layout({held: T.Fragment([128], forward_thread_fn=lambda i: 127 - i)})
            T.copy(A, held)

    left_to_the_device = restore_layouts(pickle.loads(pickle.dumps(with_fragment))) is None
    assert left_to_the_device == tilelang.__version__.startswith("0.1.15")


@pytest.mark.parametrize("body", ["return __blob[n];", "return ldexp(__blob[n], 1) / 2;"])
def test_the_quicker_host_library_has_the_same_data_whether_or_not_it_needs_the_math_header(tmp_path, body):
    import ctypes

    from tunefleet.backends.tilelang import builds, host_library

    data = bytes(range(256)) * 3
    numbers = ",".join(f"0x{byte:02x}" + "\n  " * (index % 18 == 0) for index, byte in enumerate(data))
    declared = 'extern "C" const unsigned char __blob[];\n'
    (tmp_path / "devc.c").write_text(f"{declared}const unsigned char __blob[{len(data)}] = {{\n  {numbers},\n}};\n")
    (tmp_path / "lib0.c").write_text(f'#include <math.h>\n{declared}extern "C" int at(int n) {{ {body} }}\n')
    linked = []

    def stock(output, objects, *more, **options):
        builds._link(output, objects, *more, **options)
        linked.extend(os.path.basename(name) for name in objects)

    sources = [str(tmp_path / name) for name in ("lib0.c", "devc.c")]
    host_library.link(stock, str(tmp_path / "out.so"), sources, None, "g++")
    assert bytes(map(ctypes.CDLL(tmp_path / "out.so").at, range(len(data)))) == data
    assert linked == (["lib0.c", "devc.c"] if "ldexp" in body else ["lib0_quick.c", "devc_quick.c"])
