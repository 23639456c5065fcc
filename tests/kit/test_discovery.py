"""A broken plugin is listed with its reason, and harms no other."""

import json

SOUND = """
    import numpy as np
    from opdock.plugin import Backend, HostKernel, hookimpl
    OPDOCK_CONTRACT = 1

    @hookimpl
    def opdock_backend():
        return Backend

    @hookimpl
    def opdock_kernels(backend):
        return [HostKernel("Add", np.add, dtypes=[np.float32])] if backend == "sound" else []
"""
HALF_DEFINED = """
    from opdock.plugin import define, hookimpl
    OPDOCK_CONTRACT = 1

    @hookimpl
    def opdock_operators():
        define("com.broken.Twice", "X -> Y")(lambda x: x + x)
        raise RuntimeError("the second operator is missing")
"""
REDEFINES_ADD = HALF_DEFINED.replace("com.broken.Twice", "Add")
BROKEN = {
    "raises": ("raise RuntimeError('no driver here')", "RuntimeError: no driver here"),
    "exits": ("raise SystemExit(3)", "SystemExit"),
    "misspelt": ("def (", "SyntaxError"),
    "newer": (SOUND.replace("CONTRACT = 1", "CONTRACT = 99"), "OPDOCK_CONTRACT is 99"),
    "unversioned": (SOUND.replace("OPDOCK_CONTRACT = 1", ""), "OPDOCK_CONTRACT is None"),
    "odd_hook": (SOUND.replace("opdock_kernels(backend)", "opdock_kernels(device)"), "device"),
    "hook_typo": (SOUND.replace("opdock_kernels", "opdock_kernel"), "opdock_kernel"),
    "no_class": (SOUND.replace("return Backend", "return 7"), "subclass of Backend"),
    "half_defined": (HALF_DEFINED, "the second operator is missing"),
    "redefines": (REDEFINES_ADD, "Add is already defined"),
    "cpu": (SOUND, "already taken by the package opdock"),
    "sound": (SOUND, "already taken by the package a_sound"),
}


def test_broken_plugins_are_listed_and_harm_no_other(site):
    site.install("a_sound", "sound", SOUND)
    for name, (source, _) in BROKEN.items():
        site.install(f"broken_{name}", name, source)
    listed = {
        entry["package"]: entry
        for entry in json.loads(site.opdock("backends", "--json").stdout)
        if entry["name"] != "opencl"
    }
    for name, (_, reason) in BROKEN.items():
        assert reason in listed[f"broken_{name}"]["problem"]
    assert listed["a_sound"]["devices"] == ["host memory"]
    assert "no driver here" in site.opdock("backends").stdout
    for backend in ("sound", "cpu"):
        run = site.opdock("conformance", "--backend", backend, "--only", "Add/float32/17")
        assert run.returncode == 0, run.stdout + run.stderr
    refused = site.opdock("conformance", "--backend", "newer")
    assert refused.returncode == 2
    assert "OPDOCK_CONTRACT is 99" in refused.stderr


def test_a_broken_plugin_leaves_no_operator_behind(site):
    site.install("half", "half", HALF_DEFINED)
    script = "from opdock.plugin.discovery import *; registry(); print('com.broken.Twice' in OPERATORS)"
    assert site.python("-c", script).stdout.strip() == "False"


def test_importing_opdock_loads_no_driver_and_no_plugin(site):
    site.install("a_sound", "sound", SOUND)
    loaded = set(site.python("-c", "import sys, opdock; print(*sys.modules)").stdout.split())
    assert "opdock" in loaded
    heavy = {"numba", "llvmlite", "pyopencl", "onnx", "opdock_cpu", "opdock_opencl", "opdock_npu", "a_sound", "typer"}
    assert not loaded & heavy
