# Three models behind one address. Envoy cannot read a gRPC message, so a call names its model in
# the header tokenwire-model. deploy/envoy.yaml adds the retries and the balancing for production.
admin:
  address:
    socket_address: { address: 127.0.0.1, port_value: 9901 }

static_resources:
  listeners:
    - address:
        socket_address: { address: 127.0.0.1, port_value: 50051 }
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: retrieval
                codec_type: HTTP2
                stream_idle_timeout: 0s
                http_filters:
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
                route_config:
                  virtual_hosts:
                    - name: retrieval
                      domains: ["*"]
                      # A model's name wins, for any call. Without one, the method decides.
                      routes:
                        - match:
                            prefix: /
                            headers: [{ name: tokenwire-model, string_match: { exact: embedder } }]
                          route: &embedder { cluster: embedder, timeout: 0s }
                        - match:
                            prefix: /
                            headers: [{ name: tokenwire-model, string_match: { exact: reranker } }]
                          route: &reranker { cluster: reranker, timeout: 0s }
                        - match: { path: /tokenwire.v1.EmbeddingService/Embed }
                          route: *embedder
                        - match: { path: /tokenwire.v1.EmbeddingService/Rerank }
                          route: *reranker
                        - match: { prefix: /tokenwire.v1.GenerationService/ }
                          route: { cluster: writer, timeout: 0s }

  clusters:
    - name: embedder
      typed_extension_protocol_options: &http2
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: { http2_protocol_options: {} }
      health_checks: &checks
        - grpc_health_check: {}
          interval: 1s
          no_traffic_interval: 1s
          timeout: 3s
          healthy_threshold: 1
          unhealthy_threshold: 1
      load_assignment:
        cluster_name: embedder
        endpoints:
          - lb_endpoints:
              - endpoint: { address: { socket_address: { address: 127.0.0.1, port_value: 50061 } } }

    - name: reranker
      typed_extension_protocol_options: *http2
      health_checks: *checks
      load_assignment:
        cluster_name: reranker
        endpoints:
          - lb_endpoints:
              - endpoint: { address: { socket_address: { address: 127.0.0.1, port_value: 50062 } } }

    - name: writer
      typed_extension_protocol_options: *http2
      health_checks: *checks
      load_assignment:
        cluster_name: writer
        endpoints:
          - lb_endpoints:
              - endpoint: { address: { socket_address: { address: 127.0.0.1, port_value: 50063 } } }
