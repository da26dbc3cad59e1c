"""Stands in for NVIDIA's library, under the real pynvml. It answers from a JSON file.

The calls, their out-parameters and their return codes are those of nvml.h. The file has `init`, a
return code, and `gpus`: for each, what it reports, or under `errors` a return code for a call.
"""

import json
import time
from pathlib import Path

import pynvml


class Library:
    def __init__(self, file):
        self._file = Path(file)

    def nvmlInitWithFlags(self, flags):
        return self._state().get("init", 0)

    def nvmlDeviceGetCount_v2(self, count):
        time.sleep(self._state().get("stuck_secs", 0))
        count._obj.value = len(self._state()["gpus"])
        return 0

    def nvmlDeviceGetHandleByIndex_v2(self, index, handle):
        if index.value >= len(self._state()["gpus"]):
            return pynvml.NVML_ERROR_INVALID_ARGUMENT
        handle._obj.index = index.value
        return self._gpu(handle._obj, "handle")[0]

    def nvmlDeviceGetHandleByUUID(self, uuid, handle):
        for handle._obj.index, gpu in enumerate(self._state()["gpus"]):
            if gpu.get("uuid") == uuid.value.decode():
                return self._gpu(handle._obj, "handle")[0]
        return pynvml.NVML_ERROR_NOT_FOUND

    def nvmlDeviceGetUUID(self, handle, text, size):
        code, gpu = self._gpu(handle, "uuid")
        text.value = gpu.get("uuid", f"GPU-{handle.index}").encode()
        return code

    def nvmlDeviceGetName(self, handle, text, size):
        code, gpu = self._gpu(handle, "name")
        text.value = gpu.get("name", "H100").encode()
        return code

    def nvmlDeviceGetMemoryInfo(self, handle, memory):
        code, gpu = self._gpu(handle, "memory")
        memory._obj.used = gpu.get("used", 0)
        return code

    def nvmlDeviceGetTotalEccErrors(self, handle, kind, counter, count):
        code, gpu = self._gpu(handle, "ecc")
        name = ["corrected", "uncorrected"][kind.value] + ["", "_ever"][counter.value]
        count._obj.value = gpu.get(name, 0)
        return code

    def nvmlDeviceGetRemappedRows(self, handle, *answers):
        code, gpu = self._gpu(handle, "remaps")
        for answer, value in zip(answers, gpu.get("remaps", [0] * 4), strict=True):
            answer._obj.value = value
        return code

    def nvmlDeviceGetComputeRunningProcesses_v3(self, handle, count, processes):
        code, gpu = self._gpu(handle, "processes")
        with self._file.with_suffix(".asked").open("a") as asked:
            asked.write(".")
        pids, room, count._obj.value = (
            gpu.get("pids", []),
            count._obj.value,
            len(gpu.get("pids", [])),
        )
        if code or len(pids) > room:
            return code or pynvml.NVML_ERROR_INSUFFICIENT_SIZE
        for process, pid in zip(processes or (), pids, strict=False):
            process.pid = pid
        return 0

    def _state(self):
        return json.loads(self._file.read_text())

    def _gpu(self, handle, call):
        gpu = self._state()["gpus"][handle.index]
        return gpu.get("errors", {}).get(call, 0), gpu


class Gpus:
    """A test's end of the stand-in."""

    def __init__(self, directory, *gpus):
        self.file = directory / "nvml.json"
        self.set(*gpus)

    def set(self, *gpus, **driver):
        draft = self.file.with_suffix(".draft")
        draft.write_text(json.dumps({"gpus": gpus, **driver}))
        draft.replace(self.file)

    def times_asked_for_processes(self):
        asked = self.file.with_suffix(".asked")
        return asked.stat().st_size if asked.exists() else 0

    def install_at(self, site):
        """For every Python process that starts there."""
        (site.directory / "nvml").mkdir()
        (site.directory / "nvml" / "sitecustomize.py").write_text(
            f"import pynvml, runpy\n"
            f"pynvml.nvmlLib = runpy.run_path({__file__!r})['Library']({str(self.file)!r})\n"
        )
        site.env["PYTHONPATH"] = str(site.directory / "nvml")
        return self
