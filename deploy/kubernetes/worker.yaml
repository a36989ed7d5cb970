apiVersion: v1
kind: Service
metadata:
  name: eagerly-worker
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/component: worker}
  ports:
    - {name: grpc, port: 7470}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: eagerly-worker
spec:
  serviceName: eagerly-worker
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/component: worker}
  template:
    metadata:
      labels: {app.kubernetes.io/component: worker}
    spec:
      containers:
        - name: eagerly
          args: [worker, --coordinator, "eagerly-coordinator:7470"]
          # The worker spills to disk to stay within its memory request. The room between that and
          # the limit is for the temporary arrays that it cannot foresee.
          resources:
            requests: {cpu: "1", memory: 3Gi}
            limits: {cpu: "2", memory: 4Gi}
          env:
            - name: EAGERLY_MEMORY_LIMIT
              valueFrom:
                resourceFieldRef: {resource: requests.memory}
            - name: EAGERLY_THREADS
              valueFrom:
                resourceFieldRef: {resource: limits.cpu}
            - name: EAGERLY_TASK
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
            # Not its DNS name, which caches keep pointing at the old pod for a while after a restart.
            - name: EAGERLY_ADVERTISE
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
