# Qwen2.5-Omni through MoRI, between the AMD GPUs of one host. Read the limit in docs/multi-stage.md first.
# Needs a ROCm base image with MoRI. Keep the base file beside this one.
base_config: qwen2.5-omni-shared-memory.yaml

connectors:
  link:
    name: MoriTransferEngineConnector
    extra:
      backend_type: xgmi
      memory_pool_device: cuda # torch's name for an AMD GPU too; xgmi cannot use host memory
      memory_pool_size: 1073741824
      host: 127.0.0.1
      zmq_port: 50061
      sender_host: 127.0.0.1
      sender_zmq_port: 50061
  second_link:
    name: MoriTransferEngineConnector
    extra:
      backend_type: xgmi
      memory_pool_device: cuda
      memory_pool_size: 1073741824
      host: 127.0.0.1
      zmq_port: 50062
      sender_host: 127.0.0.1
      sender_zmq_port: 50062

stages:
  - stage_id: 1
    output_connectors: {to_stage_2: second_link}
  - stage_id: 2
    input_connectors: {from_stage_1: second_link}
