# It needs the metrics in the custom metrics API, as from prometheus-adapter.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: tokenwire
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: tokenwire }
  minReplicas: 2
  maxReplicas: 8
  # Both are shares, so they suit any number of slots. The one that asks for more replicas holds.
  metrics:
    # Running and waiting requests for each slot. It passes 1 once requests queue.
    - type: Pods
      pods:
        metric: { name: tokenwire_slot_demand_ratio }
        target: { type: AverageValue, averageValue: 750m }
    # With long prompts the KV cache fills while most slots are free, as is usual on a GPU.
    - type: Pods
      pods:
        metric: { name: tokenwire_kv_cache_usage_ratio }
        target: { type: AverageValue, averageValue: 800m }
  # A replica takes minutes to load, and the queue does not shrink until it has.
  behavior:
    scaleUp:
      policies: [{ type: Pods, value: 2, periodSeconds: 120 }]
    scaleDown:
      stabilizationWindowSeconds: 600
      policies: [{ type: Pods, value: 1, periodSeconds: 120 }]
