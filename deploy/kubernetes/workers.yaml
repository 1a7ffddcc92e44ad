apiVersion: batch/v1
kind: Job
metadata:
  name: gradmill-workers
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  template:
    metadata:
      labels: {app.kubernetes.io/name: gradmill, app.kubernetes.io/component: worker}
    spec:
      containers:
        # Your own image and program go here.
        - name: gradmill
          image: gradmill
          args: [train, --checkpoint-every=200, --resume]
