# Each role is a Job of its own, so a pod that dies is restarted alone, under the same rank.
#
#   kubectl create secret generic gradmill --from-literal=token=$(openssl rand -hex 16)
#   kubectl apply -k deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources: [scheduler.yaml, servers.yaml, workers.yaml]

images:
  - {name: gradmill, newName: gradmill, newTag: latest}

configMapGenerator:
  - name: gradmill
    literals:
      - DMLC_PS_ROOT_URI=gradmill-scheduler
      - DMLC_PS_ROOT_PORT=9091
      # These two must match the completions and parallelism that the Jobs start with.
      - DMLC_NUM_SERVER=2
      - DMLC_NUM_WORKER=2
      - PORT=9091
      - GRADMILL_HTTP=0.0.0.0:9090
      - GRADMILL_TOKEN_FILE=/run/secrets/gradmill/token
      - GRADMILL_REPLICAS=2
      - GRADMILL_ON_WORKER_LOSS=wait
      - GRADMILL_CHECKPOINT_KEEP=3

patches:
  - {path: pod.yaml, target: {kind: Job}}
