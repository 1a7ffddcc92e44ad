# What the pods of all roles share.
apiVersion: batch/v1
kind: Job
metadata:
  name: any
spec:
  backoffLimit: 100
  template:
    spec:
      restartPolicy: OnFailure
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, fsGroup: 65532}
      containers:
        - name: gradmill
          envFrom:
            - configMapRef: {name: gradmill}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: token, mountPath: /run/secrets/gradmill, readOnly: true}
      volumes:
        - name: token
          secret: {secretName: gradmill}
