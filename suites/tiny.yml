# The tiny models, on a CPU:
#
#   python -m omni_sm_serve.tiny models
#   OMNI_SM_CPU=true omni-sm-serve smoke suites/tiny.yml --models models
#
# Their weights are random, so this shows that requests arrive and that media comes back, and nothing of quality.
# The thresholds are not measurements: they are loose enough for a busy machine, and only catch a hang.

smoke-test:
  cpu:
    - name: image
      extra_args: --enable-lora
      route: /v1/images/generations
      test_request: {prompt: a lighthouse, size: 96x64, num_inference_steps: 2}
      validate: json_field:data[0].b64_json

    - name: image-adapter
      s3_model: image
      extra_args: --enable-lora
      route: /v1/images/generations
      test_request: {prompt: a lighthouse, size: 96x64, num_inference_steps: 2, lora: ink}
      validate: json_field:data[0].b64_json

    - name: image-by-chat
      s3_model: image
      extra_args: --enable-lora
      route: /v1/chat/completions
      test_request:
        messages: [{role: user, content: a lighthouse}]
        extra_body: {width: 96, height: 64, num_inference_steps: 2}
      validate: json_field:choices[0].message.content[0].image_url.url

    - name: video-form
      s3_model: video
      route: /v1/videos/sync
      content_type: multipart/form-data
      test_request: prompt=waves&size=96x64&num_frames=9&num_inference_steps=2
      validate: binary_size_gt:500

    - name: video-json
      s3_model: video
      route: /v1/videos/sync
      test_request: {prompt: waves, size: 96x64, num_frames: 9, num_inference_steps: 2}
      validate: binary_size_gt:500

    - name: video-job
      s3_model: video
      route: /v1/videos
      content_type: multipart/form-data
      test_request: prompt=waves&size=96x64&num_frames=9&num_inference_steps=2
      validate: json_field:id

    - name: image-to-video
      route: /v1/videos/sync
      content_type: multipart/form-data
      test_request: prompt=waves&image_s3=fixtures/gradient.png&size=96x64&num_frames=9&num_inference_steps=2
      validate: binary_size_gt:500

    - name: speech
      extra_args: --deploy-config $MODEL_DIR/deploy.yaml
      route: /v1/audio/speech
      test_request: {input: The ferry leaves at noon.}
      validate: binary_size_gt:4000

    - name: speech-cloned
      s3_model: speech
      extra_args: --deploy-config $MODEL_DIR/deploy.yaml
      route: /v1/audio/speech
      test_request: {input: The ferry leaves at noon., ref_audio_s3: fixtures/tone.wav, ref_text: A steady hum.}
      validate: binary_size_gt:4000

    - name: audio
      route: /v1/audio/generate
      test_request: {input: rain on a roof, audio_length: 1.0, num_inference_steps: 2}
      validate: binary_size_gt:100000

    - name: tts
      extra_args: --deploy-config $MODEL_DIR/deploy.yaml
      route: /v1/audio/speech
      test_request: {input: The ferry leaves at noon., voice: ryan, language: English}
      validate: binary_size_gt:4000

    - name: tts-base
      extra_args: --deploy-config $MODEL_DIR/deploy.yaml
      route: /v1/audio/speech
      test_request: {input: The ferry leaves at noon., ref_audio_s3: fixtures/tone.wav, ref_text: A steady hum., seed: 3}
      validate: binary_size_gt:4000

    - name: omni
      extra_args: --deploy-config $MODEL_DIR/deploy.yaml
      route: /v1/chat/completions
      test_request:
        messages: [{role: user, content: Name three kinds of boat.}]
        modalities: [text, audio]
      validate: json_field:choices[1].message.audio.data

    - name: video-pair
      route: /v1/videos/sync
      test_request: {prompt: waves, size: 96x64, num_frames: 9, num_inference_steps: 2}
      validate: binary_size_gt:500

    - name: vace
      extra_args: --dtype float32
      route: /v1/videos/sync
      test_request: {prompt: waves, size: 96x64, num_frames: 9, num_inference_steps: 2}
      validate: binary_size_gt:500

    - name: ernie
      extra_args: --dtype float32
      route: /v1/images/generations
      test_request: {prompt: a lighthouse, size: 96x64, num_inference_steps: 2}
      validate: json_field:data[0].b64_json

    - name: qwen-image
      extra_args: --dtype float32
      route: /v1/images/generations
      test_request: {prompt: a lighthouse, size: 96x64, num_inference_steps: 2}
      validate: json_field:data[0].b64_json

    - name: qwen-image-edit
      extra_args: --dtype float32
      route: /v1/images/edits
      test_request:
        prompt: add a lighthouse
        image: &blank data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAGAAAABAAQAAAADNT0+jAAAAFklEQVR42mP8z4AATAyjnFHOKIcEDgAPPQF/QJF4kwAAAABJRU5ErkJggg==
        size: 96x64
        num_inference_steps: 2
      validate: json_field:data[0].b64_json

    - name: z-image
      extra_args: --dtype float32
      route: /v1/images/generations
      test_request: {prompt: a lighthouse, size: 96x64, num_inference_steps: 2}
      validate: json_field:data[0].b64_json

    - name: bagel
      extra_args: --deploy-config $MODEL_DIR/deploy.yaml
      route: /v1/chat/completions
      test_request:
        messages: [{role: user, content: a lighthouse}]
        modalities: [image]
        extra_body: {width: 96, height: 64, num_inference_steps: 2}
      validate: json_field:choices[0].message.content[0].image_url.url

    - name: cosyvoice3
      extra_args: --trust-remote-code --deploy-config $MODEL_DIR/deploy.yaml
      route: /v1/audio/speech
      test_request: {input: The ferry leaves at noon., ref_audio_s3: fixtures/tone.wav, ref_text: A steady hum.}
      validate: binary_size_gt:4000

benchmark:
  cpu:
    - name: image
      benchmark_type: image
      benchmark_config:
        concurrency: 2
        num_prompts: 4
        size: 96x64
        num_inference_steps: 2
        min_images_per_s: 0.01
        max_p95_e2e_ms: 120000

    # A diffusion model answers chat with one image, so there are no tokens to time or to count.
    - name: image-by-chat
      s3_model: image
      benchmark_type: chat
      benchmark_config:
        num_prompts: 2
        extra_body: {width: 96, height: 64, num_inference_steps: 2}
        min_rps: 0.01

    - name: video
      benchmark_type: video
      benchmark_config:
        num_prompts: 2
        size: 96x64
        num_frames: 9
        num_inference_steps: 2
        min_videos_per_s: 0.01

    - name: image-to-video
      benchmark_type: video
      route: /v1/videos/sync
      benchmark_config:
        num_prompts: 2
        image_s3: fixtures/gradient.png
        size: 96x64
        num_frames: 9
        num_inference_steps: 2
        min_videos_per_s: 0.01

    - name: speech
      extra_args: --deploy-config $MODEL_DIR/deploy.yaml
      benchmark_type: tts
      benchmark_config: {concurrency: 2, num_prompts: 2, min_audio_rtf_mult: 0.01}

    - name: speech-cloned
      s3_model: speech
      extra_args: --deploy-config $MODEL_DIR/deploy.yaml
      benchmark_type: tts-base
      benchmark_config:
        num_prompts: 2
        ref_audio_s3: fixtures/tone.wav
        ref_text: A steady hum.
        min_audio_rtf_mult: 0.01

    - name: audio
      benchmark_type: audio-generate
      benchmark_config: {num_prompts: 2, audio_length: 1.0, num_inference_steps: 2, min_audio_rtf_mult: 0.01}

    - name: tts
      extra_args: --deploy-config $MODEL_DIR/deploy.yaml
      benchmark_type: tts
      benchmark_config: {concurrency: 2, num_prompts: 4, voice: ryan, min_audio_rtf_mult: 0.01}

    - name: tts-base
      extra_args: --deploy-config $MODEL_DIR/deploy.yaml
      benchmark_type: tts-base
      benchmark_config:
        {num_prompts: 2, seed: 3, ref_audio_s3: fixtures/tone.wav, ref_text: A steady hum., min_audio_rtf_mult: 0.01}

    - name: omni
      extra_args: --deploy-config $MODEL_DIR/deploy.yaml
      benchmark_type: chat
      benchmark_config: {concurrency: 2, num_prompts: 4, modalities: [text], max_tokens: 8, min_output_tps: 0.01}

    - name: video-pair
      benchmark_type: video
      benchmark_config: {num_prompts: 2, size: 96x64, num_frames: 9, num_inference_steps: 2, min_videos_per_s: 0.01}

    - name: vace
      extra_args: --dtype float32
      benchmark_type: video
      benchmark_config: {num_prompts: 2, size: 96x64, num_frames: 9, num_inference_steps: 2, min_videos_per_s: 0.01}

    - name: ernie
      extra_args: --dtype float32
      benchmark_type: image
      benchmark_config: {num_prompts: 2, size: 96x64, num_inference_steps: 2, min_images_per_s: 0.01}

    - name: qwen-image
      extra_args: --dtype float32
      benchmark_type: image
      benchmark_config: {num_prompts: 2, size: 96x64, num_inference_steps: 2, min_images_per_s: 0.01}

    - name: qwen-image-edit
      extra_args: --dtype float32
      benchmark_type: chat
      benchmark_config:
        num_prompts: 2
        messages: [{role: user, content: [{type: text, text: add a boat}, {type: image_url, image_url: {url: *blank}}]}]
        extra_body: {width: 96, height: 64, num_inference_steps: 2}
        min_rps: 0.01

    - name: z-image
      extra_args: --dtype float32
      benchmark_type: image
      benchmark_config: {num_prompts: 2, size: 96x64, num_inference_steps: 2, min_images_per_s: 0.01}

    - name: bagel
      extra_args: --deploy-config $MODEL_DIR/deploy.yaml
      benchmark_type: image
      benchmark_config: {num_prompts: 2, size: 96x64, num_inference_steps: 2, min_images_per_s: 0.01}

    - name: cosyvoice3
      extra_args: --trust-remote-code --deploy-config $MODEL_DIR/deploy.yaml
      benchmark_type: tts-base
      benchmark_config: {num_prompts: 2, ref_audio_s3: fixtures/tone.wav, ref_text: A steady hum., min_audio_rtf_mult: 0.01}
