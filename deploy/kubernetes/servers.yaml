apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: gradmill-checkpoints
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 10Gi}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: gradmill-servers
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  template:
    metadata:
      labels: {app.kubernetes.io/name: gradmill, app.kubernetes.io/component: server}
    spec:
      # In a job that may gain servers, one that is stopped first moves its shards away.
      terminationGracePeriodSeconds: 600
      # A backup is of no use on its primary's host.
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {app.kubernetes.io/name: gradmill, app.kubernetes.io/component: server}
      containers:
        - name: gradmill
          image: gradmill
          args: [server]
          readinessProbe:
            grpc: {port: 9091}
          volumeMounts:
            - {name: checkpoints, mountPath: /data}
      volumes:
        - name: checkpoints
          persistentVolumeClaim: {claimName: gradmill-checkpoints}
