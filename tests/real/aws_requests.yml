# The requests with which AWS tests its image, for each model of suites/models.yml. They have AWS's routes, encodings,
# fields, numbers and rules, and our own words and files. `name` is the model there, and `s3_model` the tiny one.

smoke-test:
  cpu:
    - name: qwen3-tts-customvoice
      s3_model: tts
      route: /v1/audio/speech
      test_request: {input: The ferry leaves at noon., voice: vivian, language: English}
      validate: binary_size_gt:1000

    - name: qwen3-tts-base
      s3_model: tts-base
      route: /v1/audio/speech
      test_request:
        input: The ferry leaves at noon.
        ref_audio_s3: &voice ../../suites/fixtures/tone.wav
        ref_text: A steady hum.
        language: English
      validate: binary_size_gt:1000

    - name: cosyvoice3
      route: /v1/audio/speech
      test_request:
        {input: The ferry leaves at noon., ref_audio_s3: *voice, ref_text: 渡轮中午开。, response_format: wav, stream: false}
      validate: binary_size_gt:1000

    - name: flux2-klein
      s3_model: klein
      <<: &image
        route: /v1/images/generations
        test_request: {prompt: a lighthouse at dusk, size: 512x512, n: 1}
        validate: json_field:data[0].b64_json

    - {name: ernie-image-turbo, s3_model: ernie, <<: *image}

    # AWS has no test of this model.
    - {name: sd3.5-medium, s3_model: image, <<: *image}

    - name: wan2.1-t2v
      s3_model: video
      <<: &video
        route: /v1/videos/sync
        content_type: multipart/form-data
        test_request: prompt=waves&num_frames=17&num_inference_steps=4&size=480x320&seed=42
        validate: binary_size_gt:1000

    - {name: wan2.1-t2v-job, s3_model: video, <<: *video, route: /v1/videos, validate: "json_field:id"}

    - name: wan2.1-t2v-json
      s3_model: video
      route: /v1/videos/sync
      test_request: {prompt: waves, num_frames: 17, num_inference_steps: 4, size: 480x320, seed: 42}
      validate: binary_size_gt:1000

    - {name: wan2.1-vace, s3_model: vace, <<: *video}

    - name: wan2.2-i2v
      s3_model: image-to-video
      <<: *video
      test_request:
        prompt=waves&image_s3=../../suites/fixtures/gradient.png&num_frames=17&num_inference_steps=4&size=480x320&seed=42

    - name: stable-audio-open
      s3_model: audio
      route: /v1/audio/generate
      test_request: {input: rain on a roof, audio_length: 5.0, guidance_scale: 7.0, num_inference_steps: 50, seed: 42}
      validate: binary_size_gt:10000

    - name: bagel
      route: /v1/chat/completions
      test_request:
        messages: [{role: user, content: [{type: text, text: <|im_start|>a lighthouse<|im_end|>}]}]
        modalities: [image]
        height: 512
        width: 512
        num_inference_steps: 4
        seed: 42
      validate: json_field:choices[0].message.content

    - name: qwen2.5-omni
      s3_model: omni
      route: /v1/chat/completions
      test_request: {messages: [{role: user, content: Name three kinds of boat.}], max_tokens: 64}
      validate: json_field:choices[0].message.content
