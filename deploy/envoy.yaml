# Envoy in front of Tokenwire replicas. Change the addresses at the end of each cluster; the rest
# suits any model.
# Envoy passes each caller's token on, and the replicas check it. Add TLS here before a token has to
# cross a network. If the replicas have --tenant-header, authenticate callers and overwrite it here.
admin:
  address:
    socket_address: { address: 127.0.0.1, port_value: 9901 }

static_resources:
  listeners:
    - name: tokenwire
      address:
        socket_address: { address: 0.0.0.0, port_value: 50051 }
      # A request is retried only if it was buffered whole, and one may be 8 MiB.
      per_connection_buffer_limit_bytes: 8454144
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: tokenwire
                codec_type: HTTP2
                # The default, 1,024 for a connection, is what one replica runs on a large GPU.
                http2_protocol_options: { max_concurrent_streams: 65536 }
                # Complete is silent until it has the whole answer.
                stream_idle_timeout: 0s
                http_filters: &filters
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
                route_config:
                  virtual_hosts:
                    - name: tokenwire
                      domains: ["*"]
                      # Envoy retries only what did no harm: see docs/retries.md. With `unavailable`
                      # or `reset`, a request that kills one replica would be sent to kill the rest.
                      retry_policy: &retries
                        # gRPC gives `cancelled` to a call that arrives as a replica exits.
                        retry_on: retriable-headers,connect-failure,refused-stream,reset-before-request,cancelled
                        retriable_headers:
                          - { name: tokenwire-retry, string_match: { exact: safe } }
                        num_retries: 3
                        retry_back_off: { base_interval: 0.025s, max_interval: 0.25s }
                        retry_host_predicate:
                          - name: envoy.retry_host_predicates.previous_hosts
                            typed_config:
                              "@type": type.googleapis.com/envoy.extensions.retry.host.previous_hosts.v3.PreviousHostsPredicate
                        host_selection_retry_max_attempts: 5
                      # Envoy's default timeout of 15 s would cut an answer. The caller's deadline
                      # still reaches the replica.
                      routes:
                        - match: { path: /tokenwire.v1.GenerationService/Generate }
                          # A replica sends a heartbeat after 5 s of silence, so one that is silent
                          # for this long is lost. A reader that stalls this long is cut off too.
                          route: { cluster: tokenwire, timeout: 0s, idle_timeout: 120s }
                        - match: { prefix: / }
                          route: { cluster: tokenwire, timeout: 0s }

    - name: tokenwire-http
      address:
        socket_address: { address: 0.0.0.0, port_value: 8000 }
      per_connection_buffer_limit_bytes: 8454144
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: tokenwire-http
                # A request without `stream` is silent until it has the whole answer, and its route
                # is the same as a stream's.
                stream_idle_timeout: 0s
                # Add no filter that buffers or compresses responses, or it will hold back events.
                http_filters: *filters
                route_config:
                  virtual_hosts:
                    - name: tokenwire-http
                      domains: ["*"]
                      retry_policy: *retries
                      routes:
                        - match: { prefix: / }
                          route: { cluster: tokenwire-http, timeout: 0s }

  clusters:
    - name: tokenwire
      type: STRICT_DNS
      dns_lookup_family: V4_PREFERRED
      connect_timeout: 1s
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config:
            http2_protocol_options:
              # A machine that loses power closes no connection.
              connection_keepalive: { interval: 10s, timeout: 10s }
      circuit_breakers: &breakers
        thresholds:
          # These hold 12 replicas with 1,024 slots and a queue of 4,096 each.
          - max_requests: 65536
            max_pending_requests: 65536
            # Over HTTP/1.1, each request takes a connection.
            max_connections: 65536
            # The floor lets all the calls of one such replica move at once when it drains.
            retry_budget: { budget_percent: { value: 25 }, min_retry_concurrency: 5120 }
      health_checks:
        - grpc_health_check: {}
          interval: 1s
          no_traffic_interval: 1s
          timeout: 3s
          healthy_threshold: 1
          unhealthy_threshold: 1
      common_lb_config: &health
        # By default a change of health may take another second to reach Envoy's workers.
        update_merge_window: 0s
        # Send to replicas that are not ready only if none is.
        healthy_panic_threshold: { value: 1 }
      # Weighs the replicas by the load report that comes with each answer.
      load_balancing_policy: &weights
        policies:
          - typed_extension_config:
              name: envoy.load_balancing_policies.client_side_weighted_round_robin
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.load_balancing_policies.client_side_weighted_round_robin.v3.ClientSideWeightedRoundRobin
                blackout_period: 1s
                # A replica reports only as an answer ends, which may take minutes.
                weight_expiration_period: 180s
                # Envoy rounds weights down to integers, so slow replicas would all get the same.
                # Both terms of the divisor are a thousandth of their usual size.
                metric_names_for_computing_utilization: [named_metrics.scaled_utilization]
                error_utilization_penalty: 0.001
      load_assignment:
        cluster_name: tokenwire
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: { address: replica-1, port_value: 50051 }
              - endpoint:
                  address:
                    socket_address: { address: replica-2, port_value: 50051 }

    - name: tokenwire-http
      type: STRICT_DNS
      dns_lookup_family: V4_PREFERRED
      connect_timeout: 1s
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          # A replica closes an idle connection after 620 s, and a request sent just then is lost.
          common_http_protocol_options: { idle_timeout: 600s }
          explicit_http_config: { http_protocol_options: {} }
      # HTTP/1.1 has no ping, so TCP must notice a machine that has lost power.
      upstream_connection_options:
        tcp_keepalive: { keepalive_time: 10, keepalive_interval: 5, keepalive_probes: 3 }
      circuit_breakers: *breakers
      health_checks:
        - http_health_check: { path: /health }
          interval: 1s
          no_traffic_interval: 1s
          timeout: 3s
          healthy_threshold: 1
          unhealthy_threshold: 1
      common_lb_config: *health
      load_balancing_policy: *weights
      load_assignment:
        cluster_name: tokenwire-http
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: { address: replica-1, port_value: 8000 }
              - endpoint:
                  address:
                    socket_address: { address: replica-2, port_value: 8000 }
