apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: tokenwire
spec:
  selector:
    matchLabels: { app.kubernetes.io/name: tokenwire }
  targetPorts: [{ number: 8000 }]
  endpointPickerRef:
    name: tokenwire-picker
    port: { number: 9002 }
    # Any replica can answer, so the gateway picks one itself while the picker is down.
    failureMode: FailOpen
