# llm-d's endpoint picker, which the gateway asks where to send each request.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenwire-picker
spec:
  # It remembers which replica has seen which prefix, and two of it would each know only half.
  replicas: 1
  selector:
    matchLabels: { app.kubernetes.io/name: tokenwire-picker }
  template:
    metadata:
      labels: { app.kubernetes.io/name: tokenwire-picker }
    spec:
      serviceAccountName: tokenwire-picker
      # Answers pass through it, so it gets as long to stop as a replica.
      terminationGracePeriodSeconds: 140
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: picker
          image: ghcr.io/llm-d/llm-d-router-endpoint-picker:v0.10.0
          args:
            - --pool-name=tokenwire
            - --pool-namespace=$(NAMESPACE)
            - --config-file=/config/picker-config.yaml
            - --zap-encoder=json
            # Both are on by default.
            - --tracing=false
            - --enable-pprof=false
            # To check who reads its own metrics, it would need a role in the whole cluster.
            - --metrics-endpoint-auth=false
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: { fieldPath: metadata.namespace }
          ports:
            - { name: ext-proc, containerPort: 9002 }
          readinessProbe:
            grpc: { port: 9003, service: inference-extension }
            periodSeconds: 2
          livenessProbe:
            grpc: { port: 9003, service: inference-extension }
            periodSeconds: 10
            failureThreshold: 6
          # A guess for a few replicas. llm-d's own chart asks for 8 cores and 8 GiB.
          resources:
            requests: { cpu: 500m, memory: 512Mi }
            limits: { memory: 2Gi }
          volumeMounts:
            - { name: config, mountPath: /config }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
      volumes:
        - name: config
          configMap: { name: tokenwire-picker }
---
apiVersion: v1
kind: Service
metadata:
  name: tokenwire-picker
spec:
  selector: { app.kubernetes.io/name: tokenwire-picker }
  ports:
    - { name: grpc-ext-proc, port: 9002, targetPort: ext-proc, appProtocol: kubernetes.io/h2c }
