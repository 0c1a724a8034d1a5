# Not headless: an HTTP client takes a name's first address, so the cluster spreads its connections.
apiVersion: v1
kind: Service
metadata:
  name: tokenwire-http
spec:
  selector: { app.kubernetes.io/name: tokenwire }
  ports:
    - { name: http, port: 8000, targetPort: http, appProtocol: http }
