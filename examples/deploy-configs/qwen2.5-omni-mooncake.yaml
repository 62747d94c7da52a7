# Qwen2.5-Omni through a Mooncake store, for stages on several hosts. See docs/multi-stage.md.
# Needs a running `mooncake_master`. Keep the base file beside this one.
base_config: qwen2.5-omni-shared-memory.yaml

connectors:
  link:
    name: MooncakeStoreConnector
    extra:
      master: ${oc.env:MOONCAKE_MASTER,127.0.0.1:50051}
      host: ${oc.env:VLLM_HOST_IP,127.0.0.1} # this host, as the others reach it
      metadata_server: P2PHANDSHAKE # the default is a server on port 8080, which is SageMaker's
      proto: tcp
