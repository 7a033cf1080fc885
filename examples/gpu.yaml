# CPUs beside the GPUs, with no annotation. See docs/walkthroughs/gpu.md.
apiVersion: v1
kind: Pod
metadata:
  name: serve
spec:
  containers:
    - name: model
      image: example.com/inference-server
      resources:
        limits: {cpu: 2, memory: 4Gi, nvidia.com/gpu: 1}
---
apiVersion: v1
kind: Pod
metadata:
  name: train
spec:
  restartPolicy: Never
  containers:
    - name: torch
      image: example.com/training-job # starts as: torchrun --nproc-per-node=gpu train.py
      resources:
        limits: {cpu: 8, memory: 8Gi, nvidia.com/gpu: 2}
