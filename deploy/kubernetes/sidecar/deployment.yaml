# A model beside one application, on Unix sockets that no network reaches. Kubernetes 1.29 or newer.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: app
spec:
  selector:
    matchLabels: { app.kubernetes.io/name: app }
  progressDeadlineSeconds: 1800
  template:
    metadata:
      labels: { app.kubernetes.io/name: app }
      annotations:
        # With Istio: its proxy must run before the sidecar can download the model.
        sidecar.istio.io/nativeSidecar: "true"
    spec:
      # The application stops first and the sidecar after it, both within this.
      terminationGracePeriodSeconds: 70
      automountServiceAccountToken: false
      # Or a Service named tokenwire would set TOKENWIRE_* variables.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        # Each container joins this group, which may open the sockets.
        fsGroup: 10001
        # Otherwise each mount of a claim makes the compile cache writable for the group, and the
        # server then no longer trusts it.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      initContainers:
        - name: tokenwire
          image: tokenwire
          restartPolicy: Always
          env:
            - name: TOKENWIRE_MODEL
              value: HuggingFaceTB/SmolLM2-360M-Instruct-GGUF/smollm2-360m-instruct-q8_0.gguf
            - { name: TOKENWIRE_LISTEN, value: unix:/run/tokenwire/socket }
            - { name: TOKENWIRE_TARGET, value: unix:/run/tokenwire/socket }
            # For a client that cannot use a socket, make this 127.0.0.1:8000.
            - { name: TOKENWIRE_HTTP_LISTEN, value: unix:/run/tokenwire/http }
            - { name: TOKENWIRE_DRAIN_SECONDS, value: "25" }
            - { name: TOKENWIRE_LOG_FORMAT, value: json }
          # The kubelet's own gRPC probe cannot reach a socket. Each of these starts a Python that
          # shares the CPU limit with the engine, hence the long timeouts.
          # The application starts once this passes. It allows 30 minutes to download and compile.
          startupProbe:
            exec: { command: [tokenwire, health] }
            periodSeconds: 5
            timeoutSeconds: 15
            failureThreshold: 360
          readinessProbe:
            exec: { command: [tokenwire, health] }
            periodSeconds: 15
            timeoutSeconds: 15
          livenessProbe:
            exec: { command: [tokenwire, health, --service, liveness] }
            periodSeconds: 30
            timeoutSeconds: 15
          # The threads and the KV cache are sized to these limits.
          resources:
            limits: { cpu: "2", memory: 2Gi }
          volumeMounts:
            - { name: socket, mountPath: /run/tokenwire }
            - { name: cache, mountPath: /cache }
            - { name: tmp, mountPath: /tmp }
          securityContext: &restricted
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
      containers:
        # Stands for your application: it asks one question, and waits to be stopped.
        - name: app
          image: tokenwire
          command: [sh, -c]
          args:
            - tokenwire generate --chat --max-tokens 32 Hello; trap exit TERM; sleep infinity & wait
          env:
            - { name: TOKENWIRE_TARGET, value: unix:/run/tokenwire/socket }
          resources:
            limits: { cpu: 500m, memory: 128Mi }
          volumeMounts:
            - { name: socket, mountPath: /run/tokenwire }
          securityContext: *restricted
      volumes:
        - { name: socket, emptyDir: {} }
        - { name: cache, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
