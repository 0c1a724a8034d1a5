# Nothing else may connect to a replica. The kubelet's probes need no rule.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tokenwire
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/name: tokenwire }
  policyTypes: [Ingress]
  ingress:
    # Callers in this namespace. For those in another, add a namespaceSelector.
    - from:
        - podSelector:
            matchLabels: { tokenwire-client: "true" }
      ports: [{ port: grpc }, { port: http }]
    # The metrics need no token, and they name the tenants. Name Prometheus's namespace here.
    - from:
        - namespaceSelector:
            matchLabels: { kubernetes.io/metadata.name: monitoring }
      ports: [{ port: metrics }]
