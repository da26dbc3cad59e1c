#!/usr/bin/env bash
# Puts both versions of torchtitan, and what they import, in a directory beside the environment.
# Usage: install.sh PYTHON DIRECTORY. torchtitan 0.4 needs Python 3.11 or later.
set -euo pipefail
here=$(dirname "$0") python=$1 target=$2

install() {
    "$python" -m pip install --quiet --no-compile --no-warn-conflicts \
        --constraint "$here/../../constraints.txt" "$@"
}

rm -rf "$target"
numpy=$("$python" -c 'import numpy; print(numpy.__version__)')
install --target "$target/packages" "numpy==$numpy" \
    datasets==4.7.0 'pyarrow<26' grain==0.2.18 tokenizers==0.23.3 tyro==1.0.17 \
    einops tensorboard httpx2 distro sniffio jiter tiktoken
# With their requirements, these would bring a second torch.
install --target "$target/packages" --no-deps \
    triton==3.9.0 torchdata==0.11.0 attn-gym==0.0.17 spmd_types==0.3.1 torch_remat==0.2.2 \
    torch_checkpointing==0.1.1 renderers==0.1.12 openai==3.76.1 openai-harmony==0.0.8 \
    prime-pydantic-config==0.4.3
for version in 0.2.2 0.4.0; do
    install --target "$target/$version" --no-deps "torchtitan==$version"
    PYTHONPATH=$target/packages "$python" "$here/make_checkout.py" "$target/$version" "$version"
done
touch "$target/.installed"
