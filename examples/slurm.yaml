# ftjobs run --config examples/slurm.yaml --detach
# With no `script`, the bundled trainer runs.
name: example
scheduler: slurm
replica_count: 4
min_replicas: 3
nodes: 1
nproc_per_node: 8
resources: {gpu: 8, cpu: 32}
verify: true
slurm:
  sbatch:
    time: 12:00:00
    # partition: gpu
    # account: my-project
  control_sbatch:
    # partition: cpu
