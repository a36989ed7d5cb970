apiVersion: v1
kind: Service
metadata:
  name: eagerly-coordinator
spec:
  selector: {app.kubernetes.io/component: coordinator}
  ports:
    - {name: grpc, port: 7470}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: eagerly-coordinator
spec:
  replicas: 1
  strategy: {type: Recreate}  # Two at once would each know some of the workers.
  selector:
    matchLabels: {app.kubernetes.io/component: coordinator}
  template:
    metadata:
      labels: {app.kubernetes.io/component: coordinator}
    spec:
      containers:
        - name: eagerly
          args: [coordinator]
          # An emptyDir keeps the shared keys while the pod lives. To keep them longer, mount a claim here.
          env:
            - {name: EAGERLY_STATE_DIR, value: /tmp/keys}
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {cpu: "2", memory: 1Gi}
