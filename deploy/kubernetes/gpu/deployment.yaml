# The service, on vLLM with one NVIDIA GPU for each replica. The slots, the queue and the context
# are left unset, so that they follow the card.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenwire
spec:
  # There may be no spare GPU for a surge.
  strategy:
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 }
  template:
    spec:
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      containers:
        - name: tokenwire
          # Undoes the name that the service gives it, so that this folder's `images` applies.
          image: tokenwire
          env:
            - { name: TOKENWIRE_MODEL, value: HuggingFaceTB/SmolLM2-1.7B-Instruct }
          resources:
            limits: { cpu: "4", memory: 24Gi, nvidia.com/gpu: "1" }
          volumeMounts:
            # vLLM's processes talk through shared memory, of which a container gets only 64 MiB.
            - { name: shm, mountPath: /dev/shm }
      volumes:
        - name: shm
          emptyDir: { medium: Memory, sizeLimit: 4Gi }
