# How the endpoint picker reads a replica's load, and weighs it.
apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
plugins:
  - type: metrics-data-source
    parameters:
      # The pool's own port has no metrics, so the gateway's callers cannot read them.
      port: 9090
      # The default is 50ms, and each scrape takes a little time from the replica's streams.
      interval: 200ms
  - type: core-metrics-extractor
    parameters:
      defaultEngine: tokenwire
      engineConfigs:
        - name: tokenwire
          queuedRequestsSpec: tokenwire_requests_waiting
          runningRequestsSpec: tokenwire_requests_running
          # For a yield loop, which has no KV cache, remove this line.
          kvUsageSpec: tokenwire_kv_cache_usage_ratio
          loraSpec: tokenwire_adapters_info
  - type: openai-parser
  - type: anthropic-parser
  - type: passthrough-parser
  - type: queue-scorer
  - type: running-requests-size-scorer
  - type: kv-cache-utilization-scorer
  - type: prefix-cache-scorer
  - type: lora-affinity-scorer
dataLayer:
  sources:
    - pluginRef: metrics-data-source
      extractors: [{ pluginRef: core-metrics-extractor }]
requestHandler:
  parsers:
    # These two sort the keys of a request, and so the properties of its schemas.
    - pluginRef: openai-parser
    - pluginRef: anthropic-parser
    # Without it, the picker refuses /tokenize and /detokenize.
    - pluginRef: passthrough-parser
schedulingProfiles:
  - name: default
    plugins:
      - { pluginRef: queue-scorer, weight: 2 }
      - { pluginRef: running-requests-size-scorer, weight: 1 }
      - { pluginRef: kv-cache-utilization-scorer, weight: 2 }
      - { pluginRef: prefix-cache-scorer, weight: 3 }
      # It outweighs the rest together, since a replica refuses an adapter that it lacks.
      - { pluginRef: lora-affinity-scorer, weight: 9 }
