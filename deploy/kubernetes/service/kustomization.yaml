# The replicas start once their tokens exist:
#   kubectl create secret generic tokenwire-tokens --from-file=secrets/tokens
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - service.yaml
  - http-service.yaml
  - network-policy.yaml
  - disruption-budget.yaml
  - autoscaler.yaml
images:
  # Set newName to where you have pushed the image.
  - { name: tokenwire, newName: tokenwire, newTag: llama-cpp }
