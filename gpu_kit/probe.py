"""Prints the image's versions, and fails if it lacks what the kit needs. Takes `cpu` or `gpu`."""

import platform
import subprocess
import sys

try:
    import numpy
    import torch
except ImportError as error:
    sys.exit(f"{error}. Set PYTHON to an interpreter that has torch and numpy.")

print(f"Python: {platform.python_version()}")
print(f"numpy: {numpy.__version__}")
print(f"torch: {torch.__version__}")
print(f"CUDA: {torch.version.cuda or 'none'}")
nccl = torch.cuda.nccl.version() if torch.distributed.is_nccl_available() else ["none"]
print(f"NCCL: {'.'.join(map(str, nccl))}")
if sys.argv[1] == "cpu":
    print("GPU and driver: none is used")
elif torch.cuda.is_available():
    print(f"GPU: {torch.cuda.get_device_name()}")
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    print(f"Driver: {subprocess.check_output(query, text=True).split()[0]}")
else:
    sys.exit("torch sees no GPU, so NCCL cannot be checked. `run --cpu` rehearses on Gloo.")
