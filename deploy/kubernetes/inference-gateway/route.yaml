apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: tokenwire
spec:
  # Name your Gateway here and in network-policy.yaml. It must pass each caller's token on.
  parentRefs: [{ name: inference-gateway }]
  rules:
    # It has no `retry`: a status alone does not tell a refusal from the death of an engine.
    - backendRefs:
        - { group: inference.networking.k8s.io, kind: InferencePool, name: tokenwire }
      # A gateway's default timeout would cut a long answer.
      timeouts: { request: 0s }
