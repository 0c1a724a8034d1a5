apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenwire
spec:
  # The autoscaler sets the number of replicas.
  selector:
    matchLabels: { app.kubernetes.io/name: tokenwire }
  # Callers need this long to learn of a change: 33 s for a connection to age, and 30 for DNS.
  minReadySeconds: 70
  progressDeadlineSeconds: 1800
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  template:
    metadata:
      labels: { app.kubernetes.io/name: tokenwire }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9090"
    spec:
      # The drain's delay and its seconds, and 10 more to close.
      terminationGracePeriodSeconds: 140
      automountServiceAccountToken: false
      # Or a Service named tokenwire would set TOKENWIRE_* variables.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        # Otherwise each mount of a claim makes the compile cache writable for the group, and the
        # server then no longer trusts it.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: tokenwire }
      containers:
        - name: tokenwire
          image: tokenwire
          env:
            - name: TOKENWIRE_MODEL
              value: HuggingFaceTB/SmolLM2-360M-Instruct-GGUF/smollm2-360m-instruct-q8_0.gguf
            - { name: TOKENWIRE_TOKEN_FILE, value: /secrets/tokens }
            - { name: TOKENWIRE_HTTP_LISTEN, value: 0.0.0.0:8000 }
            - { name: TOKENWIRE_METRICS_LISTEN, value: 0.0.0.0:9090 }
            # As minReadySeconds: until then, callers may still hold this replica's address.
            - { name: TOKENWIRE_DRAIN_DELAY, value: "70" }
            - { name: TOKENWIRE_DRAIN_SECONDS, value: "60" }
            # Without it, a caller never learns of a replica that was added.
            - { name: TOKENWIRE_CONNECTION_SECONDS, value: "30" }
            - { name: TOKENWIRE_LOG_FORMAT, value: json }
          ports:
            - { name: grpc, containerPort: 50051 }
            - { name: http, containerPort: 8000 }
            - { name: metrics, containerPort: 9090 }
          # The port opens before the model loads, so none of these waits for it to download or compile.
          startupProbe:
            grpc: { port: 50051, service: liveness }
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          readinessProbe:
            grpc: { port: 50051 }
            periodSeconds: 2
            timeoutSeconds: 5
          # Importing an engine can hold up the answer for seconds.
          livenessProbe:
            grpc: { port: 50051, service: liveness }
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          # The threads and the KV cache are sized to these limits.
          resources:
            limits: { cpu: "2", memory: 2Gi }
          volumeMounts:
            # With a subPath, the file would never change, and a revoked token would keep working.
            - { name: tokens, mountPath: /secrets, readOnly: true }
            - { name: cache, mountPath: /cache }
            - { name: tmp, mountPath: /tmp }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
      volumes:
        - name: tokens
          secret: { secretName: tokenwire-tokens, defaultMode: 0440 }
        - { name: cache, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
