# This adds to the service's own policy.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tokenwire-gateway
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/name: tokenwire }
  policyTypes: [Ingress]
  ingress:
    # The pods of the Gateway that route.yaml names. If they run in another namespace, add a
    # namespaceSelector, here and below.
    - from:
        - podSelector:
            matchLabels: { gateway.networking.k8s.io/gateway-name: inference-gateway }
      ports: [{ port: http }]
    - from:
        - podSelector:
            matchLabels: { app.kubernetes.io/name: tokenwire-picker }
      ports: [{ port: metrics }]
---
# The picker checks no token, and its choice of a replica tells which prompts it has seen.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tokenwire-picker
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/name: tokenwire-picker }
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: { gateway.networking.k8s.io/gateway-name: inference-gateway }
      ports: [{ port: ext-proc }]
