# Written by `scripts/snapshot f8bf6f9`. Do not edit.
exports:
  omni_sm_serve.FORM_DATA_ROUTES:
    kind: frozenset
    value: [/v1/audio/voices, /v1/images/edits, /v1/videos, /v1/videos/sync]
  omni_sm_serve.SageMakerMiddleware:
    kind: class
    by position: [app]
    by name: [app]
    required: [app]
    defaults: {}
    attributes: []
    methods:
      __call__:
        kind: async function
        by position: [scope, receive, send]
        by name: [scope, receive, send]
        required: [scope, receive, send]
        defaults: {}
  omni_sm_serve.WS_ALLOWED_PATHS:
    kind: frozenset
    value: [/v1/audio/speech/stream, /v1/duplex, /v1/realtime, /v1/realtime/robot/openpi, /v1/realtime/video,
      /v1/video/chat/stream]
  omni_sm_serve.aws.Client:
    kind: class
    by position: [target]
    by name: [target, region, timeout, api_key, component]
    required: [target]
    defaults:
      region: null
      timeout: 3600
      api_key: null
      component: null
    attributes: []
    methods:
      connect:
        kind: function
        by position: [route]
        by name: [route]
        required: [route]
        defaults: {}
      converse:
        kind: function
        by position: [route, messages]
        by name: [route, messages, on_text]
        required: [route, messages]
        defaults:
          on_text: null
      invoke:
        kind: function
        by position: [route, body]
        by name: [route, body, attributes]
        required: [route]
        defaults:
          body: null
          attributes: ''
      invoke_async:
        kind: function
        by position: [route, body]
        by name: [route, body, attributes, s3_input, on_progress]
        required: [route]
        defaults:
          body: null
          attributes: ''
          s3_input: null
          on_progress: null
      invoke_stream:
        kind: function
        by position: [route, body]
        by name: [route, body, attributes, on_text]
        required: [route]
        defaults:
          body: null
          attributes: ''
          on_text: null
      open_stream:
        kind: function
        by position: [request]
        by name: [request]
        required: [request]
        defaults: {}
      resume:
        kind: function
        by position: [token]
        by name: [token]
        required: [token]
        defaults: {}
      send:
        kind: function
        by position: [request]
        by name: [request]
        required: [request]
        defaults: {}
      send_async:
        kind: function
        by position: [request]
        by name: [request, s3_input, on_progress]
        required: [request]
        defaults:
          s3_input: null
          on_progress: null
      submit:
        kind: function
        by position: [route, body]
        by name: [route, body, attributes, s3_input]
        required: [route]
        defaults:
          body: null
          attributes: ''
          s3_input: null
  omni_sm_serve.aws.Deployment:
    kind: class
    by position: []
    by name: [name, image, role, instance_types, model, model_data, async_output, concurrency, instance_count,
      startup_timeout, environment, subnets, security_groups, tags, kms_key, network_isolation, sns_topic,
      min_instances, max_instances]
    required: [name, image, role, instance_types]
    defaults:
      model: null
      model_data: null
      async_output: null
      concurrency: null
      instance_count: 1
      startup_timeout: 3600
      environment: '{}'
      subnets: ()
      security_groups: ()
      tags: '{}'
      kms_key: null
      network_isolation: false
      sns_topic: null
      min_instances: null
      max_instances: null
    attributes: [name, image, role, instance_types, model, model_data, async_output, concurrency, instance_count,
      startup_timeout, environment, subnets, security_groups, tags, kms_key, network_isolation, sns_topic,
      min_instances, max_instances]
    methods:
      requests:
        kind: function
        by position: []
        by name: []
        required: []
        defaults: {}
      warnings:
        kind: function
        by position: []
        by name: []
        required: []
        defaults: {}
  omni_sm_serve.aws.Media:
    kind: class
    by position: [content_type, data]
    by name: [content_type, data]
    required: [content_type, data]
    defaults: {}
    attributes: [content_type, data, suffix]
    methods: {}
  omni_sm_serve.aws.Reply:
    kind: class
    by position: [content_type, body, custom_attributes]
    by name: [content_type, body, custom_attributes]
    required: [content_type, body]
    defaults:
      custom_attributes: ''
    attributes: [content_type, body, custom_attributes]
    methods: {}
  omni_sm_serve.aws.Request:
    kind: class
    by position: [route, body, content_type, attributes]
    by name: [route, body, content_type, attributes]
    required: [route]
    defaults:
      body: b''
      content_type: application/json
      attributes: ''
    attributes: [route, body, content_type, attributes, custom_attributes]
    methods: {}
  omni_sm_serve.aws.Result:
    kind: class
    by position: [media, text, documents, failures, ignored]
    by name: [media, text, documents, failures, ignored]
    required: []
    defaults:
      media: ()
      text: ''
      documents: ()
      failures: ()
      ignored: ()
    attributes: [media, text, documents, failures, ignored]
    methods:
      save:
        kind: function
        by position: [path]
        by name: [path]
        required: [path]
        defaults: {}
  omni_sm_serve.aws.Socket:
    kind: class
    by position: []
    by name: []
    required: []
    defaults: {}
    attributes: []
    methods:
      receive:
        kind: function
        by position: []
        by name: []
        required: []
        defaults: {}
      send:
        kind: function
        by position: [frame]
        by name: [frame]
        required: [frame]
        defaults: {}
  omni_sm_serve.aws.Stream:
    kind: class
    by position: [content_type, chunks, custom_attributes]
    by name: [content_type, chunks, custom_attributes]
    required: [content_type, chunks]
    defaults:
      custom_attributes: ''
    attributes: [content_type, chunks, custom_attributes]
    methods:
      __iter__:
        kind: function
        by position: []
        by name: []
        required: []
        defaults: {}
  omni_sm_serve.aws.Submission:
    kind: class
    by position: [receipt, timeout]
    by name: [receipt, timeout]
    required: [receipt, timeout]
    defaults: {}
    attributes: [id, location, token]
    methods:
      result:
        kind: function
        by position: []
        by name: [on_progress]
        required: []
        defaults:
          on_progress: null
      status:
        kind: function
        by position: []
        by name: []
        required: []
        defaults: {}
  omni_sm_serve.aws.delete:
    kind: function
    by position: [name]
    by name: [name, region, on_progress]
    required: [name]
    defaults:
      region: null
      on_progress: null
  omni_sm_serve.aws.deploy:
    kind: function
    by position: [deployment]
    by name: [deployment, region, on_progress]
    required: [deployment]
    defaults:
      region: null
      on_progress: null
  omni_sm_serve.aws.update:
    kind: function
    by position: [deployment]
    by name: [deployment, keep_instance_count, region, on_progress]
    required: [deployment]
    defaults:
      keep_instance_count: true
      region: null
      on_progress: null
  omni_sm_serve.engine.reporter.ProfileReporter:
    kind: class
    by position: [app]
    by name: [app]
    required: [app]
    defaults: {}
    attributes: []
    methods:
      __call__:
        kind: async function
        by position: [scope, receive, send]
        by name: [scope, receive, send]
        required: [scope, receive, send]
        defaults: {}
commands:
  omni-sm-serve:
    by position: []
    required: []
    takes:
      --version: nothing
    defaults:
      --version: false
  omni-sm-serve serve:
    by position: []
    required: []
    takes: {}
    defaults: {}
  omni-sm-serve demo:
    by position: [modality]
    required: []
    takes:
      modality: [image, video, speech, audio, tts]
      --model: a value
      --out: a value
      --port: a value
      --stay: nothing
    defaults:
      modality: image
      --model: null
      --out: demo-output
      --port: null
      --stay: false
  omni-sm-serve doctor:
    by position: []
    required: []
    takes: {}
    defaults: {}
  omni-sm-serve local:
    by position: []
    required: []
    takes:
      --container: a value
      --port: a value
      --bidi-port: a value
      --async-output: a value
      --payload-limit: a value
      --timeout: a value
      --stream-timeout: a value
      --bidi-timeout: a value
    defaults:
      --container: http://127.0.0.1:8080
      --port: 8090
      --bidi-port: 0
      --async-output: null
      --payload-limit: 6291456
      --timeout: 60
      --stream-timeout: 480
      --bidi-timeout: 1800
  omni-sm-serve invoke:
    by position: [target, route, fields]
    required: [target, route]
    takes:
      target: a value
      route: a value
      fields: values
      --mode: [realtime, stream, async, bidi]
      --body: a value
      --attributes: a value
      --out: a value
      --json: nothing
      --s3-input: a value
      --timeout: a value
      --region: a value
      --api-key: a value
      --component: a value
    defaults:
      fields: null
      --mode: null
      --body: null
      --attributes: ''
      --out: null
      --json: false
      --s3-input: null
      --timeout: 3600
      --region: null
      --api-key: null
      --component: null
  omni-sm-serve batch:
    by position: [target, route, file]
    required: [target, route, file, --out]
    takes:
      target: a value
      route: a value
      file: a value
      --out: a value
      --concurrency: a value
      --mode: [realtime, async]
      --attributes: a value
      --s3-input: a value
      --timeout: a value
      --region: a value
      --api-key: a value
      --component: a value
    defaults:
      --concurrency: 4
      --mode: realtime
      --attributes: ''
      --s3-input: null
      --timeout: 3600
      --region: null
      --api-key: null
      --component: null
  omni-sm-serve proxy:
    by position: [target]
    required: [target]
    takes:
      target: a value
      --port: a value
      --mode: [realtime, async]
      --s3-input: a value
      --timeout: a value
      --region: a value
      --api-key: a value
      --component: a value
    defaults:
      --port: 8000
      --mode: realtime
      --s3-input: null
      --timeout: 3600
      --region: null
      --api-key: null
      --component: null
  omni-sm-serve deploy:
    by position: [name]
    required: [name, --image, --role, --instance-type]
    takes:
      name: a value
      --image: a value
      --role: a value
      --instance-type: values
      --model: a value
      --model-data: a value
      --async-output: a value
      --concurrency: a value
      --instance-count: a value
      --min-instances: a value
      --max-instances: a value
      --subnet: values
      --security-group: values
      --network-isolation: nothing
      --kms-key: a value
      --tag: values
      --sns-topic: a value
      --update: nothing
      --startup-timeout: a value
      --env: values
      --region: a value
      --dry-run: nothing
    defaults:
      --model: null
      --model-data: null
      --async-output: null
      --concurrency: null
      --instance-count: 1
      --min-instances: null
      --max-instances: null
      --subnet: null
      --security-group: null
      --network-isolation: false
      --kms-key: null
      --tag: null
      --sns-topic: null
      --update: false
      --startup-timeout: 3600
      --env: null
      --region: null
      --dry-run: false
  omni-sm-serve status:
    by position: [name]
    required: [name]
    takes:
      name: a value
      --region: a value
    defaults:
      --region: null
  omni-sm-serve logs:
    by position: [name]
    required: [name]
    takes:
      name: a value
      --follow: nothing
      -f: nothing
      --minutes: a value
      --region: a value
    defaults:
      --follow: false
      --minutes: 60
      --region: null
  omni-sm-serve delete:
    by position: [name]
    required: [name]
    takes:
      name: a value
      --region: a value
    defaults:
      --region: null
  omni-sm-serve smoke:
    by position: [file]
    required: [file]
    takes:
      file: a value
      --url: a value
      --endpoint: a value
      --models: a value
      --only: values
      --list: nothing
      --json: nothing
      --region: a value
      --timeout: a value
    defaults:
      --url: null
      --endpoint: null
      --models: null
      --only: null
      --list: false
      --json: false
      --region: null
      --timeout: 900.0
  omni-sm-serve bench:
    by position: [file]
    required: [file]
    takes:
      file: a value
      --url: a value
      --endpoint: a value
      --models: a value
      --only: values
      --list: nothing
      --json: nothing
      --region: a value
      --timeout: a value
    defaults:
      --url: null
      --endpoint: null
      --models: null
      --only: null
      --list: false
      --json: false
      --region: null
      --timeout: 900.0
  python -m omni_sm_serve.tiny:
    by position: [dir, name]
    required: [dir]
    models: [image, klein, edit, video, image-to-video, speech, audio, tts, tts-base, omni, text]
settings:
  HF_MODEL_ID: null
  OMNI_SM_CPU: false
  OMNI_SM_CUDA_GRAPHS: auto
  OMNI_SM_DEFAULT_ROUTE: null
  OMNI_SM_EXTRA_ROUTES: []
  OMNI_SM_FUSE_LORA: true
  OMNI_SM_GUARD_STAGES: true
  OMNI_SM_LORA_DIRS: []
  OMNI_SM_MAX_BODY_MB: 100
  OMNI_SM_MAX_CONCURRENCY: null
  OMNI_SM_MAX_FRAMES: 2000
  OMNI_SM_MAX_OUTPUTS: 64
  OMNI_SM_MAX_QUEUE: 256
  OMNI_SM_MAX_STEPS: 1000
  OMNI_SM_MODEL_DIR: /opt/ml/model
  OMNI_SM_REQUEST_TIMEOUT: null
  OMNI_SM_S3_PREFIXES: []
  OMNI_SM_SOCKET_IDLE_TIMEOUT: 300
  OMNI_SM_STALL_TIMEOUT: 900
  OMNI_SM_STORE: null
  OMNI_SM_UPSTREAM: http://127.0.0.1:8091
  OMNI_SM_WARMUP: null
  OMNI_SM_WS_ALLOWED_PATHS: null
  SAGEMAKER_BATCH: false
  SAGEMAKER_BIND_TO_PORT: 8080
  SAGEMAKER_MAX_CONCURRENT_TRANSFORMS: null
  SAGEMAKER_MAX_PAYLOAD_IN_MB: null
  SM_VLLM_ALLOWED_LOCAL_MEDIA_PATH: null
  SM_VLLM_ALLOWED_MEDIA_DOMAINS: []
  SM_VLLM_API_KEY: []
  SM_VLLM_ENABLE_LORA: false
  SM_VLLM_HEADLESS: false
  SM_VLLM_HOST: 0.0.0.0
  SM_VLLM_LORA_BACKEND: peft
  SM_VLLM_LORA_MODULES: {}
  SM_VLLM_LORA_PATH: []
  SM_VLLM_LORA_SCALE: 1.0
  SM_VLLM_MAX_LORAS: 1
  SM_VLLM_MODEL: null
  SM_VLLM_PORT: 8080
  VLLM_API_KEY: []
  VLLM_MEDIA_URL_ALLOW_REDIRECTS: null
  VLLM_OMNI_SERVER_STORAGE__FILE_TTL: null
  VLLM_OMNI_SERVER_STORAGE__PATH: null
  VLLM_OMNI_STORAGE_PATH: null
routes:
  /adapters: [POST]
  /adapters/{name}: [DELETE]
  /detokenize: [POST]
  /health: [GET]
  /invocations: [POST]
  /load: [GET]
  /metrics: [GET]
  /ping: [GET, POST]
  /tokenize: [POST]
  /v1/audio/generate: [POST]
  /v1/audio/speech: [POST]
  /v1/audio/speech/batch: [POST]
  /v1/audio/speech/stream: [WebSocket]
  /v1/audio/voices: [GET, POST]
  /v1/audio/voices/{name}: [DELETE]
  /v1/chat/completions: [POST]
  /v1/chat/completions/batch: [POST]
  /v1/completions: [POST]
  /v1/duplex: [WebSocket]
  /v1/images/edits: [POST]
  /v1/images/generations: [POST]
  /v1/messages: [POST]
  /v1/messages/count_tokens: [POST]
  /v1/models: [GET]
  /v1/realtime: [WebSocket]
  /v1/realtime/robot/openpi: [WebSocket]
  /v1/realtime/sessions: [POST]
  /v1/realtime/sessions/{session_id}/close: [POST]
  /v1/realtime/sessions/{session_id}/reset: [POST]
  /v1/realtime/sessions/{session_id}/status: [GET]
  /v1/realtime/sessions/{session_id}/step: [POST]
  /v1/realtime/video: [WebSocket]
  /v1/responses: [POST]
  /v1/responses/{response_id}: [GET]
  /v1/responses/{response_id}/cancel: [POST]
  /v1/video/chat/stream: [WebSocket]
  /v1/videos: [GET, POST]
  /v1/videos/sync: [POST]
  /v1/videos/{video_id}: [GET, DELETE]
  /v1/videos/{video_id}/content: [GET]
  /version: [GET]
log fields:
  request:
    time: string
    level: string
    message: string
    id: string
    method: string
    route: string
    adapter: string
    status: number
    queue_ms: number
    engine_ms: number
    total_ms: number
    bytes_in: number
    bytes_out: number
    ignored_fields: list
    error: string
  other lines:
    time: string
    level: string
    message: string
    phase: string
    engine.version: string
    engine.kind: string
    engine.main_route: string
    engine.needs_image: boolean
    engine.mixed_references: boolean
    engine.batch_size: number
    engine.replicas: number
    engine.lora_backend: string
    engine.lora_scale: number
    engine.lora_way: string
    engine.lora_way_reason: string
    engine.stages: number
    engine.takes_named_adapters: boolean
    engine.abilities.rounds_size: boolean
    engine.abilities.chooses_length: boolean
    engine.abilities.takes_chat: boolean
    engine.abilities.stops_renders: boolean
    engine.abilities.chat_fields: list
    adapters: list
    warmup_seconds: number
metrics:
  omni_sm_requests_total:
    type: counter
    labels: [route, status]
  omni_sm_request_duration_seconds_bucket:
    type: histogram
    labels: [le, route, status]
  omni_sm_request_duration_seconds_count:
    type: histogram
    labels: [route, status]
  omni_sm_request_duration_seconds_sum:
    type: histogram
    labels: [route, status]
  omni_sm_sockets_closed_total:
    type: counter
    labels: [code, route]
  omni_sm_queue_wait_seconds_bucket:
    type: histogram
    labels: [le]
  omni_sm_queue_wait_seconds_count:
    type: histogram
    labels: []
  omni_sm_queue_wait_seconds_sum:
    type: histogram
    labels: []
  omni_sm_adapter_switches_total:
    type: counter
    labels: []
  omni_sm_engine_restarts_total:
    type: counter
    labels: []
  omni_sm_log_lines_dropped_total:
    type: counter
    labels: []
  omni_sm_open_sockets:
    type: gauge
    labels: []
  omni_sm_ready:
    type: gauge
    labels: []
  omni_sm_queue_depth:
    type: gauge
    labels: []
  omni_sm_queue_bytes:
    type: gauge
    labels: []
  omni_sm_admitted_requests:
    type: gauge
    labels: []
