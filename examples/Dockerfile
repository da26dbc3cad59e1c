# From the repository's root:
#   docker build -f examples/Dockerfile -t registry.example.com/you/ftjobs:1 .
#
# torch's wheels for Linux bring their own CUDA libraries, so the base image needs none.
FROM python:3.11-slim

# Without libibverbs and its providers, NCCL finds no InfiniBand or RoCE card and falls back to TCP.
# torch.compile needs a C and a C++ compiler, and g++ brings both.
RUN apt-get update \
    && apt-get install -y --no-install-recommends libibverbs1 ibverbs-providers g++ \
    && rm -r /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md LICENSE /opt/ftjobs-source/
COPY ftjobs /opt/ftjobs-source/ftjobs
COPY components /opt/ftjobs-source/components
COPY examples /opt/ftjobs-source/examples
RUN pip install --no-cache-dir --constraint /opt/ftjobs-source/constraints.txt \
        '/opt/ftjobs-source[kubernetes,metrics,notify]' \
    && rm -r /opt/ftjobs-source

# Without `snapshot: true`, a relative `script` in the job file is looked for here.
WORKDIR /workspace
# COPY train.py .
