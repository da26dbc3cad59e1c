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
snapshot: true
# recovery: {state_dir: /scratch/me}
# setup: [module load cuda]
# spare_nodes: 1
# health_check: dcgmi diag -r 1
# notify: {urls: ["mailtos://user:password@example.com"]}
slurm:
  sbatch:
    time: 12:00:00
    # partition: gpu
    # account: my-project
  control_sbatch:
    # partition: cpu
