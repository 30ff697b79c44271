"""Selection of the OpenGL backend and render device, which dm_control reads once at import."""

import ctypes
import ctypes.util
import os
import sys
from importlib import import_module
from importlib.util import find_spec

from lit_wm.common.errors import LitWMError

INSTALL_HINT = "On Debian or Ubuntu: apt-get install libegl1 libegl-mesa0 libgl1 libgl1-mesa-dri"
EGL_CUDA_DEVICE_NV = 0x323A
MAX_EGL_DEVICES = 64

cuda_index: int | None = None
"""The CUDA index of the GPU that this process renders on. Set it before creating the first environment."""
preloads_triton = True
"""Whether this process may import Triton later, as PyTorch's optimisers do."""


def choose_backend() -> None:
    """Select EGL, else OSMesa, and the EGL device of `cuda_index`. Existing environment variables take priority."""
    if sys.platform != "linux":
        return
    if preloads_triton and find_spec("triton"):
        import_module("triton")  # After Mesa, it would bind to Mesa's LLVM and end in a segmentation fault.
    if not os.environ.get("MUJOCO_GL"):
        if list_egl_devices():
            os.environ["MUJOCO_GL"] = "egl"
        elif ctypes.util.find_library("OSMesa"):
            os.environ["MUJOCO_GL"] = "osmesa"
        else:
            raise LitWMError(f"No OpenGL backend: found neither EGL nor OSMesa. {INSTALL_HINT}")
    if os.environ["MUJOCO_GL"] == "egl" and cuda_index is not None:
        devices = list_egl_devices()
        if cuda_index in devices:
            os.environ.setdefault("MUJOCO_EGL_DEVICE_ID", str(devices.index(cuda_index)))


def make_gl_error(error: Exception) -> LitWMError:
    return LitWMError(f"OpenGL does not start with MUJOCO_GL={os.environ.get('MUJOCO_GL')}: {error}\n{INSTALL_HINT}")


def describe_renderer() -> str:
    """Return the backend, its device and the driver's GL_RENDERER string. A context must be current."""
    from OpenGL import GL

    name, device = GL.glGetString(GL.GL_RENDERER).decode(), os.environ.get("MUJOCO_EGL_DEVICE_ID")
    return f"{os.environ.get('MUJOCO_GL', 'glfw')}{f' device {device}' if device else ''}, {name}"


def disable_mesa_threads() -> None:
    """Disable Mesa's threads, which slow down small frames. Call this before creating the first environment."""
    os.environ.setdefault("LP_NUM_THREADS", "0")


def list_egl_devices() -> list[int | None]:
    """Return the CUDA index of each EGL device, or None if it has none. EGL and CUDA order devices differently."""
    try:
        get_address = ctypes.CDLL("libEGL.so.1").eglGetProcAddress
    except OSError:
        return []
    pointer, integer = ctypes.c_void_p, ctypes.c_int
    get_address.restype = pointer
    query, attribute = get_address(b"eglQueryDevicesEXT"), get_address(b"eglQueryDeviceAttribEXT")
    if not query or not attribute:
        return []
    devices, count = (pointer * MAX_EGL_DEVICES)(), integer()
    ctypes.CFUNCTYPE(integer, integer, pointer, pointer)(query)(len(devices), devices, ctypes.byref(count))
    read_attribute, index = (ctypes.CFUNCTYPE(integer, pointer, integer, pointer)(attribute), ctypes.c_ssize_t())
    return [
        index.value if read_attribute(device, EGL_CUDA_DEVICE_NV, ctypes.byref(index)) else None
        for device in devices[: count.value]
    ]
