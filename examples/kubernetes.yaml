# ftjobs run --config examples/kubernetes.yaml
#
# With no `script`, the bundled trainer runs. Yours is shipped with the rest of this directory.
name: example
scheduler: kubernetes
replica_count: 2
nodes: 1
nproc_per_node: 1
args: [--steps=2000]
verify: true
snapshot: true
resources: {gpu: 1, cpu: 2, memory_mb: 8000}

kubernetes:
  image: registry.example.com/you/ftjobs:1   # from the Dockerfile beside this file
  pvc: ftjobs-runs                           # ReadWriteMany
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  # namespace: ml
  # image_pull_secrets: [registry]
  # priority_class: training
  # node_selector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
  # labels: {kueue.x-k8s.io/queue-name: team-queue}
  # volumes:
  #   - {mountPath: /data, readOnly: true, persistentVolumeClaim: {claimName: datasets}}
