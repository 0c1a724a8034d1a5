# The picker only reads, and only in its own namespace.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: tokenwire-picker
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: tokenwire-picker
rules:
  - { apiGroups: [""], resources: [pods], verbs: &read [get, list, watch] }
  - { apiGroups: [inference.networking.k8s.io], resources: [inferencepools], verbs: *read }
  # It watches these wherever their CRDs are installed, even if there are none.
  - apiGroups: [llm-d.ai, inference.networking.x-k8s.io]
    resources: [inferenceobjectives, inferencemodelrewrites]
    verbs: *read
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: tokenwire-picker
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: tokenwire-picker }
subjects: [{ kind: ServiceAccount, name: tokenwire-picker }]
