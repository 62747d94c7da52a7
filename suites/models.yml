# Trained models, on GPUs:
#
#   omni-sm-serve smoke suites/models.yml --models /models
#
# No entry here has been run against trained weights. The benchmarks therefore set no thresholds: they report their
# figures, and fail only when a request does. Run them once on your hardware, and add thresholds from what you see.
#
# You supply a folder under --models for each `s3_model` (or `name`, where there is none), and
#   fixtures/voice.wav                 a recording of the sentence in `ref_text`, word for word
#   sd3.5-medium/adapters/style/       a PEFT adapter for that model

smoke-test:
  one-gpu:
    - name: qwen3-tts-customvoice
      route: /v1/audio/speech
      test_request: {input: The next ferry leaves at half past nine., voice: ryan, language: English}
      validate: binary_size_gt:24000

    - name: qwen3-tts-base
      route: /v1/audio/speech
      test_request:
        input: The next ferry leaves at half past nine.
        task_type: Base
        language: English
        ref_audio_s3: &voice fixtures/voice.wav
        ref_text: &transcript Every morning the baker opens her shutters and waves to the boats in the harbour.
      validate: binary_size_gt:24000

    - name: cosyvoice3
      extra_args: --trust-remote-code
      route: /v1/audio/speech
      test_request: {input: The next ferry leaves at half past nine., ref_audio_s3: *voice, ref_text: *transcript}
      validate: binary_size_gt:24000

    - name: flux2-klein
      route: /v1/images/generations
      test_request: {prompt: a lighthouse at dusk, size: 768x768, num_inference_steps: 4, seed: 1}
      validate: json_field:data[0].b64_json

    - name: ernie-image-turbo
      route: /v1/images/generations
      test_request: {prompt: a lighthouse at dusk, size: 768x768, num_inference_steps: 8, seed: 1}
      validate: json_field:data[0].b64_json

    - name: sd3.5-medium
      extra_args: --enable-lora
      route: /v1/images/generations
      test_request: {prompt: a lighthouse at dusk, size: 768x768, num_inference_steps: 20, seed: 1}
      validate: json_field:data[0].b64_json

    - name: sd3.5-medium-adapter
      s3_model: sd3.5-medium
      extra_args: --enable-lora
      route: /v1/images/generations
      test_request: {prompt: a lighthouse at dusk, size: 768x768, num_inference_steps: 20, seed: 1, lora: style}
      validate: json_field:data[0].b64_json

    - name: wan2.1-t2v
      route: /v1/videos/sync
      test_request: {prompt: waves against a pier, size: 832x480, num_frames: 9, num_inference_steps: 6, seed: 1}
      validate: binary_size_gt:4000

    - name: wan2.1-t2v-job
      s3_model: wan2.1-t2v
      route: /v1/videos
      content_type: multipart/form-data
      test_request: {prompt: waves against a pier, size: 832x480, num_frames: 9, num_inference_steps: 6, seed: 1}
      validate: json_field:id

    - name: wan2.1-vace
      route: /v1/videos/sync
      test_request: {prompt: waves against a pier, size: 832x480, num_frames: 9, num_inference_steps: 6, seed: 1}
      validate: binary_size_gt:4000

    - name: stable-audio-open
      extra_args: --trust-remote-code
      route: /v1/audio/generate
      test_request: {input: rain on a tin roof, audio_length: 4.0, num_inference_steps: 30, seed: 1}
      validate: binary_size_gt:300000

  large:
    - name: wan2.2-i2v
      extra_args: --enable-cpu-offload
      route: /v1/videos/sync
      content_type: multipart/form-data
      test_request:
        prompt: the colours ripple like water
        image_s3: fixtures/gradient.png
        size: 832x480
        num_frames: 9
        num_inference_steps: 6
        seed: 1
      validate: binary_size_gt:4000

    - name: bagel
      route: /v1/chat/completions
      test_request:
        messages: [{role: user, content: a lighthouse at dusk}]
        modalities: [image]
        extra_body: {width: 768, height: 768, num_inference_steps: 10, seed: 1}
      validate: json_field:choices[0].message.content[0].image_url.url

    - name: qwen2.5-omni-text
      s3_model: qwen2.5-omni
      route: /v1/chat/completions
      test_request:
        messages: [{role: user, content: Name three kinds of boat.}]
        modalities: [text]
        max_tokens: 48
      validate: json_field:choices[0].message.content

    # The first choice holds the text, and the second the speech.
    - name: qwen2.5-omni-speech
      s3_model: qwen2.5-omni
      route: /v1/chat/completions
      test_request:
        messages: [{role: user, content: Name three kinds of boat.}]
        modalities: [text, audio]
      validate: json_field:choices[1].message.audio.data

benchmark:
  one-gpu:
    - name: qwen3-tts-customvoice
      benchmark_type: tts
      benchmark_config: {concurrency: 8, num_prompts: 40, voice: ryan, language: English}

    - name: qwen3-tts-base
      benchmark_type: tts-base
      benchmark_config:
        {concurrency: 8, num_prompts: 40, task_type: Base, language: English, ref_audio_s3: *voice, ref_text: *transcript}

    - name: cosyvoice3
      extra_args: --trust-remote-code
      benchmark_type: tts-base
      benchmark_config: {concurrency: 2, num_prompts: 24, ref_audio_s3: *voice, ref_text: *transcript}

    - name: flux2-klein
      benchmark_type: image
      benchmark_config: {concurrency: 2, num_prompts: 20, size: 768x768, num_inference_steps: 4}

    - name: ernie-image-turbo
      benchmark_type: image
      benchmark_config: {concurrency: 2, num_prompts: 20, size: 768x768, num_inference_steps: 8}

    - name: sd3.5-medium
      extra_args: --enable-lora
      benchmark_type: image
      benchmark_config: {concurrency: 2, num_prompts: 20, size: 768x768, num_inference_steps: 20}

    - name: sd3.5-medium-adapter
      s3_model: sd3.5-medium
      extra_args: --enable-lora
      benchmark_type: image
      benchmark_config: {concurrency: 2, num_prompts: 20, size: 768x768, num_inference_steps: 20, lora: style}

    - name: wan2.1-t2v
      benchmark_type: video
      benchmark_config: {num_prompts: 10, size: 832x480, num_frames: 9, num_inference_steps: 6}

    - name: wan2.1-vace
      benchmark_type: video
      benchmark_config: {num_prompts: 10, size: 832x480, num_frames: 9, num_inference_steps: 6}

    - name: stable-audio-open
      extra_args: --trust-remote-code
      benchmark_type: audio-generate
      benchmark_config: {num_prompts: 10, audio_length: 4.0, num_inference_steps: 30}

  large:
    - name: wan2.2-i2v
      extra_args: --enable-cpu-offload
      benchmark_type: video
      benchmark_config:
        {num_prompts: 4, image_s3: fixtures/gradient.png, size: 832x480, num_frames: 9, num_inference_steps: 6}

    - name: bagel
      benchmark_type: image
      benchmark_config: {num_prompts: 10, size: 768x768, num_inference_steps: 10}

    - name: qwen2.5-omni-text
      s3_model: qwen2.5-omni
      benchmark_type: chat
      benchmark_config: {concurrency: 4, num_prompts: 40, modalities: [text], max_tokens: 200, ignore_eos: true}
