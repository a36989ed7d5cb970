apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: eagerly-worker
spec:
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: eagerly
          # Build the Dockerfile with its TORCH argument, push it where your nodes can pull it, and name it here.
          image: eagerly:0.1.0-gpu
          resources:
            requests: {memory: 12Gi}
            limits: {memory: 16Gi, nvidia.com/gpu: 1}
          env:
            - {name: EAGERLY_ENGINE, value: torch}
