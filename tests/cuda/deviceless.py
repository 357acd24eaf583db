"""Has the real cuDNN find engines on an H100, with no GPU, for the pickled problems on stdin.

    python deviceless.py FOLDER [aliases]

FOLDER gets stubs of the driver and the runtime, which attention's engines ask about the GPU.
"""

import ctypes
import json
import pickle
import re
import subprocess
import sys
from pathlib import Path

import rillflow as flow
from rillflow._backends.cuda import cudnn

H100 = dict(  # noqa: C408
    deviceName="NVIDIA H100 80GB HBM3", deviceVer=900, driverVer=13000, multiProcessorCount=132,
    warpSize=32, maxSharedMemoryPerBlock=48 << 10, maxSharedMemoryPerBlockOptin=227 << 10,
    reservedSharedMemoryPerBlock=1024, maxRegistersPerSM=2**16, regsPerBlock=2**16, maxCtasPerSM=32,
    maxThreadsPerBlock=1024, maxThreadsPerSM=2048, maxBlockSize=[1024, 1024, 64],
    maxGridSize=[2**31 - 1, 65535, 65535], totalGlobalMem=80 << 30, l2CacheSize=50 << 20,
    smClockRateKHz=1980000, memClockRateKHz=2619000, supportCoopLaunch=1, pciDeviceId=0,
    isTccDriver=0, cudaDeviceId=0,
)  # fmt: skip
RUNTIME = """
#include <driver_types.h>
int cudaGetDevice(int* device) { return *device = 0; }
int cudaGetDeviceProperties(struct cudaDeviceProp* known, int device) {
    *known = (struct cudaDeviceProp){.major = 9};
    return 0;
}
"""


def installed(pattern):
    """Also outside site-packages."""
    return next(path for folder in sys.path for path in Path(folder).glob(f"nvidia/{pattern}"))


def load_stub(name, source):
    include, built = installed("cu13/include/driver_types.h").parent, f"{sys.argv[1]}/{name}"
    command = ["cc", "-shared", "-fPIC", f"-I{include}", f"-Wl,-soname,{name}", "-xc", "-"]
    subprocess.run([*command, "-o", built], input=source.encode(), check=True)
    ctypes.CDLL(built)


def driver_source():
    """Each function that cuDNN names, reporting that there is no device."""
    files = (
        installed(f"cudnn/lib/libcudnn_{x}.so.9") for x in ("graph", "engines_runtime_compiled")
    )
    names = {x for file in files for x in re.findall(rb"\0(cu[A-Z]\w+)(?=\0)", file.read_bytes())}
    return "".join(f"int {name.decode()}() {{ return 100; }}\n" for name in names)


def engine_of(library, problem):
    device = library.create_device_properties(json.dumps(H100))
    for heuristic in cudnn.HEURISTICS:
        try:
            graph = problem.graph(library, heuristic, device_property=device, sm_version=90)
        except library.cudnnGraphNotSupportedError as error:
            refusal = error
        else:
            if problem.barred:  # A convolution. Attention's kernels would be loaded by the driver.
                graph.build_plans()
            return graph
    raise AssertionError(problem) from refusal


def main():
    problems = pickle.load(sys.stdin.buffer)
    load_stub("libcuda.so.1", driver_source())
    load_stub("libcudart.so.13", RUNTIME)
    for name in "libnvrtc", "libcublasLt", "libcudnn":
        ctypes.CDLL(installed(f"cu*/lib/{name}.so.*"))
    if "aliases" in sys.argv:
        flow.mock_torch.enable()
        import torch  # noqa: F401
    before = set(sys.modules)
    library = cudnn.front_end()
    graphs = [engine_of(library, problem) for problem in problems]
    added = [x for x in set(sys.modules) - before if x.startswith(("cudnn", "torch"))]
    assert not added, added
    if "aliases" in sys.argv:
        import cudnn as package  # The program's own import still works.

        assert package.backend_version() == library.backend_version()
        assert engine_of(library, problems[0]) and sys.modules["cudnn"] is package
    print(len(graphs), *dir(graphs[0]))


if __name__ == "__main__":
    main()
