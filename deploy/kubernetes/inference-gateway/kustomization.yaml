# The service as an InferencePool. The cluster needs the CRDs of the Gateway API and of its
# inference extension, and a Gateway that supports both.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  # Or ../gpu. Set the image's name in the folder that you choose.
  - ../service
  - pool.yaml
  - route.yaml
  - picker.yaml
  - picker-access.yaml
  - network-policy.yaml
configMapGenerator:
  - { name: tokenwire-picker, files: [picker-config.yaml] }
