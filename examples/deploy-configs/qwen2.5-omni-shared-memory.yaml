# Qwen2.5-Omni on one host with three GPUs, one for each stage. See docs/multi-stage.md.
# The two other files in this folder inherit from this one and change only the connectors.
async_chunk: false # this model hands on whole results

connectors:
  link:
    name: SharedMemoryConnector

stages:
  - stage_id: 0 # thinker: any input to text
    devices: "0"
    gpu_memory_utilization: 0.85
    max_num_seqs: 1
    max_num_batched_tokens: 32768
    enforce_eager: true
    enable_prefix_caching: false
    mm_processor_cache_gb: 0
    default_sampling_params: {temperature: 0.0, repetition_penalty: 1.1, max_tokens: 2048}
    output_connectors: {to_stage_1: link}

  - stage_id: 1 # talker: text to speech tokens
    devices: "1"
    gpu_memory_utilization: 0.85
    max_num_seqs: 1
    max_num_batched_tokens: 32768
    enforce_eager: true
    enable_prefix_caching: false
    default_sampling_params: {temperature: 0.9, top_p: 0.8, top_k: 40, repetition_penalty: 1.05, max_tokens: 2048}
    input_connectors: {from_stage_0: link}
    output_connectors: {to_stage_2: link}

  - stage_id: 2 # code2wav: speech tokens to sound
    devices: "2"
    gpu_memory_utilization: 0.5
    max_num_seqs: 1
    max_num_batched_tokens: 32768
    enforce_eager: true
    enable_prefix_caching: false
    enable_flashinfer_autotune: false
    async_scheduling: false
    default_sampling_params: {temperature: 0.0, max_tokens: 2048}
    input_connectors: {from_stage_1: link}
