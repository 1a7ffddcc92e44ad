apiVersion: v1
kind: Service
metadata:
  name: gradmill-scheduler
spec:
  selector: {app.kubernetes.io/name: gradmill, app.kubernetes.io/component: scheduler}
  # A restarted scheduler must be reached at once.
  publishNotReadyAddresses: true
  ports:
    - {name: grpc, port: 9091}
    - {name: http, port: 9090}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: gradmill-scheduler
spec:
  # Two schedulers must never run at once.
  podReplacementPolicy: Failed
  template:
    metadata:
      labels: {app.kubernetes.io/name: gradmill, app.kubernetes.io/component: scheduler}
    spec:
      containers:
        - name: gradmill
          image: gradmill
          args: [scheduler]
          env:
            # The same for every pod of this Job, and new when the Job is made again.
            - name: GRADMILL_JOB
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/controller-uid']"}
          readinessProbe:
            grpc: {port: 9091}
